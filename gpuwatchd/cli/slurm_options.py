"""The options of the slurm command."""

import argparse
from collections.abc import Callable

from gpuwatchd.cli.options import duration
from gpuwatchd.config.durations import Duration

_EPILOG = (
    "Exit status: 0 done, whatever the verdict; 3 could not run. Slurm drains a node whose prolog or epilog "
    "fails, so give it the scripts in deploy/slurm, which never do, and not this command."
)


def add_slurm_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    parser = command("slurm", "act as Slurm's health check, prolog or epilog", _EPILOG)
    parser.add_argument("hook", choices=["health-check", "prolog", "epilog"])
    parser.add_argument("--node", metavar="NAME", help="the node to drain; default $SLURMD_NODENAME")
    parser.add_argument("--scontrol", metavar="PATH", default="scontrol", help="default: the one on PATH")
    parser.add_argument("--quiet", action="store_true", help="print only drains, resumes and waits")
    group = parser.add_argument_group("health-check")
    group.add_argument("--dry-run", action="store_true", help="say what would be done, and why")
    group.add_argument("--no-resume", action="store_true", help="leave resuming to an operator")
    group = parser.add_argument_group("prolog")
    group.add_argument("--whole-node", action="store_true", help="every job holds every GPU")
    group = parser.add_argument_group("epilog")
    group.add_argument(
        "--verify-after",
        metavar="DURATION",
        type=duration,
        help="wait for a quick round on GPUs that last passed one this long ago",
    )
    group.add_argument(
        "--verify-within",
        metavar="DURATION",
        type=duration,
        default=Duration(23),
        help="when to call that round off; default 23s",
    )
