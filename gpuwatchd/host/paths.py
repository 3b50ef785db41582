"""Following links as the host would, when its files are under a sysroot."""

import os

# Enough of a file that names a version.
SHORT_FILE_BYTES = 1 << 14
_MAX_LINKS = 40


def host_file(sysroot: str, path: str) -> str:
    """Where the host's `path` really is. An absolute link starts again at the sysroot."""
    resolved: list[str] = []
    pending = path.split("/")[::-1]
    links = 0
    while pending:
        part = pending.pop()
        if part == "..":
            del resolved[-1:]
        elif part not in ("", "."):
            target = link_target("/".join((sysroot, *resolved, part))) if links < _MAX_LINKS else None
            if target is None:
                resolved.append(part)
            else:
                links += 1
                resolved = [] if target.startswith("/") else resolved
                pending += target.split("/")[::-1]
    return "/".join((sysroot, *resolved)) or "/"


def link_target(file: str) -> str | None:
    try:
        return os.readlink(file)
    except OSError:
        return None


def host_link_target(sysroot: str, path: str) -> str | None:
    folder, name = os.path.split(path)
    return link_target(os.path.join(host_file(sysroot, folder), name))


def read_host_text(sysroot: str, path: str, limit: int = 8 << 20) -> str:
    """Empty for whatever is not a readable regular file."""
    file = host_file(sysroot, path)
    if not os.path.isfile(file):
        return ""
    try:
        with open(file, "rb") as stream:
            return stream.read(limit).decode(errors="replace")
    except OSError:
        return ""
