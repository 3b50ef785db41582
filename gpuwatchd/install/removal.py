"""Removing the service."""

import contextlib
import os
import pwd
import shutil
from pathlib import Path

from gpuwatchd.config.locations import SYSTEM_CONFIG, SYSTEM_STATE, SYSTEM_UNIT
from gpuwatchd.install import layout
from gpuwatchd.install.system import administering, attempt, members_of, run, service_property, set_membership

_SITE_FILES = (SYSTEM_CONFIG.parent, SYSTEM_STATE, layout.DROP_INS)


def uninstall(*, purge: bool) -> tuple[list[Path], list[Path]]:
    """Return what was removed, and what was kept."""
    with administering():
        if service_property("LoadState") != "not-found":
            run("systemctl", "stop", layout.SERVICE)
            run("systemctl", "disable", layout.SERVICE)
        set_membership("docker", member=False)
        removed = _remove(
            SYSTEM_UNIT,
            SYSTEM_UNIT.with_name(f"{layout.SERVICE}.previous"),
            *map(layout.drop_in, layout.OPT_INS),
        )
        with contextlib.suppress(OSError):
            layout.DROP_INS.rmdir()
        run("systemctl", "daemon-reload")
        attempt("systemctl", "reset-failed", layout.SERVICE)
        if purge:
            _remove_account()
            removed += _remove(layout.ACCOUNT_FILE, *_SITE_FILES)
        # Last, so that a failure above can be tried again. A plain file there is pip's.
        removed += _remove(*filter(Path.is_symlink, [layout.COMMAND]), layout.RELEASES)
        with contextlib.suppress(OSError):
            layout.RELEASES.parent.rmdir()
        return removed, [path for path in _SITE_FILES if path.exists()]


def _remove(*paths: Path) -> list[Path]:
    present = [path for path in paths if os.path.lexists(path)]
    for path in present:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    return present


def _remove_account() -> None:
    with contextlib.suppress(KeyError):
        # An account of this name with another home is the site's own.
        if Path(pwd.getpwnam(layout.USER).pw_dir) == SYSTEM_STATE:
            run("userdel", layout.USER)
            if members_of(layout.USER) == []:
                run("groupdel", layout.USER)
