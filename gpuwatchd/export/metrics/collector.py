"""The state as metric families. docs/metrics.md lists every series."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuwatchd.diagnosis.causes import catalogue
from gpuwatchd.export.metrics.comparisons import comparison_families
from gpuwatchd.export.metrics.families import Family, family
from gpuwatchd.export.metrics.telemetry import telemetry_families
from gpuwatchd.model.findings import HEALTH_STATES
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import ProbeRecord, StoredCounter
from gpuwatchd.model.results import OUTCOMES, Result
from gpuwatchd.model.status import Status
from gpuwatchd.worker.cases import QUICK_PROBES

_PROBE = ("gpu", "environment", "probe")
# These start at zero, so that `increase` sees their first occurrence.
_FORESEEN_FAILURES = ("hsa_exception", "blas_init_failed", "wrong_result", "crashed", "unclassified")


class _Part:
    """A cached group of families, rebuilt and rendered again only when its source has changed."""

    def __init__(self) -> None:
        self._source: object = None
        self._families: list[Family] = []

    def families(self, source: object, make: Callable[[], Iterable[Family]]) -> list[Family]:
        if source != self._source:
            self._families = list(make())
        # Stored even if equal, so that the next comparison is by identity and the old one can be freed.
        self._source = source
        return self._families


class MetricsCollector:
    """Builds a state's metric families, reusing across samples those that change only with a round."""

    def __init__(self) -> None:
        self._counters, self._comparisons, self._probes = _Part(), _Part(), _Part()

    def families(
        self,
        status: Status,
        records: Sequence[ProbeRecord],
        counters: Iterable[StoredCounter],
        sample: HostSample | None,
        flags: dict[str, bool],
    ) -> list[Family]:
        gpus = [gpu.id for gpu in status.gpus if gpu.state != "partitioned"]
        environments = [environment.name for environment in status.environments]
        probes = list(dict.fromkeys((*QUICK_PROBES, *(result.probe for result in status.results))))
        counted = (gpus, environments, probes, list(counters))
        return [
            *_daemon_families(status, flags),
            *_gpu_families(status),
            *self._counters.families(counted, lambda: _counter_families(*counted)),
            *self._comparisons.families(
                (status.baselines, status.comparisons), lambda: comparison_families(status)
            ),
            *(telemetry_families(sample) if sample else ()),
            *self._probes.families(records, lambda: _probe_families(records)),
        ]


def _daemon_families(status: Status, flags: dict[str, bool]) -> Iterator[Family]:
    yield family("build_info", "The version of gpuwatchd.", ["version"], [([status.version], 1)])
    yield family(
        "state_timestamp_seconds",
        "When these metrics were rendered. A scrape serves the last rendering and never waits for a driver.",
        [],
        [([], status.time)],
    )
    yield family("config_reload_success", "0 if the last reload was refused.", [], [([], flags["reload"])])
    yield family("store_success", "0 if the last write to the database failed.", [], [([], flags["store"])])
    yield family(
        "drain_withheld",
        "1 while the brake keeps this host in service, although its faults would take it out.",
        [],
        [([], status.drain_withheld is not None)],
    )
    yield family(
        "environment_info",
        "The software in each environment.",
        ["environment", "python", "torch", "runtime", "transformers"],
        (([e.name, e.python, e.torch, e.runtime, e.transformers], 1) for e in status.environments if e.torch),
    )
    yield family(
        "environment_advisory",
        "1 for an environment that is no part of a GPU's health.",
        ["environment"],
        (([each.name], 1) for each in status.environments if each.advisory),
    )


def health_family(status: Status) -> Family:
    return family(
        "gpu_health",
        "Each GPU's health. Exactly one state is 1.",
        ["gpu", "state"],
        (([gpu.id, state], gpu.health == state) for gpu in status.gpus for state in HEALTH_STATES),
    )


def _gpu_families(status: Status) -> Iterator[Family]:
    gpus = status.gpus
    yield family(
        "gpu_info",
        "Each managed GPU's identity.",
        ["gpu", "vendor", "name", "index", "uuid", "arch", "driver", "vbios"],
        (([g.id, g.vendor, g.name, g.index, g.uuid, g.arch, g.driver, g.vbios], 1) for g in gpus),
    )
    yield health_family(status)
    yield family("gpu_paused", "1 while a hold covers the GPU.", ["gpu"], (([g.id], g.paused) for g in gpus))
    yield family(
        "gpu_waiting",
        "1 while the GPU's round is put off, as for a job.",
        ["gpu"],
        (([gpu.id], gpu.waiting is not None) for gpu in gpus),
    )
    yield family(
        "condition",
        "1 while a finding holds. An empty gpu means the host, an empty environment all of them.",
        ["gpu", "cause", "blame", "severity", "environment"],
        (([c.gpu, c.cause, c.blame, c.severity, c.environment], 1) for c in status.findings),
    )


def _counter_families(
    gpus: Sequence[str], environments: Sequence[str], probes: Sequence[str], counters: Sequence[StoredCounter]
) -> Iterator[Family]:
    counts = {(counter.metric, *counter.labels.values()): counter.value for counter in counters}
    runs = [
        (gpu, environment, probe, outcome)
        for gpu in gpus
        for environment in environments
        for probe in probes
        for outcome in OUTCOMES
    ]
    yield family(
        "probe_runs_total",
        "Runs of each probe, by outcome.",
        [*_PROBE, "outcome"],
        ((labels, counts.get(("probe_runs", *labels), 0)) for labels in runs),
    )
    foreseen = [
        ((gpu, cause, catalogue()[cause].blame, "probe"), 0) for gpu in gpus for cause in _FORESEEN_FAILURES
    ]
    yield family(
        "failures_total",
        "Failures seen, by where the evidence came from.",
        ["gpu", "cause", "blame", "source"],
        (*foreseen, *((key[1:], count) for key, count in counts.items() if key[0] == "failures")),
    )
    yield family(
        "kernel_records_lost_total",
        "Kernel messages that were overwritten before they were read.",
        [],
        [([], counts.get(("kernel_records_lost",), 0))],
    )


def _probe_families(records: Sequence[ProbeRecord]) -> Iterator[Family]:
    ran = [((r.gpu, r.environment, r.probe), r) for r in records if r.outcome != "skipped"]
    yield family(
        "probe_success",
        "1 if the probe's last run passed. Probes run on a schedule, not on a scrape.",
        _PROBE,
        ((labels, record.outcome == "pass") for labels, record in ran),
    )
    yield family(
        "probe_last_run_timestamp_seconds",
        "When the probe last ran.",
        _PROBE,
        ((k, r.finished) for k, r in ran),
    )
    yield family(
        "probe_last_success_timestamp_seconds",
        "When the probe last passed.",
        _PROBE,
        ((labels, record.last_passed) for labels, record in ran),
    )
    yield family(
        "probe_verified_flops_total",
        "Operations whose every output bit was checked.",
        _PROBE,
        (((r.gpu, r.environment, r.probe), r.flops_verified) for r in records if r.probe in QUICK_PROBES),
    )
    cases = [((*labels, result.case), result) for labels, record in ran for result in record.results]
    yield family(
        "probe_duration_seconds",
        "How long one call of the case's kernels took.",
        [*_PROBE, "case"],
        ((labels, result.duration_seconds) for labels, result in cases),
    )
    yield family(
        "probe_flops_per_second",
        "The case's nominal operations over its duration, where its numbers were right.",
        [*_PROBE, "case"],
        ((labels, result.flops_per_second) for labels, result in cases if result.outcome == "pass"),
    )
    yield family(
        "probe_bytes_per_second",
        "The bandwidth of a memory or copy case, where its data was right.",
        [*_PROBE, "case"],
        ((labels, result.bytes_per_second) for labels, result in cases if result.outcome == "pass"),
    )
    yield family(
        "probe_error_ratio",
        "The case's worst error over its bound. +Inf for NaN, or for any error in an exact product.",
        [*_PROBE, "case"],
        ((labels, _error_ratio(result)) for labels, result in cases if not result.known_flaw),
    )


def _error_ratio(result: Result) -> float | None:
    return math.inf if result.outcome == "wrong_result" and result.error_ratio is None else result.error_ratio
