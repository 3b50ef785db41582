"""Checking a device's outputs: bit for bit where that is sound, and otherwise within a bound."""

from .bitwise import bits, scrub
from .bounds import Reference, largest, relative_error, to_host

__all__ = ["Reference", "bits", "largest", "relative_error", "scrub", "to_host"]
