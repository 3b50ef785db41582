"""The GPU device files, and who is asking. No node is opened: that would wake its GPU."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import re
import stat
from typing import Any, Sequence


def describe_account() -> dict[str, Any]:
    name = None
    with contextlib.suppress(KeyError):
        name = pwd.getpwuid(os.geteuid()).pw_name
    return {"uid": os.geteuid(), "name": name, "gids": sorted({os.getegid(), *os.getgroups()})}


def list_nodes(patterns: Sequence[str], root: str = "") -> list[dict[str, Any]]:
    """Each of `patterns` is a path whose last part is a regular expression."""
    wanted = re.compile("|".join(patterns))
    nodes = []
    for folder in sorted({os.path.dirname(pattern) for pattern in patterns}):
        try:
            paths = sorted(f"{folder}/{name}" for name in os.listdir(root + folder))
        except OSError:
            continue
        for path in filter(wanted.fullmatch, paths):
            with contextlib.suppress(OSError):
                nodes.append({"path": path, **_describe(root + path)})
    return nodes


def _describe(file: str) -> dict[str, Any]:
    details = os.stat(file)
    group, has_acl = None, False
    with contextlib.suppress(KeyError):
        group = grp.getgrgid(details.st_gid).gr_name
    with contextlib.suppress(OSError):
        has_acl = "system.posix_acl_access" in os.listxattr(file)
    return {
        "mode": stat.S_IMODE(details.st_mode),
        "uid": details.st_uid,
        "gid": details.st_gid,
        "group": group,
        "has_acl": has_acl,
        # The kernel's own answer, which takes in ACLs, capabilities and the device cgroup.
        "accessible": os.access(file, os.R_OK | os.W_OK),
    }
