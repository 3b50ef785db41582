"""What `snapshot` and `compare` share when they measure."""

import argparse
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpuwatchd.cli.parser import overrides_of
from gpuwatchd.config.loader import Configuration, Overrides, load_configuration
from gpuwatchd.config.upgrade import UpgradeSettings
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.gpu_names import find_managed_gpus
from gpuwatchd.model.results import MULTI_GPU
from gpuwatchd.rounds.case_list import every_probe, known_probes
from gpuwatchd.rounds.machine import Machine


def measuring_configuration(
    arguments: argparse.Namespace, overrides: Overrides | None = None
) -> Configuration:
    configuration = load_configuration(overrides or overrides_of(arguments))
    given = {name: getattr(arguments, name, None) for name in ("workers", "wait", "threshold")}
    if arguments.workers is not None:
        try:
            msgspec.convert({"workers": arguments.workers}, UpgradeSettings)
        except msgspec.ValidationError:
            raise UsageError(
                "--workers must be from 8 to 200; fewer cannot tell a slowdown from noise"
            ) from None
    upgrade = replace(configuration.settings.upgrade, **{k: v for k, v in given.items() if v is not None})
    return replace(configuration, settings=replace(configuration.settings, upgrade=upgrade))


def chosen_probes(
    arguments: argparse.Namespace, configuration: Configuration, earlier: Sequence[str] | None = None
) -> list[str]:
    if arguments.probe:
        return known_probes(configuration, arguments.probe)
    probes = [probe for probe in every_probe(configuration) if earlier is None or probe in earlier]
    # It would take the GPUs that were left out too.
    return [probe for probe in probes if not (arguments.gpu and probe == MULTI_GPU)]


def chosen_gpus(arguments: argparse.Namespace, machine: Machine) -> list[Gpu]:
    named = find_managed_gpus(machine.gpus, arguments.gpu) if arguments.gpu else machine.gpus
    return [gpu for gpu in machine.probeable() if gpu in named]
