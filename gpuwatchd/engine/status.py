"""Combining the state and the latest sample of the host into a status."""

import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import asdict, replace

from gpuwatchd import __version__
from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.causes import MAY_BE_CRITICAL
from gpuwatchd.diagnosis.draining import drain_faults
from gpuwatchd.diagnosis.duplicates import merge_sources
from gpuwatchd.diagnosis.fabric import ports
from gpuwatchd.diagnosis.gpu_states import WORKING, just_booted
from gpuwatchd.diagnosis.health import (
    health_of,
    missing_probe_evidence,
    passed,
    predates_layers,
    stack_fingerprint,
    worst,
)
from gpuwatchd.diagnosis.probe_findings import OUTPUT
from gpuwatchd.diagnosis.silences import apply_silences, is_silenced
from gpuwatchd.engine.case_list import every_probe
from gpuwatchd.engine.in_use import way_to_verify
from gpuwatchd.engine.short_deadline import suspected_hangs
from gpuwatchd.model.advice import for_vendor, sole_vendor
from gpuwatchd.model.baselines import baseline_key
from gpuwatchd.model.burn import BURN
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.findings import SEVERITIES
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.holders import GpuUse, HostUse
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.records import Condition, ProbeRecord, probe_key
from gpuwatchd.model.results import STARTUP, Result
from gpuwatchd.model.state import State
from gpuwatchd.model.status import EnvironmentStatus, GpuStatus, SilenceStatus, Status
from gpuwatchd.model.telemetry import Readings
from gpuwatchd.state.brake import withheld_drain
from gpuwatchd.state.holders import host_use, without_users
from gpuwatchd.state.inventory import recent_faults
from gpuwatchd.state.pauses import describe_pause, maintenance_pause, pause_of
from gpuwatchd.worker.cases import LAYERS_PROBE


@dataclass(frozen=True, kw_only=True)
class HealthReport:
    """A view of the state and the latest sample that works out each GPU's health and builds the Status."""

    configuration: Configuration
    state: State
    gpus: Sequence[Gpu]
    # None when there is no fresh sample.
    sample: HostSample | None
    # The probes that must have passed for a GPU to be healthy. If empty, readings alone decide.
    probes: Sequence[str]
    # By GPU: the results that say why its latest round was skipped.
    skips: Mapping[str, Sequence[Result]]
    # This command's own timeouts under a deadline that it shortened. They are never stored.
    timeouts: Sequence[Result] = ()

    def status(self, now: float, notes: Sequence[str] = ()) -> Status:
        managed = [gpu for gpu in self.gpus if gpu.state != "unmanaged"]
        findings = self._conditions(managed, now)
        by_place = defaultdict(list)
        for found in findings:
            by_place[found.gpu].append(found)
        gpus = [self._gpu_status(gpu, by_place, now) for gpu in managed]
        stored = [result for record in self.records() for result in record.results]
        skipped = [result for gpu in managed for result in self.skips.get(gpu.id, ())]
        keys = (
            baseline_key(gpu.id, each.name) for gpu in managed for each in self.configuration.environments
        )
        baselines = [baseline for key in keys if (baseline := self.state.baselines.get(key))]
        withheld = withheld_drain(self.state, drain_faults(findings, self.configuration.settings.policy))
        braked = [f"The host stays in service with its faults: {withheld}."] if withheld else []
        return Status(
            version=__version__,
            host=socket.gethostname(),
            time=now,
            health=worst(gpu.health for gpu in gpus) if gpus else health_of(findings, has_evidence=False),
            basis="probes" if self.probes else "passive",
            notes=(*self._notes(managed), *braked, *notes),
            gpus=tuple(gpus),
            unmanaged=tuple(gpu for gpu in self.gpus if gpu.state == "unmanaged"),
            environments=tuple(map(self._environment_status, self.configuration.environments)),
            findings=tuple(merge_sources(findings)),
            holds=tuple(self.state.holds.values()),
            silences=tuple(
                SilenceStatus(**asdict(silence)) for silence in self.configuration.settings.silence
            ),
            fabric_ports=self.sample.physical_ports if self.sample else (),
            drain_withheld=withheld,
            results=(*stored, *skipped),
            # A card that moved to another slot keeps its comparison, which still names the old id.
            comparisons=tuple(
                replace(each.comparison, gpu=each.gpu) for each in baselines if each.comparison
            ),
            baselines=tuple(each.status for each in baselines),
        )

    def records(
        self, gpus: Sequence[Gpu] | None = None, probes: Sequence[str] | None = None
    ) -> list[ProbeRecord]:
        """The stored probe records, by default of every managed GPU and every probe."""
        return [
            record
            for gpu in gpus or self.gpus
            if gpu.state != "unmanaged"
            for environment in self.configuration.environments
            for record in self._records(
                gpu, environment, every_probe(self.configuration) if probes is None else probes
            )
            if record
        ]

    def missing_evidence(self, gpu: Gpu) -> str | None:
        sample = self.sample
        if sample is None:
            return (
                "the host is paused" if maintenance_pause(self.state.holds.values()) else "no fresh reading"
            )
        if gpu.state not in WORKING:
            return ("just booted: " if just_booted(sample) else "") + gpu.state_reason
        if not self.probes:
            read = any(
                sample.readings.get(name, Readings()) != Readings() for name in (gpu.id, gpu.pci_address)
            )
            return None if read or gpu.state == "suspended" else "it gives no readings, and no probe ran"
        if gpu.state == "partitioned":
            verified = any(not self.missing_evidence(each) for each in self._partitions[gpu.id])
            return None if verified else "none of its partitions has passed a probe"
        if not self._deciding:
            return "only advisory environments probe it"
        if gap := self.missing_round(gpu, sample, for_verdict=True):
            return gap
        verified = any(passed(self._records(gpu, each, self.probes)) for each in self._deciding.values())
        return None if verified else "no environment has passed its probes"

    def missing_round(self, gpu: Gpu, sample: HostSample, *, for_verdict: bool = False) -> str | None:
        """Why the stored probe records, passed or failed, do not describe the GPU as it is now.

        A verdict needs no advisory environment, and accepts a round from before the layers probe existed.
        """
        for environment in self._deciding.values() if for_verdict else self.configuration.environments:
            known = self.state.environments.get(environment.name)
            stack = stack_fingerprint(
                gpu, sample.kernel_release, environment, known.software if known else None
            )
            records = dict(zip(self.probes, self._records(gpu, environment, self.probes), strict=True))
            if for_verdict and predates_layers(records):
                del records[LAYERS_PROBE]
            if gap := missing_probe_evidence(list(records.values()), sample.boot_id, stack):
                return gap
        return None

    def _missing_proof(self, gpu: Gpu) -> str | None:
        """`missing_evidence`, and what else stands between a passing quick round and a verdict of healthy."""
        if any(result.gpu == gpu.id for result in self.timeouts):
            return f"a case did not finish within --timeout {self.configuration.settings.probes.timeout}"
        card = self.state.gpus.get(gpu.pci_address)
        cause = card.unproven_cause if card and self.sample and gpu.state in WORKING else None
        if card and cause and not is_silenced(self.configuration.settings.silence, cause, card.gpu):
            has_full = self.configuration.settings.probes.full
            check = f"gpuwatchd check{' --level full' * has_full}"
            return f"after {cause} it must pass `{check}`, or be cleared"
        return self.missing_evidence(gpu)

    @cached_property
    def _deciding(self) -> dict[str, Environment]:
        """The environments that a GPU's health rests on, by name."""
        return {each.name: each for each in self.configuration.environments if not each.advisory}

    @cached_property
    def _use(self) -> HostUse:
        return host_use(self.state)

    @cached_property
    def _partitions(self) -> defaultdict[str | None, list[Gpu]]:
        """The partitions, by their card's id."""
        partitions = defaultdict(list)
        for gpu in self.gpus:
            partitions[gpu.parent].append(gpu)
        return partitions

    def _records(self, gpu: Gpu, environment: Environment, probes: Sequence[str]) -> list[ProbeRecord | None]:
        return [self.state.probes.get(probe_key(gpu.id, environment.name, probe)) for probe in probes]

    def _conditions(self, managed: Sequence[Gpu], now: float) -> list[Condition]:
        by_id = {gpu.id: gpu for gpu in managed}
        places = {None, *by_id, *(gpu.parent for gpu in managed)}
        # A card that does not answer lists no partitions, and their hardware's faults are still its own.
        stored = (
            replace(each, gpu=self.state.card_of(each.gpu))
            if each.gpu not in places and each.blame == "hardware"
            else each
            for each in self.state.conditions.values()
        )
        shown = [
            self._as_shown(condition, by_id.get(condition.gpu or ""))
            for condition in (*stored, *suspected_hangs(self.timeouts, self.configuration, now))
            if condition.gpu in places and self._is_watched(condition, by_id.get(condition.gpu or ""))
        ]
        return sorted(shown, key=lambda each: (-SEVERITIES.index(each.severity), each.key))

    def _as_shown(self, condition: Condition, gpu: Gpu | None) -> Condition:
        """A condition as the present configuration has it, which may differ from the one that raised it."""
        settings = self.configuration.settings
        is_advisory = condition.environment in self.configuration.advisory_environments
        if is_advisory and not condition.is_hardware_fault:
            blame = "undetermined" if condition.blame in MAY_BE_CRITICAL else condition.blame
            condition = replace(condition, severity="notice", blame=blame, advisory=True)
        if condition.affected and not settings.telemetry.memory_by_user:
            condition = replace(condition, affected=without_users(condition.affected))
        vendor = (
            gpu.vendor if gpu else sole_vendor(each.vendor for each in self.gpus if each.state != "unmanaged")
        )
        condition = replace(condition, advice=for_vendor(condition.advice, vendor))
        return apply_silences(settings.silence, condition, gpu)

    def _is_watched(self, condition: Condition, gpu: Gpu | None) -> bool:
        """False for one that nothing could clear any more, because what raised it is no longer configured."""
        # A card that corrupts numbers does so in every environment, whichever one showed it.
        if condition.is_hardware_fault or (
            condition.blame == "hardware" and "probe" not in condition.cleared_by
        ):
            return True
        if (condition.source, condition.cause) == ("baseline", "unexpected_inventory"):
            return getattr(self.configuration.settings.expect, condition.subject, None) is not None
        if (condition.cause, condition.subject) == (ports.CAUSE, ports.COUNT):
            return self.configuration.settings.expect.fabric_ports is not None
        if condition.cause == "kernel_log_unreadable":
            return self.configuration.settings.logs.kernel
        if condition.source == "probe":
            subjects = (*every_probe(self.configuration), STARTUP, OUTPUT, BURN)
            is_repartitioned = gpu and gpu.state == "partitioned" and condition.blame != "hardware"
            if condition.subject.partition("/")[0] not in subjects or is_repartitioned:
                return False
        return condition.environment in (None, *(each.name for each in self.configuration.environments))

    def _gpu_status(
        self, gpu: Gpu, by_place: Mapping[str | None, Sequence[Condition]], now: float
    ) -> GpuStatus:
        family = {None, gpu.id, gpu.parent, *(each.id for each in self._partitions[gpu.id])}
        findings = (found for place in family for found in by_place.get(place, ()))
        missing = self._missing_proof(gpu)
        known = self.state.gpus.get(gpu.id)
        records = [
            record
            for record in self.records([gpu], self.probes or self.configuration.quick_probes)
            if record.environment in self._deciding
        ]
        passes = [record.last_passed for record in records if record.outcome != "skipped"]
        devices = [record.device for record in records if record.device]
        skips = [
            each
            for each in self.skips.get(gpu.id, ())
            if each.environment in self._deciding or not self._deciding
        ]
        health = health_of(findings, has_evidence=missing is None)
        idle_since = self._use.gpus.get(gpu.id, GpuUse()).idle_since if self.sample else None
        to_verify = self._to_verify(gpu, missing, idle_since, now) if health == "unknown" else None
        return GpuStatus(
            **asdict(gpu),
            health=health,
            in_use=to_verify is not None,
            to_verify=to_verify,
            idle_since=idle_since,
            missing_evidence=missing,
            last_probed=max((record.finished for record in records), default=None),
            last_passed=None if None in passes else min(filter(None, passes), default=None),
            waiting=skips[0].message if skips else None,
            paused=pause_of(self.state.holds.values(), gpu) is not None,
            identity_confirmed=all(device.identity_confirmed for device in devices) if devices else None,
            readings=self.sample.readings.get(gpu.id) if self.sample else None,
            processes=self.sample.processes.get(gpu.id) if self.sample else None,
            recent_faults=recent_faults(known, now) if known else (),
        )

    def _to_verify(self, gpu: Gpu, missing: str | None, idle_since: float | None, now: float) -> str | None:
        sample = self.sample
        if sample is None or gpu.state != "ready" or gpu.pci_address not in sample.readings:
            return None
        # After a fault or a failed round, more is in the way than its users.
        card = self.state.gpus.get(gpu.pci_address)
        if (card and card.unproven_cause) or missing != self.missing_round(gpu, sample, for_verdict=True):
            return None
        holds = self.state.holds.values()
        return way_to_verify(
            sample.processes.get(gpu.id, ()),
            maintenance_pause(holds, gpu) or pause_of(holds, gpu),
            None if idle_since is None else now - idle_since,
            self.configuration.settings.probes,
        )

    def _environment_status(self, environment: Environment) -> EnvironmentStatus:
        status = EnvironmentStatus(name=environment.name, advisory=environment.advisory)
        if known := self.state.environments.get(environment.name):
            found = known.software
            return replace(
                status,
                python=found.python,
                torch=found.torch,
                runtime=found.runtime,
                transformers=found.transformers,
            )
        return status

    def _notes(self, managed: Sequence[Gpu]) -> list[str]:
        notes = []
        if not self.probes:
            notes.append("No probe was run: this verdict rests on passive evidence alone.")
        elif any(gpu.vendor == "cpu" for gpu in managed):
            root = self.configuration.settings.sysroot
            where = "This machine" if root == "/" else f"The sysroot {root}"
            notes.append(f"{where} shows no sign of a GPU, so the CPU is probed instead.")
        if hold := maintenance_pause(self.state.holds.values()):
            notes.append(f"The host is {describe_pause(hold)}. No driver is read until `gpuwatchd resume`.")
        elif self.sample and not managed:
            signs = "; ".join(self.sample.gpu_signs)
            notes.append(
                f"No GPU can be listed, but there may be one: {signs}" if signs else "No GPU here is managed."
            )
        return notes
