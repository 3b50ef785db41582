import argparse
from dataclasses import replace

from gpuwatchd.cli.commands.status import present
from gpuwatchd.cli.parser import overrides_of
from gpuwatchd.cli.progress import interactive_round
from gpuwatchd.config.loader import Configuration, load_configuration
from gpuwatchd.model.errors import UsageError
from gpuwatchd.rounds.case_list import every_probe, known_probes
from gpuwatchd.rounds.one_off import check_once, observed_machine, require_evidence_of_torch


def execute(arguments: argparse.Namespace) -> int:
    configuration = load_configuration(overrides_of(arguments))
    probes = _probes(arguments, configuration)
    with (
        interactive_round(probes, arguments.seed) as plan,
        observed_machine(configuration) as machine,
    ):
        status = check_once(machine, arguments.gpu, replace(plan, whole_memory=arguments.whole_memory))
    require_evidence_of_torch(machine, status)
    return present(status, as_json=arguments.json)


def _probes(arguments: argparse.Namespace, configuration: Configuration) -> list[str]:
    if arguments.no_probes:
        if arguments.whole_memory or arguments.level == "full":
            raise UsageError("--no-probes rules out --level full and --whole-memory; drop one of them")
        return []
    level = every_probe(configuration) if arguments.level == "full" else configuration.quick_probes
    return known_probes(configuration, [*(arguments.probe or level), *["memory"] * arguments.whole_memory])
