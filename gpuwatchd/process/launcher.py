"""Run as a script between fork and a child's real program: PARENT_PID USER PROGRAM [ARGUMENT]...

It does what `preexec_fn` would, which is unsafe in a parent that has threads.
"""

import ctypes
import os
import pwd
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL = 47, 4
_CANNOT_EXECUTE = 127


def launch(parent: int, user: str, argv: list[str]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    if user:
        # execvp imports a module for this, which the other user may not be able to read.
        os.get_exec_path()
        account = pwd.getpwnam(user)
        os.initgroups(user, account.pw_gid)
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
    prctl = ctypes.CDLL(None).prctl
    # The service's CAP_SYSLOG is for the daemon alone.
    prctl(_PR_CAP_AMBIENT, *map(ctypes.c_ulong, (_PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)))
    # After setuid, which resets it.
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:
        return
    # Python ignores these two, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    try:
        launch(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
    except (OSError, KeyError) as error:
        print(f"cannot start {sys.argv[3]}: {error}", file=sys.stderr)
        sys.exit(_CANNOT_EXECUTE)
