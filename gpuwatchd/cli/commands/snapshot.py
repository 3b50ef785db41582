import argparse
from pathlib import Path

import msgspec

from gpuwatchd.cli.measuring import chosen_gpus, chosen_probes, measuring_configuration
from gpuwatchd.cli.output import DEGRADED, OK, print_json
from gpuwatchd.cli.progress import interactive_round
from gpuwatchd.cli.snapshot_report import print_listing, print_snapshot
from gpuwatchd.config.loader import Configuration
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.snapshot import Snapshot
from gpuwatchd.model.text import printable
from gpuwatchd.rounds.one_off import observed_machine
from gpuwatchd.rounds.preflight import no_torch_error
from gpuwatchd.upgrade.documents import encode_snapshot
from gpuwatchd.upgrade.shelf import Shelf, check_writable, export
from gpuwatchd.upgrade.taking import take_snapshots


def execute(arguments: argparse.Namespace) -> int:
    if arguments.list == (arguments.name is not None):
        raise UsageError("--list takes no NAME" if arguments.list else "name the snapshot, or pass --list")
    if arguments.output is not None and (arguments.list or arguments.delete):
        raise UsageError("--output goes with a new snapshot or with --show; leave it out")
    configuration = measuring_configuration(arguments)
    shelf = Shelf(configuration.state_dir)
    if arguments.list:
        print_listing(shelf, as_json=arguments.json)
        return OK
    if arguments.delete:
        shelf.delete(arguments.name)
        print_json(deleted=arguments.name) if arguments.json else print(f"Deleted {arguments.name}.")
        return OK
    if arguments.output is not None:
        check_writable(Path(arguments.output), replace=arguments.replace)
    if arguments.show:
        snapshot = shelf.read(arguments.name)
        _present(snapshot, _export(snapshot, arguments), arguments, whole=True)
        return OK
    shelf.make_room(arguments.name, replace=arguments.replace)
    snapshot = _take(arguments, configuration)
    try:
        files = [shelf.store(snapshot, replace=arguments.replace)]
    finally:
        # Even if the state folder has filled up meanwhile.
        exported = _export(snapshot, arguments)
    _present(snapshot, files + exported, arguments, whole=False)
    return DEGRADED if any(run.not_measured for run in snapshot.runs) or not snapshot.runs else OK


def _take(arguments: argparse.Namespace, configuration: Configuration) -> Snapshot:
    environments = configuration.environments
    with (
        interactive_round(chosen_probes(arguments, configuration)) as plan,
        observed_machine(configuration) as machine,
    ):
        sides = [(arguments.name, environments)]
        [snapshot] = take_snapshots(machine, chosen_gpus(arguments, machine), sides, plan)
    if len(machine.without_torch) == len(environments):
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
