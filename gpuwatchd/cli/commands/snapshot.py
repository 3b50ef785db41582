"""`gpuwatchd snapshot`: take, list, show or delete snapshots."""

import argparse
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuwatchd.cli.measuring import chosen_gpus, chosen_probes, measuring_configuration, measuring_options
from gpuwatchd.cli.options import general_options, overrides_of
from gpuwatchd.cli.output import DEGRADED, OK, print_json
from gpuwatchd.cli.progress import interactive_round
from gpuwatchd.cli.terminal import Terminal, cell
from gpuwatchd.config.loader import Configuration
from gpuwatchd.engine.one_off import observed_engine
from gpuwatchd.engine.preflight import no_torch_error
from gpuwatchd.machines.folders import Purpose
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.results import OUTCOMES
from gpuwatchd.model.snapshot import Run, Snapshot, Timing
from gpuwatchd.model.text import printable
from gpuwatchd.upgrade.documents import encode_snapshot
from gpuwatchd.upgrade.snapshot_store import SnapshotStore, check_writable, export
from gpuwatchd.upgrade.speeds import describe_state
from gpuwatchd.upgrade.tables import moment, rate_text, shape_text
from gpuwatchd.upgrade.taking import take_snapshots


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 stored, 1 stored but a GPU could not be measured, 3 could not run."
    general_options(parser)
    parser.add_argument("name", metavar="NAME", nargs="?", help="what to call the snapshot")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="list the stored snapshots")
    action.add_argument("--show", action="store_true", help="show NAME or a file; with --output, export it")
    action.add_argument("--delete", action="store_true", help="delete NAME")
    parser.add_argument("--output", metavar="FILE", help="also write it to this file")
    parser.add_argument("--replace", action="store_true", help="replace a snapshot or file of that name")
    measuring_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.list == (arguments.name is not None):
        raise UsageError("--list takes no NAME" if arguments.list else "name the snapshot, or pass --list")
    if arguments.output is not None and (arguments.list or arguments.delete):
        raise UsageError("--output goes with a new snapshot or with --show; leave it out")
    purpose: Purpose = "read" if arguments.list or arguments.delete or arguments.show else "observe"
    configuration = measuring_configuration(arguments, replace(overrides_of(arguments), purpose=purpose))
    snapshot_store = SnapshotStore(configuration.state_dir)
    if arguments.list:
        _print_listing(snapshot_store, as_json=arguments.json)
        return OK
    if arguments.delete:
        snapshot_store.delete(arguments.name)
        print_json(deleted=arguments.name) if arguments.json else print(f"Deleted {arguments.name}.")
        return OK
    if arguments.output is not None:
        check_writable(Path(arguments.output), replace=arguments.replace)
    if arguments.show:
        snapshot = snapshot_store.read(arguments.name)
        _present(snapshot, _export(snapshot, arguments), arguments, whole=True)
        return OK
    snapshot_store.check_can_store(arguments.name, replace=arguments.replace)
    snapshot = _take(arguments, configuration)
    try:
        files = [snapshot_store.store(snapshot, replace=arguments.replace)]
    finally:
        # Even if the state folder has filled up meanwhile.
        exported = _export(snapshot, arguments)
    _present(snapshot, files + exported, arguments, whole=False)
    return DEGRADED if any(run.not_measured for run in snapshot.runs) or not snapshot.runs else OK


def _take(arguments: argparse.Namespace, configuration: Configuration) -> Snapshot:
    environments = configuration.environments
    with (
        interactive_round(chosen_probes(arguments, configuration)) as plan,
        observed_engine(configuration) as engine,
    ):
        sides = [(arguments.name, environments)]
        [snapshot] = take_snapshots(engine, chosen_gpus(arguments, engine.host), sides, plan)
    if len(engine.rounds.without_torch) == len(environments):
        raise no_torch_error(environments)
    return snapshot


def _export(snapshot: Snapshot, arguments: argparse.Namespace) -> list[Path]:
    if arguments.output is None:
        return []
    export(Path(arguments.output), encode_snapshot(snapshot), replace=arguments.replace)
    return [Path(arguments.output)]


def _present(snapshot: Snapshot, files: list[Path], arguments: argparse.Namespace, *, whole: bool) -> None:
    if arguments.json:
        print_json(**msgspec.structs.asdict(snapshot), files=files)
        return
    print_snapshot(snapshot, whole=whole)
    if files:
        print(f"\nWritten to {printable(' and '.join(map(str, files)))}.")


def print_snapshot(snapshot: Snapshot, *, whole: bool) -> None:
    terminal = Terminal()
    terminal.line(cell(f"{snapshot.name}:", "bold"), f"{snapshot.host} at {moment(snapshot.taken)}")
    names = {gpu.id: gpu.name for gpu in snapshot.gpus}
    terminal.table(
        ("GPU", "NAME", "ENVIRONMENT", "TORCH", "CASES", "WHILE TIMED", "NOT MEASURED"),
        (
            (
                run.gpu,
                names[run.gpu],
                run.environment,
                snapshot.environments[run.environment].get("torch"),
                _outcome_counts(run),
                describe_state(run),
                run.not_measured,
            )
            for run in snapshot.runs
        ),
    )
    terminal.table(
        ("GPU", "ENVIRONMENT", "CASE", "SHAPE", "SPEED", "WORKERS", "SPREAD"),
        (_timing_row(timing) for run in snapshot.runs for timing in {t.key: t for t in run.timings}.values()),
    )
    if whole:
        stacks = [("host", snapshot.stack), *((gpu.id, gpu.stack) for gpu in snapshot.gpus)]
        stacks += snapshot.environments.items()
        terminal.table(
            ("WHERE", "WHAT", "VALUE"),
            ((place, *entry) for place, stack in stacks for entry in stack.items()),
        )
    for found in snapshot.findings:
        remarks = [" in ".join(filter(None, (found.gpu or "host", found.environment)))]
        terminal.finding(found, found.severity.upper(), remarks, brief=not whole)


def _print_listing(snapshot_store: SnapshotStore, *, as_json: bool) -> None:
    entries = sorted(
        (_entry(snapshot_store, name) for name in snapshot_store.names()),
        key=lambda entry: entry["taken"] or 0,
    )
    if as_json:
        print_json(snapshots=entries)
        return
    terminal = Terminal()
    terminal.line(
        f"{len(entries)} stored in {snapshot_store.folder}" if entries else f"None in {snapshot_store.folder}"
    )
    terminal.table(
        ("NAME", "TAKEN", "GPUS", "DRIVER", "TORCH", "PROBLEM"),
        (
            (
                e["name"],
                e["taken"] and moment(e["taken"]),
                e["gpus"],
                ", ".join(e["drivers"]),
                ", ".join(e["torch"]),
                e["error"],
            )
            for e in entries
        ),
    )


def _entry(snapshot_store: SnapshotStore, name: str) -> dict[str, Any]:
    entry = {
        "name": name,
        "file": snapshot_store.path_of(name),
        "taken": None,
        "gpus": None,
        "drivers": [],
        "torch": [],
    }
    try:
        snapshot = snapshot_store.read(name)
    except UsageError as error:
        return entry | {"error": str(error)}
    return entry | {
        "taken": snapshot.taken,
        "gpus": len(snapshot.gpus),
        "drivers": sorted({gpu.stack["driver"] for gpu in snapshot.gpus if "driver" in gpu.stack}),
        "torch": sorted({stack["torch"] for stack in snapshot.environments.values() if "torch" in stack}),
        "error": None,
    }


def _outcome_counts(run: Run) -> str:
    counts = Counter(result.outcome for result in run.results)
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES if counts[outcome])


def _timing_row(timing: Timing) -> tuple[object, ...]:
    spread = None
    if len(timing.seconds) > 1:
        low, middle, high = statistics.quantiles(timing.seconds, method="inclusive")
        spread = f"{(high - low) / middle:.1%}"
    return (
        timing.gpu,
        timing.environment,
        timing.key,
        shape_text(timing.shape),
        rate_text(timing.flops_per_second),
        len(timing.seconds),
        spread,
    )
