"""The address to listen on."""

import re

from gpuwatchd.model.errors import UsageError

# In place of an address, opens no port.
NO_PORT = "none"
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.%\w]+)\]|(?P<host>[\w.-]*)):(?P<port>\d{1,5})", re.ASCII)


def parse_address(text: str) -> tuple[str, int]:
    """Split HOST:PORT. An empty host means every interface, and port 0 any free one."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match["port"]) > 65535:
        raise UsageError(
            f"listen address {text!r:.80} is not HOST:PORT; write it like 127.0.0.1:20835, or {NO_PORT}"
        )
    return match["ipv6"] or match["host"], int(match["port"])
