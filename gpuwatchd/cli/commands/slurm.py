"""`gpuwatchd slurm`: Slurm's health check, prolog and epilog."""

import argparse
import os
import time
from collections.abc import Sequence
from dataclasses import asdict

from gpuwatchd.cli.operator import changing_state
from gpuwatchd.cli.options import duration, general_options, overrides_of
from gpuwatchd.cli.output import OK, print_json
from gpuwatchd.cluster.daemon_status import daemon_status
from gpuwatchd.cluster.slurm.allocation import has_gpus, job_gpus
from gpuwatchd.cluster.slurm.health_check import check_health
from gpuwatchd.cluster.slurm.node import Controller
from gpuwatchd.cluster.slurm.verifying import overdue_gpus, probed_since, wait_for_round
from gpuwatchd.config.durations import Duration
from gpuwatchd.config.loader import Configuration, load_configuration
from gpuwatchd.diagnosis.draining import drain_faults
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.records import Hold
from gpuwatchd.model.text import printable
from gpuwatchd.state.inventory import remembered_gpus
from gpuwatchd.state.pauses import start_pause
from gpuwatchd.state.storage.release import wait_until_released
from gpuwatchd.state.transaction import Transaction

_BY = "slurm"
# Enough for a worker that has to be killed.
_LET_GO_SECONDS = 3
# After a round that an epilog waited for, the daemon leaves the GPUs to the next job for this long.
_HANDOVER_SECONDS = 15

# What a hook did: a sentence for people, and the fields for --json.
Report = tuple[str, dict[str, object]]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 done, whatever the verdict; 3 could not run. Slurm drains a node whose prolog or "
        "epilog fails, so give it the scripts in deploy/slurm, which never do, and not this command."
    )
    general_options(parser)
    parser.add_argument("hook", choices=["health-check", "prolog", "epilog"])
    parser.add_argument("--node", metavar="NAME", help="the node to drain; default $SLURMD_NODENAME")
    parser.add_argument("--scontrol", metavar="PATH", default="scontrol", help="default: the one on PATH")
    parser.add_argument(
        "--quiet", action="store_true", help="print only drains, withheld drains, resumes and waits"
    )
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


def execute(arguments: argparse.Namespace) -> int:
    configuration = load_configuration(overrides_of(arguments))
    hook = {"health-check": _health_check, "prolog": _prolog, "epilog": _epilog}[arguments.hook]
    if arguments.dry_run and hook is not _health_check:
        raise UsageError("--dry-run is for health-check alone; drop it")
    summary, fields = hook(configuration, arguments)
    if arguments.json:
        print_json(**fields)
    elif (
        not arguments.quiet
        or fields.get("action", "none") != "none"
        or any(map(fields.get, ("overdue", "withheld")))
    ):
        print(printable(summary))
    return OK


def _health_check(configuration: Configuration, arguments: argparse.Namespace) -> Report:
    controller, status = _controller(arguments), daemon_status(configuration)
    # Recent releases of Slurm say so when the node is in service, and then there is nothing to resume.
    resume = not arguments.no_resume and os.environ.get("SLURM_NODE_IS_HEALTHY") != "yes"
    decision = check_health(configuration, status, controller, resume=resume, dry_run=arguments.dry_run)
    done = {"drain": "Drained the node", "resume": "Resumed the node", "none": "No change"}
    planned = done | {"drain": "Would drain the node", "resume": "Would resume the node"}
    verb = "Not draining" if decision.withheld else (planned if arguments.dry_run else done)[decision.action]
    return f"{verb}: {decision.reason}", {"health": status.health, **asdict(decision)}


def _prolog(configuration: Configuration, arguments: argparse.Namespace) -> Report:
    job = _job()
    if not (arguments.whole_node or has_gpus(os.environ)):
        return f"Job {job} has no GPU.", {"holds": []}
    with changing_state(configuration) as transaction:
        known = remembered_gpus(transaction.state)
    # Outside the transaction, because this asks NVIDIA's driver.
    gpus = None if arguments.whole_node else job_gpus(known, os.environ, configuration.sysroot)
    ids = [gpu.id for gpu in gpus] if gpus else None
    with changing_state(configuration) as transaction:
        holds = _holds(transaction, f"job-{job}", job, ids or [None])
        # No event is recorded, here or in the epilog: a busy queue would push faults out of the history.
        transaction.state.holds.update({hold.key: hold for hold in holds})
    wait_until_released(configuration.state_dir, ids, driver=False, timeout=_LET_GO_SECONDS)
    return f"Paused {', '.join(ids or ['every GPU'])} for job {job}.", {"holds": holds}


def _epilog(configuration: Configuration, arguments: argparse.Namespace) -> Report:
    job, deadline = _job(), time.monotonic() + arguments.verify_within
    try:
        # Read before the release, after which the daemon starts the round and no longer shows it as pending.
        status = daemon_status(configuration) if arguments.verify_after else None
    finally:
        with changing_state(configuration) as transaction:
            released = [hold for hold in transaction.state.holds.values() if hold.name == f"job-{job}"]
            for hold in released:
                del transaction.state.holds[hold.key]
            remaining, since = list(transaction.state.holds.values()), transaction.now
    summary = f"Job {job} holds no GPU any more."
    overdue = sorted(overdue_gpus(status, released, remaining, arguments.verify_after)) if status else []
    fields: dict[str, object] = {"released": released, "overdue": overdue, "probed": []}
    if not overdue:
        return summary, fields
    wait_for_round(configuration, overdue, since, deadline)
    status = daemon_status(configuration)
    # To the daemon this is a job arriving, so a round that it cuts short is skipped and never failed.
    with changing_state(configuration) as transaction:
        for hold in _holds(
            transaction, f"after-job-{job}", job, overdue, until=transaction.now + _HANDOVER_SECONDS
        ):
            start_pause(transaction.state, hold)
    fields["probed"] = probed = sorted(probed_since(status, overdue, since))
    summary += f" Overdue: {', '.join(overdue)}. Probed in time: {', '.join(probed) or 'none'}."
    if drain_faults(status.findings, configuration.settings.policy):
        # The next job would start before the next health check.
        decision = check_health(configuration, status, _controller(arguments), resume=False, dry_run=False)
        fields |= asdict(decision)
        summary += f" Not draining: {decision.reason}" if decision.withheld else ""
        summary += f" Drained the node: {decision.reason}" if decision.action == "drain" else ""
    wait_until_released(configuration.state_dir, overdue, driver=False, timeout=_LET_GO_SECONDS)
    return summary, fields


def _holds(
    transaction: Transaction, name: str, job: str, places: Sequence[str | None], until: float | None = None
) -> list[Hold]:
    return [
        Hold(
            name=name,
            gpu=gpu,
            by=_BY,
            since=transaction.now,
            until=until,
            slurm_job=job,
            boot_id=transaction.boot_id,
        )
        for gpu in places
    ]


def _controller(arguments: argparse.Namespace) -> Controller:
    return Controller(arguments.scontrol, arguments.node or os.environ.get("SLURMD_NODENAME"))


def _job() -> str:
    job = os.environ.get("SLURM_JOB_ID", "")
    if not (job.isascii() and job.isdigit() and len(job) <= 20):
        raise UsageError(f"SLURM_JOB_ID is {job!r:.40} and not a job's number; let slurmd run this hook")
    return job
