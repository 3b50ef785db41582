"""Where the configuration and the state are when nothing names them."""

import os
import pwd
from pathlib import Path

from gpuwatchd.machines.daemon_socket import has_daemon
from gpuwatchd.machines.folders import StateFolder

SYSTEM_CONFIG = Path("/etc/gpuwatchd/config.toml")
SYSTEM_STATE = Path("/var/lib/gpuwatchd")
SYSTEM_UNIT = Path("/etc/systemd/system/gpuwatchd.service")
_PACKAGED_UNIT = Path("/usr/lib/systemd/system/gpuwatchd.service")


def service_is_installed() -> bool:
    return os.path.isfile(SYSTEM_UNIT) or os.path.isfile(_PACKAGED_UNIT)


def default_config_file() -> Path | None:
    own = _xdg_folder("XDG_CONFIG_HOME", "~/.config") / "config.toml"
    candidates = [own, SYSTEM_CONFIG]
    if service_is_installed():
        # sudo may have kept the admin's HOME.
        if os.geteuid() == 0 and not _is_ours(own):
            candidates.remove(own)
        # Skip a system file that this user cannot read: `status` works without it.
        if os.geteuid() != 0 and not os.access(SYSTEM_CONFIG, os.R_OK):
            candidates.remove(SYSTEM_CONFIG)
    return next((path for path in candidates if os.path.lexists(path)), None)


def default_state_dir(*, for_daemon: bool = False) -> Path:
    """The state folder to use when none is named.

    Where the service is installed, commands use its folder unless the caller has a daemon running.
    """
    if os.geteuid() == 0 and not os.environ.get("XDG_STATE_HOME"):
        return SYSTEM_STATE
    own = _xdg_folder("XDG_STATE_HOME", "~/.local/state")
    if not service_is_installed():
        return own
    # The service's own user.
    if os.environ.get("HOME") == str(SYSTEM_STATE):
        return SYSTEM_STATE
    return own if for_daemon or (_is_ours(own) and _has_daemon(own)) else SYSTEM_STATE


def service_user(state_dir: Path) -> str | None:
    """The service's user, if root should start environments as that user so that their results match."""
    if os.geteuid() != 0 or not service_is_installed():
        return None
    try:
        owner = pwd.getpwuid(SYSTEM_STATE.stat().st_uid)
        is_services = owner.pw_uid != 0 and state_dir.stat().st_uid == owner.pw_uid
    except (OSError, KeyError):
        return None
    return owner.pw_name if is_services else None


def _xdg_folder(variable: str, default: str) -> Path:
    named = (os.environ.get(variable) or default).strip()
    return Path(os.path.abspath(os.path.expanduser(named))) / "gpuwatchd"


def _is_ours(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.geteuid()
    except OSError:
        return False


def _has_daemon(folder: Path) -> bool:
    return has_daemon(StateFolder(top=folder, purpose="ask").path)
