"""The system's own tools: systemctl, the journal and accounts."""

import contextlib
import fcntl
import grp
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator

from gpuwatchd.install.layout import SERVICE, USER
from gpuwatchd.model.errors import UsageError

TOOL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LOCK = "/run/gpuwatchd-install.lock"
_JOURNAL_LINES = 8
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGTERM)


def attempt(*argv: str) -> subprocess.CompletedProcess[str]:
    program = shutil.which(argv[0], path=TOOL_PATH)
    if program is None:
        raise UsageError(f"{argv[0]} is missing; install the package that has it")
    return subprocess.run(
        [program, *argv[1:]], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
    )


def run(*argv: str) -> str:
    done = attempt(*argv)
    if done.returncode:
        raise UsageError(f"`{' '.join(argv)}` failed: {' '.join((done.stderr or done.stdout).split())}")
    return done.stdout.strip()


@contextlib.contextmanager
def administering() -> Iterator[None]:
    """Require root and systemd, take the install lock, and set a umask that lets the service read files."""
    if os.geteuid() != 0:
        raise UsageError("only root can change the service; run this with sudo")
    if not os.path.isdir("/run/systemd/system"):
        raise UsageError("systemd is not running here; start `gpuwatchd run` from this machine's own init")
    lock = os.open(_LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    umask = os.umask(0o022)
    # A dropped connection must unwind like Ctrl-C, and not leave the service stopped.
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in _ENDING_SIGNALS}
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError("another install or uninstall is running; wait for it") from None
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.umask(umask)
        os.close(lock)


def service_property(name: str) -> str:
    return run("systemctl", "show", "--value", f"--property={name}", SERVICE)


def journal_since(unit: str, start: float) -> str:
    attempt("journalctl", "--sync")
    options = ("--output=cat", f"--lines={_JOURNAL_LINES}", f"--since=@{start:.6f}")
    return " | ".join(attempt("journalctl", "--quiet", f"--unit={unit}", *options).stdout.splitlines())


def members_of(group: str) -> list[str] | None:
    try:
        return grp.getgrnam(group).gr_mem
    except KeyError:
        return None


def set_membership(group: str, *, member: bool) -> None:
    """Add the service's user to `group`, or remove it.

    This changes the account itself, which is where the workers of root's commands get their groups.
    """
    if (USER in (members_of(group) or ())) != member:
        run("gpasswd", "--add" if member else "--delete", USER, group)
