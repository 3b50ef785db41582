"""Where the configuration and the state are when nothing names them."""

import os
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/gpuwatchd/config.toml")
SYSTEM_STATE = Path("/var/lib/gpuwatchd")


def default_config_file() -> Path | None:
    own = _xdg_folder("XDG_CONFIG_HOME", "~/.config") / "config.toml"
    return next((path for path in (own, SYSTEM_CONFIG) if os.path.lexists(path)), None)


def default_state_dir() -> Path:
    if os.geteuid() == 0 and not os.environ.get("XDG_STATE_HOME"):
        return SYSTEM_STATE
    return _xdg_folder("XDG_STATE_HOME", "~/.local/state")


def _xdg_folder(variable: str, default: str) -> Path:
    named = (os.environ.get(variable) or default).strip()
    return Path(os.path.abspath(os.path.expanduser(named))) / "gpuwatchd"
