"""The locked-memory limit that jobs inherit. The daemon's own says little, since its unit lifts it."""

import re
from collections.abc import Mapping

from gpuwatchd.host.attributes import list_folder, read_text
from gpuwatchd.model.fabric import MemlockLimit

_OF_PROCESS = re.compile(r"^Max locked memory\s+(unlimited|[0-9]{1,20})\s", re.MULTILINE)
_PAM_ENTRY = re.compile(r"^[ \t]*([^#\s]+)[ \t]+(?:soft|-)[ \t]+memlock[ \t]+([^#\s]+)", re.MULTILINE)


def read_memlock_limits(sysroot: str, pids: Mapping[str, str]) -> tuple[MemlockLimit, ...]:
    """`pids` has the first process of each name. Without a scheduler, jobs are started from logins."""
    launchers = ["slurmd", *(("containerd", "crio") if "kubelet" in pids else ())]
    limits = [process_limit(sysroot, name, pids[name]) for name in launchers if name in pids]
    return tuple(filter(None, limits or [_of_logins(sysroot, pids)]))


def process_limit(sysroot: str, origin: str, pid: str) -> MemlockLimit | None:
    match = _OF_PROCESS.search(read_text(f"{sysroot}/proc/{pid}/limits") or "")
    return MemlockLimit(origin, int(match[1]) if match[1].isdigit() else None) if match else None


def _of_logins(sysroot: str, pids: Mapping[str, str]) -> MemlockLimit | None:
    drop_ins = (name for name in list_folder(f"{sysroot}/etc/security/limits.d") if name.endswith(".conf"))
    paths = ("/etc/security/limits.conf", *(f"/etc/security/limits.d/{name}" for name in drop_ins))
    entries = [
        (who, path, value)
        for path in paths
        for who, value in _PAM_ENTRY.findall(read_text(sysroot + path) or "")
        if who != "root"
    ]
    if not entries:
        pid = pids.get("sshd")
        return (
            process_limit(sysroot, "sshd", pid)
            if pid
            else process_limit(sysroot, "gpuwatchd's parent", "self")
        )
    # An entry for a group or a user may well cover everyone who runs jobs.
    kib = [_kib(value) for who, _, value in entries if who != "*"]
    everyone = [(path, _kib(value)) for who, path, value in entries if who == "*"]
    if not everyone:
        return None
    path, last = everyone[-1]
    return MemlockLimit(path, None if last is None or None in kib else 1024 * max([last, *filter(None, kib)]))


def _kib(value: str) -> int | None:
    return int(value) if re.fullmatch(r"[0-9]{1,18}", value) else None
