"""Running one environment's cases on one GPU, in as many fresh workers as it takes."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from gpuwatchd.config.settings import ProbeSettings
from gpuwatchd.diagnosis.worker_failures import cosmetic_findings
from gpuwatchd.model.environment import Environment, OpenedDevice, Software
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import ALL_CASES, ProbeRun, Result
from gpuwatchd.probing.attempts import Attempt, AttemptReader
from gpuwatchd.probing.crash_budget import CrashBudget
from gpuwatchd.probing.installation import CHANGED, versions_of
from gpuwatchd.probing.preemption import CANNOT_TELL
from gpuwatchd.probing.worker_run import Death, Observer, WorkerRun, run_worker
from gpuwatchd.process.survivors import Survivor
from gpuwatchd.worker.cases import Case


def skipped_probe_run(gpu: Gpu, environment: Environment, probes: Sequence[str], reason: str) -> ProbeRun:
    return ProbeRun(
        gpu=gpu,
        environment=environment,
        started=time.time(),
        finished=time.time(),
        results=tuple(_skipped_probe(gpu, environment, probe, reason) for probe in probes),
        interruption=reason,
        unfinished=frozenset(probes),
    )


def _skipped_probe(gpu: Gpu, environment: Environment, probe: str, reason: str) -> Result:
    return Result(
        gpu=gpu.id,
        environment=environment.name,
        probe=probe,
        case=ALL_CASES,
        outcome="skipped",
        message=reason,
    )


class ProbeRunner:
    """Runs the cases of one probe run, repeating each failure in a fresh worker to confirm it. Single-use."""

    def __init__(
        self,
        reader: AttemptReader,
        settings: ProbeSettings,
        observer: Observer,
        options: dict[str, Any] | None,
        peers: Sequence[Gpu] = (),
        free_bytes: int | None = None,
    ) -> None:
        self.survivors: list[Survivor] = []
        self._began = time.monotonic()
        self._reader = reader
        self._settings = settings
        self._observer = observer
        self._options = options
        self._peers = peers
        self._free_bytes = free_bytes
        self._inspection: dict[str, Any] | None = None
        self._settled: dict[str, Attempt] = {}
        # Failures that a fresh worker has yet to repeat, by case key. The key None is for a failed start.
        self._unconfirmed: dict[str | None, Attempt] = {}
        self._unrepeated: list[Attempt] = []
        self._failed_start: Attempt | None = None
        self._crash_budget = CrashBudget(on_gpu=reader.gpu.vendor != "cpu")
        self._skipped_after_hangs: list[str] = []
        self._bystanders: dict[str, Finding] = {}
        self._software: Software | None = None
        self._device: OpenedDevice | None = None
        self._installation: str | None = None
        self._has_torch = True
        self._wedged = self._started_worker = self._changed = False

    def probe_run(self, cases: Sequence[Case], skip_reasons: Mapping[str, str]) -> ProbeRun:
        """Run `cases`, except those whose key is in `skip_reasons`."""
        for case in cases:
            if case.key in skip_reasons:
                self._skip(case, skip_reasons[case.key])
        reader, interruption = self._reader, None
        while (
            pending := [case for case in cases if case.key not in self._settled]
        ) and not self._failed_start:
            interruption = interruption or self._observer.interruption() or self._run_worker(pending)
            if interruption:
                break
        if self._changed and not self.survivors:
            probes = list(dict.fromkeys(case.probe for case in cases))
            called_off = skipped_probe_run(reader.gpu, reader.environment, probes, interruption or CHANGED)
            return replace(called_off, started_worker=self._started_worker)
        return self._conclude(cases, interruption)

    def _run_worker(self, pending: list[Case]) -> str | None:
        reader = self._reader
        run = run_worker(
            reader.environment,
            "probe",
            self._settings,
            self._observer,
            gpu=reader.gpu,
            peers=self._peers,
            cases=pending,
            seed=reader.seed,
            free_bytes=self._free_bytes,
            options=self._options if self._inspection is None else None,
        )
        self._note_facts(run)
        if run.interruption == CANNOT_TELL and run.last_case and run.last_case not in run.finished:
            # The worker was stopped in case a job had arrived, but a case that stalls the driver must still
            # be reported.
            stalled = dataclasses.replace(
                run, death=Death("timeout", "the driver stopped answering meanwhile")
            )
            self._unrepeated.append(reader.attempts(stalled, pending)[-1])
        attempts = reader.attempts(run, pending)
        if not attempts and not run.interruption:
            attempts = [reader.failed_start(run, pending[0].probe)]
        if run.last_case and (first := self._unconfirmed.pop(None, None)):
            self._unrepeated.append(first)
        # A job that has just arrived explains an error, so one that is seen with it confirms nothing.
        interruption = run.interruption or (self._observer.interruption() if run.death else None)
        for attempt in attempts:
            if not (interruption and attempt.result.failed) or attempt.result.outcome == "wrong_result":
                self._weigh(attempt, run)
        self._skip_doomed(pending)
        if run.survivors:
            self._wedged = run.software is not None and not interruption
            return interruption or "a worker could not be killed"
        return interruption

    def _note_facts(self, run: WorkerRun) -> None:
        self._started_worker = True
        self.survivors += run.survivors
        self._changed |= run.saw_change or len({self._installation, run.installation} - {None}) > 1
        self._installation = run.installation or self._installation
        self._changed |= len({versions_of(self._software), versions_of(run.software)} - {None}) > 1
        self._software = run.software or self._software
        self._device = run.device or self._device
        self._inspection = self._inspection or run.inspection
        self._has_torch = run.has_torch
        for found in cosmetic_findings(self._reader.classifier, run.output):
            self._bystanders[found.cause] = found

    def _weigh(self, attempt: Attempt, run: WorkerRun) -> None:
        result = attempt.result
        key = attempt.case.key if attempt.case else None
        first = self._unconfirmed.pop(key, None)
        if first and first.result.outcome == "wrong_result":
            # The original wrong result is kept, whatever the rerun did.
            self._settle(first, repeated=result.outcome == "wrong_result")
        elif not result.failed or result.known_flaw:
            self._unrepeated += [first] if first else []
            self._settle(attempt)
        elif (first and result.outcome != "wrong_result") or self._needs_no_rerun(attempt, run):
            self._settle(attempt, repeated=True)
        else:
            self._unconfirmed[key] = attempt

    def _needs_no_rerun(self, attempt: Attempt, run: WorkerRun) -> bool:
        # There is no second try beside a worker that would not die.
        if not run.has_torch or (attempt.fatal and run.survivors):
            return True
        return attempt.fatal and self._crash_budget.repeats(attempt.result)

    def _settle(self, attempt: Attempt, repeated: bool | None = None) -> None:
        attempt = Attempt(
            replace(attempt.result, repeated=repeated), attempt.case, attempt.diagnosis, attempt.fatal
        )
        if attempt.case is None:
            self._failed_start = attempt
            return
        self._settled[attempt.case.key] = attempt
        if attempt.fatal and repeated:
            self._crash_budget.add(attempt.case, attempt.result)

    def _skip_doomed(self, pending: list[Case]) -> None:
        for case in pending:
            untried = case.key not in self._settled and case.key not in self._unconfirmed
            if untried and (reason := self._crash_budget.reason_to_skip(case)):
                self._skip(case, reason)
                self._skipped_after_hangs += [case.key] if self._crash_budget.would_hang(case) else []

    def _skip(self, case: Case, reason: str) -> None:
        self._settled[case.key] = Attempt(replace(self._reader.blank(case), message=reason), case)

    def _conclude(self, cases: Sequence[Case], interruption: str | None) -> ProbeRun:
        reader = self._reader
        unreached = list(dict.fromkeys(case.probe for case in cases if case.key not in self._settled))
        for first in self._unconfirmed.values():
            if first.result.outcome == "wrong_result":
                self._settle(first, repeated=False)
            elif not interruption:
                self._unrepeated.append(first)
        attempts = [self._settled[case.key] for case in cases if case.key in self._settled]
        results = [replace(first.result, repeated=False) for first in self._unrepeated]
        results += (attempt.result for attempt in attempts)
        diagnoses = {a.result.key: a.diagnosis for a in (*self._unrepeated, *attempts) if a.diagnosis}
        for probe in unreached:
            if self._failed_start and self._failed_start.diagnosis:
                results.append(replace(self._failed_start.result, probe=probe))
                diagnoses[results[-1].key] = self._failed_start.diagnosis
            else:
                results.append(_skipped_probe(reader.gpu, reader.environment, probe, interruption or ""))
        finished = time.time()
        return ProbeRun(
            installation=self._installation,
            gpu=reader.gpu,
            environment=reader.environment,
            # By the clock as it is now, which may have been set meanwhile.
            started=finished - (time.monotonic() - self._began),
            finished=finished,
            results=tuple(results),
            software=self._software,
            device=self._device,
            inspection=self._inspection,
            diagnoses=diagnoses,
            bystanders=tuple(self._bystanders.values()),
            interruption=interruption if unreached else None,
            unfinished=frozenset(unreached),
            skipped_after_hangs=tuple(self._skipped_after_hangs),
            started_worker=self._started_worker,
            has_torch=self._has_torch,
            wedged=self._wedged,
        )
