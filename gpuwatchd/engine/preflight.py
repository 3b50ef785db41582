"""Refusing a configuration that cannot work, before anything starts."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatchd.config.cron import parse_cron, parse_timezone
from gpuwatchd.config.durations import Duration
from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.diagnosis.probe_findings import OUTPUT
from gpuwatchd.diagnosis.silences import check_silences
from gpuwatchd.diagnosis.worker_failures import no_torch
from gpuwatchd.engine.case_list import cases_for, every_probe, runs_in
from gpuwatchd.model.activity import WORKER_TAG_PREFIX
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.results import STARTUP
from gpuwatchd.probing.interpreter import check_startable, refuse_foreign_script
from gpuwatchd.probing.preemption import Preemptor
from gpuwatchd.probing.worker_run import run_worker
from gpuwatchd.worker.cases import FULL_PROBES, LAYERS_PROBE

# Looking for torch does not import it. An environment that takes longer gets the benefit of the doubt.
_LOCATE_TIMEOUT = Duration(5)


def check_configuration(configuration: Configuration) -> Classifier:
    """Raise a UsageError for mistakes that parsing the file could not find. Return the rule engine."""
    settings = configuration.settings
    parse_cron(settings.probes.full_cron)
    parse_timezone(settings.probes.full_timezone)
    for probe in settings.probe:
        if probe.name in {*FULL_PROBES, STARTUP, OUTPUT, "selftest"} - {LAYERS_PROBE}:
            raise UsageError(f"the name {probe.name!r} is taken by gpuwatchd; rename that [[probe]]")
        for path in filter(None, (probe.script, probe.model)):
            if (
                path.startswith("/")
                and not os.path.exists(path)
                and _only_on_the_host(configuration, probe.name)
            ):
                raise UsageError(f"probe {probe.name!r}: {path} does not exist; correct the path")
    cases = [
        case for probe in every_probe(configuration) for case in cases_for(configuration, probe, small=False)
    ]
    check_silences(settings.silence, [case.key for case in cases])
    for environment in configuration.environments:
        check_startable(environment)
        for probe in settings.probe:
            code = probe.script or (probe.model if probe.trust_remote_code else None)
            if code and runs_in(configuration, probe.name, environment.name):
                refuse_foreign_script(environment, code)
    return Classifier(configuration.rules_dir)


def _only_on_the_host(configuration: Configuration, probe: str) -> bool:
    """Whether the probe's paths must exist on the host. A `command` environment's may be a container's."""
    return all(
        each.kind != "command"
        for each in configuration.environments
        if runs_in(configuration, probe, each.name)
    )


def require_torch(configuration: Configuration) -> None:
    """Refuse when environments are named and none has torch. With none named, telemetry is still of use."""
    settings = replace(configuration.settings.probes, startup_timeout=_LOCATE_TIMEOUT)
    preemptor = Preemptor(f"{WORKER_TAG_PREFIX}locate", lambda: None)
    for environment in configuration.environments:
        if environment.kind == "default" or run_worker(environment, "locate", settings, preemptor).has_torch:
            return
    raise no_torch_error(configuration.environments)


def no_torch_error(environments: Sequence[Environment]) -> UsageError:
    missing = no_torch(environments[0])
    return UsageError(f"{missing.summary}; {missing.advice[0].lower()}{missing.advice[1:].rstrip('.')}")
