"""The lab that the tests of faults start from, and the counters that they watch."""

from tests.support.lab import Lab, eventually

DOUBLE_BIT_ERROR = 48
USERS_FAULT = 31


def quick_level_lab(folder):
    """A lab with scripted workers, whose daemon runs only the quick level and isolates nothing."""
    lab = Lab(folder)
    lab.script_workers(flops_verified=2.0**62)
    lab.configure("probes", full=False)
    lab.configure("isolate", automatic=False)
    return lab


def passes(daemon, **labels):
    return daemon.total("probe_runs_total", probe="cross_entropy", outcome="pass", **labels)


def await_passes(daemon, count=1, **labels):
    before = passes(daemon, **labels)
    eventually(lambda: passes(daemon, **labels) >= before + count, f"{count} more passing probes")


def kernel_failures(daemon, **labels):
    return daemon.total("failures_total", source="kernel", **labels)
