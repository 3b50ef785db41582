"""Showing snapshots."""

import statistics
from collections import Counter
from typing import Any

from gpuwatchd.cli.output import print_json
from gpuwatchd.cli.terminal import Terminal, cell
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.results import OUTCOMES
from gpuwatchd.model.snapshot import Run, Snapshot, Timing
from gpuwatchd.upgrade.shelf import Shelf
from gpuwatchd.upgrade.speeds import describe_state
from gpuwatchd.upgrade.tables import moment, rate_text, shape_text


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
                _tally(run),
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


def print_listing(shelf: Shelf, *, as_json: bool) -> None:
    entries = sorted((_entry(shelf, name) for name in shelf.names()), key=lambda entry: entry["taken"] or 0)
    if as_json:
        print_json(snapshots=entries)
        return
    terminal = Terminal()
    terminal.line(f"{len(entries)} stored in {shelf.folder}" if entries else f"None in {shelf.folder}")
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


def _entry(shelf: Shelf, name: str) -> dict[str, Any]:
    entry = {
        "name": name,
        "file": shelf.path_of(name),
        "taken": None,
        "gpus": None,
        "drivers": [],
        "torch": [],
    }
    try:
        snapshot = shelf.read(name)
    except UsageError as error:
        return entry | {"error": str(error)}
    return entry | {
        "taken": snapshot.taken,
        "gpus": len(snapshot.gpus),
        "drivers": sorted({gpu.stack["driver"] for gpu in snapshot.gpus if "driver" in gpu.stack}),
        "torch": sorted({stack["torch"] for stack in snapshot.environments.values() if "torch" in stack}),
        "error": None,
    }


def _tally(run: Run) -> str:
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
