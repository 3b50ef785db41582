"""Whether an environment can be started, safely, and with which variables."""

import os
import pwd
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from gpuwatchd.host.vendors import variable_prefixes
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError

# A worker that runs as another user inherits only these variables and the vendors' own, because root's may
# contain secrets.
_SHARED_NAMES = ("PATH", "LANG", "TZ", "LD_LIBRARY_PATH", "MODULEPATH")
_SHARED_PREFIXES = ("LC_", "TORCH", "PYTORCH_", "OMP_")
_MAX_LINKS = 40


def check_startable(environment: Environment) -> None:
    """Raise a UsageError that names what is wrong, if anything is."""
    program = environment.argv[0]
    where = f"environment {environment.name!r}: " if environment.name != program else ""
    found = shutil.which(program, path=environment.variables.get("PATH"))
    if found is None:
        raise UsageError(where + _why_not_found(program))
    user = switch_to(environment)
    # The daemon's own Python already runs as root.
    runs_as_root = os.geteuid() == 0 and user is None and environment.kind != "default"
    if runs_as_root and environment.user is None:
        scripts = [word for word in environment.argv[1:] if word.startswith("/") and os.path.isfile(word)]
        for file in (found, *scripts):
            _refuse_foreign_code(Path(file).absolute(), where)


def refuse_foreign_script(environment: Environment, path: str) -> None:
    """Raise a UsageError if root would run a site probe's code that another user can change."""
    if os.geteuid() == 0 and environment.user is None and os.path.isabs(path) and os.path.exists(path):
        _refuse_foreign_code(Path(path), f"environment {environment.name!r}: ")


def switch_to(environment: Environment) -> str | None:
    """The user to become before starting the environment, if that is not the current one."""
    if environment.user is None:
        return None
    try:
        account = pwd.getpwnam(environment.user)
    except KeyError:
        raise UsageError(f"there is no user {environment.user!r:.80}; name an existing account") from None
    if account.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise UsageError(f"only root can run workers as {environment.user!r}; drop `user` or start as root")
    return environment.user


def process_variables(environment: Environment) -> dict[str, str]:
    variables = dict(os.environ)
    if user := switch_to(environment):
        variables = {
            name: value
            for name, value in variables.items()
            if name in _SHARED_NAMES or name.startswith(_SHARED_PREFIXES + variable_prefixes())
        }
        variables.update(HOME=pwd.getpwnam(user).pw_dir, USER=user, LOGNAME=user)
    return variables | environment.variables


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


def _refuse_foreign_code(program: Path, where: str) -> None:
    for path in _paths_that_decide(program):
        details = path.lstat()
        if details.st_uid != 0:
            owner = _user_name(details.st_uid)
            problem, user = f"{path} is owned by {owner}", owner
        elif details.st_mode & stat.S_IWOTH and not (details.st_mode & stat.S_ISVTX or path.is_symlink()):
            problem, user = f"anyone can write to {path}", "NAME"
        else:
            continue
        raise UsageError(
            f"{where}refusing to run {program} as root, because {problem}; "
            f'set user = "{user}" for the environment or pass --user {user}'
        )


def _paths_that_decide(program: Path) -> Iterator[Path]:
    """The paths whose owners control what `program` runs. A link to /usr/bin alone does not make it safe."""
    prefix = program.parent.parent
    for pattern in ("pyvenv.cfg", "lib/python*/site-packages", "lib/python*/site-packages/torch"):
        for path in prefix.glob(pattern):
            yield from (path, path.parent)
    pending = [program]
    for _ in range(_MAX_LINKS):
        if not pending:
            return
        target = pending.pop()
        for path in (target, *target.parents):
            yield path
            if path.is_symlink():
                pending.append(path.parent.resolve() / os.readlink(path))


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
