import argparse
import socket
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatchd.cli.comparison_report import check_outputs, present_comparison, printed_despite_errors
from gpuwatchd.cli.measuring import chosen_gpus, chosen_probes, measuring_configuration
from gpuwatchd.cli.parser import overrides_of
from gpuwatchd.cli.progress import interactive_round
from gpuwatchd.config.loader import Configuration, Overrides, load_configuration
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.gpu_names import find_gpus
from gpuwatchd.model.results import Result
from gpuwatchd.model.snapshot import Snapshot
from gpuwatchd.rounds.case_list import probe_name
from gpuwatchd.rounds.one_off import observed_machine
from gpuwatchd.upgrade.comparison import compare
from gpuwatchd.upgrade.pairing import narrowed, pair_environments, pair_gpus
from gpuwatchd.upgrade.shelf import Shelf
from gpuwatchd.upgrade.taking import take_snapshots


def execute(arguments: argparse.Namespace) -> int:
    # With AFTER the environments are the snapshots', and need not be configured here.
    overrides = None if arguments.after is None else _without_environments(arguments)
    configuration = measuring_configuration(arguments, overrides)
    shelf = Shelf(configuration.state_dir)
    check_outputs(arguments, shelf)
    if arguments.after is not None:
        before, after = _stored_pair(arguments, shelf)
    elif arguments.before is not None:
        before, after = _against_fresh_run(arguments, configuration, shelf)
    else:
        before, after = _live_pair(arguments, configuration)
    comparison = compare(before, after, configuration.settings.upgrade.threshold)
    if arguments.save is not None:
        with printed_despite_errors(comparison, arguments):
            shelf.store(after, replace=arguments.replace)
    return present_comparison(comparison, arguments)


def _without_environments(arguments: argparse.Namespace) -> Overrides:
    return replace(overrides_of(arguments), python=(), environment=())


def _stored_pair(arguments: argparse.Namespace, shelf: Shelf) -> tuple[Snapshot, Snapshot]:
    if arguments.save is not None or arguments.python:
        raise UsageError("--save and --python are for a fresh run; leave them out, or leave out AFTER")
    names = arguments.environment or []
    if len(names) > 2:
        raise UsageError("pass --environment once, or twice for BEFORE's and AFTER's")
    probes = arguments.probe and [probe_name(name) for name in arguments.probe]
    pair = []
    for source, environments in ((arguments.before, names[:1]), (arguments.after, names[-1:])):
        snapshot = shelf.read(source)
        _require(source, "environment", environments, list(snapshot.environments))
        _require(source, "probe", probes or (), snapshot.probes)
        pair.append(narrowed(snapshot, environments=environments or None, probes=probes))
    before, after = pair
    if arguments.gpu:
        known = [Gpu(id=gpu.id, vendor=gpu.vendor, name=gpu.name, uuid=gpu.uuid) for gpu in before.gpus]
        ids = {gpu.id for gpu in find_gpus(known, arguments.gpu)}
        partners = {new.id for old, new in pair_gpus(before, after.host, after.gpus).both if old.id in ids}
        before, after = narrowed(before, gpus=ids), narrowed(after, gpus=partners)
    return before, after


def _require(source: str, kind: str, wanted: Sequence[str], present: Sequence[str]) -> None:
    for name in wanted:
        if name not in present:
            raise UsageError(f"{source} has no {kind} {name!r:.80}; use one of: {', '.join(present)}")


def _against_fresh_run(
    arguments: argparse.Namespace, configuration: Configuration, shelf: Shelf
) -> tuple[Snapshot, Snapshot]:
    before = shelf.read(arguments.before)
    if not (arguments.python or arguments.environment):
        configuration = _as_taken(before, arguments, configuration, shelf)
    names = [each.name for each in configuration.environments]
    partners = {new: old for old, new in pair_environments(before.environments, names).both}
    if not partners:
        raise UsageError(
            f"{arguments.before} has the environments {', '.join(before.environments)}, and it is unclear "
            "which to compare; take a snapshot now, and pass both with --environment OLD --environment NEW"
        )
    if arguments.python or arguments.environment:
        before = narrowed(before, environments=partners.values())
    probes = chosen_probes(arguments, configuration, before.probes)
    if arguments.probe or arguments.gpu:
        before = narrowed(before, probes=probes)
    if arguments.save is not None:
        shelf.make_room(arguments.save, replace=arguments.replace)
    with interactive_round(probes) as plan, observed_machine(configuration) as machine:
        gpus = chosen_gpus(arguments, machine)
        cards = pair_gpus(before, socket.gethostname(), machine.probeable())
        earlier = {new.id: old.id for old, new in cards.both if new in gpus}
        if arguments.gpu:
            before = narrowed(before, gpus=earlier.values())
        elif earlier:
            # What BEFORE left out is not worth waiting for.
            gpus = [gpu for gpu in gpus if gpu.id in earlier or gpu.id not in before.left_out]
        runs = {(run.gpu, run.environment): run for run in before.runs}

        def precedent(gpu: str, environment: str) -> Sequence[Result]:
            run = runs.get((earlier.get(gpu, ""), partners.get(environment, "")))
            return run.timings if run else ()

        sides = [(arguments.save or "now", configuration.environments)]
        [after] = take_snapshots(machine, gpus, sides, plan, precedent)
    return before, after


def _as_taken(
    before: Snapshot, arguments: argparse.Namespace, configuration: Configuration, shelf: Shelf
) -> Configuration:
    """With the environments that BEFORE was taken in, as far as this machine has them."""
    configured = tuple(name for name in before.environments if name in configuration.environment_names)
    # --python names an environment by its path, or by the bare name that was looked for on PATH.
    pythons = tuple(
        name
        for name, stack in before.environments.items()
        if name not in configured and (name.startswith("/") or stack.get("interpreter") == name)
    )
    # A file from elsewhere, or in another user's folder, must not choose a program for us to run.
    if pythons and not shelf.is_own(arguments.before):
        raise UsageError(
            f"{arguments.before} was taken with --python {pythons[0]:.200}; pass that again, "
            "or name what to compare it with by --python or --environment"
        )
    overrides = replace(overrides_of(arguments), environment=configured, python=pythons)
    return measuring_configuration(arguments, overrides)


def _live_pair(arguments: argparse.Namespace, configuration: Configuration) -> tuple[Snapshot, Snapshot]:
    if len(arguments.sides) != 2:
        raise UsageError(
            "name a snapshot, or two environments: --python OLD --python NEW, or --environment twice"
        )
    if arguments.save is not None:
        raise UsageError("--save keeps a fresh run that is compared with a snapshot; leave it out")
    plain = _without_environments(arguments)
    environments = [
        load_configuration(replace(plain, **{option: (value,)})).environments[0]
        for option, value in arguments.sides
    ]
    # `--environment default` stands for the daemon's own Python, which `--python` beside it would displace.
    configuration = replace(
        configuration, environments=tuple({each.name: each for each in environments}.values())
    )
    with (
        interactive_round(chosen_probes(arguments, configuration)) as plan,
        observed_machine(configuration) as machine,
    ):
        sides = [(each.name, [each]) for each in environments]
        before, after = take_snapshots(machine, chosen_gpus(arguments, machine), sides, plan)
    return before, after
