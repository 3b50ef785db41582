"""The network interfaces that carry the host's default route."""

import re

from gpuwatchd.host.attributes import list_folder, read_text

_IPV4_DEFAULT = re.compile(
    r"^(?P<name>\S+)\s+0{8}\s+\S+\s+\S+\s+\S+\s+\S+\s+(?P<metric>[0-9]{1,10})\s+0{8}\s", re.MULTILINE
)
# The loopback interface has an unreachable default route on every host.
_IPV6_DEFAULT = re.compile(
    r"^0{32} 00 \S+ \S+ \S+ (?P<metric>[0-9a-f]{8}) \S+ \S+ \S+ +(?!lo$)(?P<name>\S+)$", re.MULTILINE
)


def management_interfaces(sysroot: str) -> set[str]:
    """The default route's interface and those under it, as under a bond, a bridge or a VLAN."""
    pending = _default_interfaces(sysroot, "route", _IPV4_DEFAULT, 10)
    pending = pending or _default_interfaces(sysroot, "ipv6_route", _IPV6_DEFAULT, 16)
    found: set[str] = set()
    while pending:
        found.add(name := pending.pop())
        entries = list_folder(f"{sysroot}/sys/class/net/{name}")
        pending |= {entry.removeprefix("lower_") for entry in entries if entry.startswith("lower_")} - found
    return found


def _default_interfaces(sysroot: str, table: str, pattern: re.Pattern[str], base: int) -> set[str]:
    # /proc/net is the reader's own, which in a container is not the host's.
    text = read_text(f"{sysroot}/proc/1/net/{table}") or read_text(f"{sysroot}/proc/net/{table}") or ""
    routes = [(int(route["metric"], base), route["name"]) for route in pattern.finditer(text)]
    # DHCP may give every rail a default route of its own, with a higher metric.
    return {name for metric, name in routes if metric == min(routes)[0]}
