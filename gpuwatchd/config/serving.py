"""How the daemon hands out what it knows. docs/serving.md describes these settings."""

from typing import Literal

LogFormat = Literal["auto", "text", "journal", "json"]
