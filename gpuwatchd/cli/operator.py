"""What the commands that change the stored state share: holds, the operator's name, GPUs and causes."""

import argparse
import contextlib
import os
import pwd
from collections.abc import Iterator, Sequence

from gpuwatchd.cli.options import gpu_option, positive
from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.causes import catalogue
from gpuwatchd.host.machine import boot_id
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import CPU, Gpu
from gpuwatchd.model.gpu_names import find_gpus
from gpuwatchd.model.state import State
from gpuwatchd.model.text import printable
from gpuwatchd.state.inventory import remembered_gpus
from gpuwatchd.state.storage.opening import open_store
from gpuwatchd.state.transaction import Transaction, open_transaction


def hold_options(parser: argparse.ArgumentParser) -> None:
    """The options with which `pause` and `resume` name a hold."""
    gpu_option(parser, "only this GPU")
    parser.add_argument("--name", help="the hold's name; by default yours, or the job's")
    job = parser.add_mutually_exclusive_group()
    job.add_argument(
        "--job", metavar="ID", type=positive, help="the hold of this Slurm job, which ends with it"
    )
    job.add_argument("--pid", type=positive, help="the hold of this process, which ends with it")


@contextlib.contextmanager
def changing_state(configuration: Configuration) -> Iterator[Transaction]:
    """Open the stored state for one transaction, and raise if it could not be saved."""
    with contextlib.closing(open_store(configuration)) as store:
        with open_transaction(store, boot_id(str(configuration.sysroot))) as transaction:
            yield transaction
        store.raise_if_unsaved()


def operator_name() -> str:
    """The user who ran the command, or who ran sudo."""
    if os.geteuid() == 0 and os.environ.get("SUDO_USER"):
        return printable(os.environ["SUDO_USER"], 64)
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return f"uid-{os.geteuid()}"


def hold_name(arguments: argparse.Namespace) -> str:
    if arguments.name is not None:
        if not printable(arguments.name, 64):
            raise UsageError("--name is empty; give the hold a name, or leave the option out")
        return printable(arguments.name, 64)
    if arguments.job or arguments.pid:
        return f"job-{arguments.job}" if arguments.job else f"pid-{arguments.pid}"
    return operator_name()


def known_gpus(state: State, names: Sequence[str]) -> list[Gpu]:
    """Find GPUs by name among those that are stored, so that no driver is opened."""
    return find_gpus(remembered_gpus(state) or [CPU], names)


def known_causes(names: Sequence[str]) -> list[str]:
    causes = [name.strip().lower() for name in names]
    for cause in causes:
        if cause not in catalogue():
            raise UsageError(f"no cause is named {cause!r:.60}; docs/runbook.md lists them")
    return causes
