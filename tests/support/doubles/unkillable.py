"""A process that outlives SIGKILL, as one does inside a wedged driver.

The kernel stops a traced process on its way out, with its files still open, until its tracer lets go.
"""

import contextlib
import ctypes
import os

_PTRACE_DETACH = 17
_PTRACE_SEIZE = 0x4206
_PTRACE_O_TRACEEXIT = 0x40


@contextlib.contextmanager
def unkillable(pid):
    """`pid` must be a descendant, unless we are root. Raises PermissionError where tracing is forbidden."""
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    if ptrace(_PTRACE_SEIZE, pid, 0, _PTRACE_O_TRACEEXIT):
        raise OSError(ctypes.get_errno(), "cannot trace")
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, 9)
            while os.WIFSTOPPED(os.waitpid(pid, 0)[1]):
                if ptrace(_PTRACE_DETACH, pid, 0, 0) == 0:
                    break
