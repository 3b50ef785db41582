"""Whether an environment can be started, safely, and with which variables."""

import contextlib
import os
import pwd
from collections.abc import Mapping

from gpuwatchd.host.vendors import variable_prefixes
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.probing.environment_files import EnvironmentFiles

# A worker that runs as another user inherits only these variables and the vendors' own, because root's may
# contain secrets.
_SHARED_NAMES = ("PATH", "LANG", "TZ", "LD_LIBRARY_PATH", "MODULEPATH")
_SHARED_PREFIXES = ("LC_", "TORCH", "PYTORCH_", "OMP_")


def check_startable(environment: Environment) -> None:
    """Raise a UsageError that names what is wrong, if anything is: a FilesError if it is the files."""
    switch_to(environment)
    with contextlib.closing(EnvironmentFiles(environment)) as files:
        files.stamp()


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


def worker_variables(environment: Environment, changes: Mapping[str, str | None]) -> dict[str, str]:
    """The variables that a worker is started with. None in `changes` removes one."""
    changed = {**process_variables(environment), **changes}
    return {name: value for name, value in changed.items() if value is not None}
