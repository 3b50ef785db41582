"""The program that reads an environment's files for gpuwatchd, since a dead file server blocks its caller.

`environment_files` sends it to a bare Python, so it imports only the standard library. Each line of its input
is a question as JSON, and gets a line of JSON in answer.
"""

import contextlib
import errno
import glob
import json
import os
import pwd
import stat
import sys
from collections.abc import Iterator, Sequence

_MAX_LINKS = 40
# What a soft mount, a stale handle or a FUSE mount without its server gives in place of waiting.
_SERVER_ERRORS = (
    errno.EIO,
    errno.ESTALE,
    errno.ENOTCONN,
    errno.ETIMEDOUT,
    errno.EHOSTDOWN,
    errno.ECONNABORTED,
)


class Problem(Exception):
    """Why the files cannot be used. Its arguments are an `environment_files.ProblemKind` and a sentence."""


def read_environment(
    *,
    argv: Sequence[str],
    search_path: str | None,
    python_path: Sequence[str],
    library_path: Sequence[str],
    is_python: bool,
    packages: Sequence[str],
    as_root: bool,
) -> list[str]:
    """Check that the environment can be started, and return the facts that change when it is reinstalled."""
    program = _find_program(argv[0], search_path)
    named = [word for word in argv[1:] if word.startswith("/")]
    for path in (program, *named, *python_path, *library_path):
        _reach(path)
    if as_root:
        for file in (program, *filter(os.path.isfile, named)):
            _refuse_foreign_code(file)
    roots = list(python_path)
    if is_python:
        for layout in ("lib/python3*/site-packages", "lib/python3*/dist-packages"):
            roots += glob.glob(f"{_prefix_pattern(program)}/{layout}")
            roots += glob.glob(f"{_prefix_pattern(program)}/local/{layout}")
    facts, prefixes = [_fact(program)], tuple(packages)
    for root in roots:
        facts += (_fact(path) for path in _entries(root) if os.path.basename(path).startswith(prefixes))
        facts += (_fact(path) for folder in ("torch", "torch/lib") for path in _entries(f"{root}/{folder}"))
    return facts


def read_path(*, path: str, as_root: bool) -> list[str]:
    _reach(path)
    if not os.path.exists(path):
        raise Problem("missing", f"{path} does not exist; correct the path")
    if as_root:
        _refuse_foreign_code(path)
    return []


def _reach(path: str) -> None:
    """Wait for the file server behind `path`, if it has one. A cache can answer `stat`, but not `statvfs`."""
    try:
        os.statvfs(path)
    except OSError as error:
        if error.errno in _SERVER_ERRORS:
            raise Problem("unreachable", f"cannot reach {path}: {error.strerror}") from None


def _find_program(program: str, search_path: str | None) -> str:
    if "/" in program:
        candidates = [program]
    else:
        folders = os.get_exec_path(None if search_path is None else {"PATH": search_path})
        candidates = [os.path.join(folder, program) for folder in folders]
    for path in candidates:
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    for path in candidates:
        _reach(path)
    raise Problem("missing", _why_not_found(program))


def _why_not_found(program: str) -> str:
    if "/" not in program:
        return f"{program!r} is not on PATH; install it or give its full path"
    if os.path.isdir(program):
        return f"{program} is a folder; name the interpreter, such as {os.path.join(program, 'bin/python')}"
    try:
        os.stat(program)
    except FileNotFoundError:
        return f"the interpreter {program} does not exist; correct the path or create the environment"
    except OSError as error:
        return f"cannot reach {program}: {error.strerror}; correct the path or its permissions"
    return f"the interpreter {program} is not executable; name a Python or make it executable"


def _refuse_foreign_code(program: str) -> None:
    for path in _paths_that_decide(os.path.join(os.getcwd(), program)):
        details = os.lstat(path)
        mode = details.st_mode
        if details.st_uid != 0:
            owner = _user_name(details.st_uid)
            problem, user = f"{path} is owned by {owner}", owner
        elif mode & stat.S_IWOTH and not (mode & stat.S_ISVTX or stat.S_ISLNK(mode)):
            problem, user = f"anyone can write to {path}", "NAME"
        else:
            continue
        raise Problem(
            "refused",
            f"refusing to run {program} as root, because {problem}; "
            f'set user = "{user}" for the environment or pass --user {user}',
        )


def _paths_that_decide(program: str) -> Iterator[str]:
    """The paths whose owners control what `program` runs. A link to /usr/bin alone does not make it safe."""
    for pattern in ("pyvenv.cfg", "lib/python*/site-packages", "lib/python*/site-packages/torch"):
        for path in glob.glob(f"{_prefix_pattern(program)}/{pattern}"):
            yield from (path, os.path.dirname(path))
    pending = [program]
    for _ in range(_MAX_LINKS):
        if not pending:
            return
        for path in _with_parents(pending.pop()):
            yield path
            if os.path.islink(path):
                pending.append(os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path)))


def _with_parents(path: str) -> list[str]:
    # Without a trailing slash or dot, behind which `lstat` would follow a link.
    names = [name for name in path.split("/") if name not in ("", ".")]
    return ["/" + "/".join(names[:count]) for count in range(len(names), -1, -1)]


def _prefix_pattern(program: str) -> str:
    return glob.escape(os.path.dirname(os.path.dirname(program)))


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _entries(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from (f"{folder}/{name}" for name in os.listdir(folder) if name != "__pycache__")


def _fact(path: str) -> str:
    # A folder's mtime is left out, because the first import changes it by creating a __pycache__.
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            details = os.stat(path)
            return f"{path} {details.st_size} {details.st_mtime_ns}"
    return path


def _answer(line: bytes) -> dict[str, object]:
    question = json.loads(line)
    try:
        return {"facts": read_path(**question) if "path" in question else read_environment(**question)}
    except Problem as problem:
        return {"kind": problem.args[0], "problem": problem.args[1]}
    except OSError as error:
        kind = "unreachable" if error.errno in _SERVER_ERRORS else "missing"
        return {"kind": kind, "problem": f"cannot reach {error.filename}: {error.strerror}"}


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(line)), flush=True)
