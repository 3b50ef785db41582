"""The records in the database. Fields may be added, with defaults; none may be renamed or dropped."""

from typing import Literal

from msgspec import Struct

from gpuwatchd.model.environment import OpenedDevice, Software
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import Outcome, Result
from gpuwatchd.model.timestamps import Deadline, Timestamp


class Affected(Struct, frozen=True, kw_only=True):
    """A process or a Slurm job that was on a card when it had a fault."""

    # None if user names are not recorded.
    user: str | None = None
    # None for a job that had been given the GPU, but had no process on it when it was read.
    pid: int | None = None
    job: str | None = None


class Condition(Finding, frozen=True, kw_only=True):
    """A finding that still applies, stored until something clears it."""

    source: Source
    since: Timestamp
    last_seen: Timestamp
    # Any one of these ends it; see diagnosis.causes.Clearing.
    cleared_by: tuple[str, ...]
    boot_id: str | None = None
    # The failing cases, as probe/case, and the fingerprint of the stack that they failed on.
    cases: tuple[str, ...] = ()
    stack: str | None = None
    # Those cases hung or reset the GPU, and do not run until an operator clears this.
    suspends: bool = False
    # When it turns critical, unless the driver has reported a recovery by then.
    escalates_at: Deadline | None = None
    expires_at: Deadline | None = None
    # What `isolate` concluded, in a sentence.
    isolation: str | None = None
    # Controls, in a round or in `isolate`, have shown that the failure follows this card.
    pinned: bool = False
    # The same fault was there before a reboot.
    repeat: bool = False
    # The reason of the silence that matches it. Never stored, because it follows the configuration.
    silenced: str | None = None
    # In a status only: it is an advisory environment's, and so a notice.
    advisory: bool = False
    # For a fault of the hardware or driver: the card, and who was on it.
    uuid: str | None = None
    affected: tuple[Affected, ...] = ()
    # In a status only: every source that reports this fault, `source` first.
    sources: tuple[Source, ...] = ()

    @property
    def key(self) -> str:
        return condition_key(self, self.source)

    @property
    def is_hardware_fault(self) -> bool:
        """Whether it is critical and a card's own, so that the card needs the full level afterwards."""
        return self.severity == "critical" and self.blame == "hardware" and self.gpu is not None


def condition_key(finding: Finding, source: Source) -> str:
    return "|".join((finding.gpu or "", finding.environment or "", finding.cause, source, finding.subject))


class Bandwidth(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One case's bandwidth on one GPU, in bytes a second."""

    # Of the latest runs, oldest first.
    recent: tuple[float, ...]
    baseline: float = 0.0
    # A condition was raised for it, and has not ended by itself.
    reported: bool = False
    # An operator cleared its cause by name, so only a further fall counts.
    accepted: bool = False


class ProbeRecord(Struct, frozen=True, kw_only=True):
    """The latest run of one probe on one GPU in one environment."""

    gpu: str
    environment: str
    probe: str
    outcome: Outcome
    finished: Timestamp
    last_passed: Timestamp | None = None
    # Empty once the card has lost its driver or had a fault, after which this run is no evidence.
    boot_id: str | None = None
    stack: str
    device: OpenedDevice | None = None
    results: tuple[Result, ...]
    # Flaky failures. For each of the latest runs, oldest first: whether it had a failure that a fresh worker
    # did not repeat.
    stumbles: tuple[bool, ...] = ()
    # By attention pattern that this run deferred: how long before `finished` its forced backends last ran.
    waited: dict[str, float] = {}
    # The total over all runs so far.
    flops_verified: float = 0.0
    # By the case's key.
    bandwidths: dict[str, Bandwidth] = {}
    # Its environment was advisory, so it is no evidence about the GPU.
    advisory: bool = False

    @property
    def key(self) -> str:
        return probe_key(self.gpu, self.environment, self.probe)


def probe_key(gpu: str, environment: str, probe: str) -> str:
    return f"{gpu}|{environment}|{probe}"


class Fault(Struct, frozen=True, kw_only=True):
    """One occurrence of a critical hardware fault of a card."""

    cause: str
    summary: str
    since: Timestamp
    # When the card was reset, came back or was cleared. None until then.
    ended: Timestamp | None = None
    # The boot in which it began.
    boot_id: str | None = None
    # Since it ended, the card has been read and has not shown it.
    seen_sound: bool = False


class KnownGpu(Struct, frozen=True, kw_only=True):
    """A GPU that has been seen on this host, remembered so that its disappearance is noticed."""

    gpu: Gpu
    # It is gone and no longer expected, and its records are kept in case it comes back: under its own name if
    # another card took its slot.
    shelved: bool = False
    # The rest is for a whole card only.
    driver_binding: str | None = None
    # Probes that began earlier say nothing about it.
    evidence_since: Timestamp | None = None
    faults: tuple[Fault, ...] = ()
    # A fault of this cause has ended, and the full level has not passed since.
    unproven_cause: str | None = None

    @property
    def key(self) -> str:
        return self.gpu.id


class KnownEnvironment(Struct, frozen=True, kw_only=True):
    """An environment, with the software that a worker last reported in it."""

    name: str
    software: Software

    @property
    def key(self) -> str:
        return self.name


CounterMetric = Literal["probe_runs", "failures", "kernel_records_lost"]


class StoredCounter(Struct, frozen=True, kw_only=True):
    """One series of a counter, kept so that restarts and one-off checks lose no count."""

    metric: CounterMetric
    labels: dict[str, str]
    value: int = 0

    @property
    def key(self) -> str:
        return "|".join((self.metric, *self.labels.values()))


class Hold(Struct, frozen=True, kw_only=True):
    """A named pause of one GPU or, if `gpu` is None, of the whole host. `status` and the JSON say "hold"."""

    name: str
    gpu: str | None = None
    by: str
    reason: str | None = None
    since: Timestamp
    until: Deadline | None = None
    # A pause for a job names a Slurm job or a process, and ends with it or with this boot.
    slurm_job: str | None = None
    pid: int | None = None
    pid_started: float | None = None
    boot_id: str | None = None

    @property
    def key(self) -> str:
        return f"{self.name}|{self.gpu or ''}"

    @property
    def for_job(self) -> bool:
        return self.slurm_job is not None or self.pid is not None


class Cursor(Struct, frozen=True, kw_only=True):
    """A reader's saved position or other private state, as JSON in a format that the reader chooses."""

    reader: str
    position: str

    @property
    def key(self) -> str:
        return self.reader


class Storm(Struct, frozen=True):
    """A failure that repeats so often that the history gets only one entry a minute for it."""

    source: Source
    # When the last history entry for it was written.
    noted: Timestamp
    # The latest occurrence since then, with the count of all of them.
    unnoted: Finding | None = None
    # What its history entries give as their reason.
    reason: str | None = None


class Streak(Struct, frozen=True):
    """Successive samples of one boot that showed the same trouble on one GPU."""

    boot_id: str | None
    since: Timestamp
    seen: Timestamp
    samples: int


class KernelPosition(Struct, kw_only=True):
    """How far the kernel log has been read.

    It is stored in the same transaction as what was read, so a crash neither loses nor repeats a record.
    """

    boot_id: str | None
    sequence: int = -1
    # False until the log has once been read to its end. Messages up to then go only into the history.
    caught_up: bool = False
    # By "gpu xid": events already counted through NVML, so that a reader of the log does not count them
    # again.
    from_nvml: dict[str, int] = {}


class IsolationAttempts(Struct, kw_only=True):
    """The daemon's attempts to isolate one condition. They still count if it ends and comes back."""

    unfinished: int = 0
    finished: int = 0
    not_before: Deadline = 0.0


class CrashStreak(Struct, kw_only=True):
    """Successive rounds in which one probe crashed, on one GPU in one environment."""

    rounds: int
    cases: list[str]
    stack: str
    # The seed of the last crash that was counted, so that it counts only once: a probe record repeats that
    # result for as long as its case is skipped.
    seed: int | None
    # The daemon skips these cases until then.
    until: Deadline


class WithheldDrain(Struct, frozen=True):
    """The brake's latest refusal to take this host out of service."""

    reason: str
    time: Timestamp


EventKind = Literal[
    "raised",
    "cleared",
    "failure",
    "paused",
    "resumed",
    "retired",
    "isolated",
    "stack_changed",
    "compared",
    "accepted",
    "burn",
]


class Event(Struct, frozen=True, kw_only=True):
    """One entry in the history, as `gpuwatchd events` shows it."""

    time: float
    kind: EventKind
    gpu: str | None = None
    environment: str | None = None
    cause: str | None = None
    source: Source | None = None
    finding: Finding | None = None
    # For a probe's failure: the result, which has what is needed to replay it.
    result: Result | None = None
    by: str | None = None
    reason: str | None = None
    repeat: bool = False
    # As in a Condition.
    uuid: str | None = None
    affected: tuple[Affected, ...] = ()
