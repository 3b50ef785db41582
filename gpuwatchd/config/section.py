"""The base of every table in a TOML file."""

from msgspec import Struct


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base class of settings tables. It refuses unknown keys, so a misspelt one is never ignored."""
