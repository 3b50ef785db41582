"""What the database holds. Fields may be added, with defaults; none may be renamed or dropped."""

from typing import Literal

from msgspec import Struct

from gpuwatchd.model.environment import OpenedDevice, Software
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.results import Outcome, Result


class Condition(Finding, frozen=True, kw_only=True):
    """A finding that still holds."""

    source: Source
    # Unix times.
    since: float
    last_seen: float
    # Any one of these ends it; see diagnosis.causes.Clearing.
    cleared_by: tuple[str, ...]
    boot_id: str | None = None
    # The failing cases, as probe/case, and the fingerprint of the stack that they failed on.
    cases: tuple[str, ...] = ()
    stack: str | None = None
    # Those cases hung or reset the GPU, and do not run until an operator clears this.
    suspends: bool = False
    # When it turns critical, unless the driver has reported a recovery by then.
    escalates_at: float | None = None
    expires_at: float | None = None
    # What `isolate` concluded, in a sentence.
    isolation: str | None = None
    # The same fault was there before a reboot.
    repeat: bool = False
    # The configured reason. Never stored, because it follows the configuration.
    silenced: str | None = None

    @property
    def key(self) -> str:
        return condition_key(self, self.source)


def condition_key(finding: Finding, source: Source) -> str:
    return "|".join((finding.gpu or "", finding.environment or "", finding.cause, source, finding.subject))


class ProbeRecord(Struct, frozen=True, kw_only=True):
    """The latest run of one probe on one GPU in one environment."""

    gpu: str
    environment: str
    probe: str
    outcome: Outcome
    finished: float
    last_passed: float | None = None
    boot_id: str | None = None
    stack: str
    device: OpenedDevice | None = None
    results: tuple[Result, ...]
    # For the latest runs, oldest first: whether one had a failure that a fresh worker did not repeat.
    stumbles: tuple[bool, ...] = ()
    # By attention pattern: how long before `finished` its forced backends ran, if they sat this run out.
    waited: dict[str, float] = {}
    # Of all runs so far.
    flops_verified: float = 0.0

    @property
    def key(self) -> str:
        return probe_key(self.gpu, self.environment, self.probe)


def probe_key(gpu: str, environment: str, probe: str) -> str:
    return f"{gpu}|{environment}|{probe}"


class KnownGpu(Struct, frozen=True, kw_only=True):
    gpu: Gpu
    # Another card took its slot. Its records wait under its UUID in case it turns up again.
    shelved: bool = False

    @property
    def key(self) -> str:
        return self.gpu.id


class KnownEnvironment(Struct, frozen=True, kw_only=True):
    name: str
    software: Software

    @property
    def key(self) -> str:
        return self.name


TallyMetric = Literal["probe_runs", "failures", "kernel_records_lost"]


class Tally(Struct, frozen=True, kw_only=True):
    """One series of a counter, kept so that restarts and one-off checks lose no count."""

    metric: TallyMetric
    labels: dict[str, str]
    value: int = 0

    @property
    def key(self) -> str:
        return "|".join((self.metric, *self.labels.values()))


class Hold(Struct, frozen=True, kw_only=True):
    """A named pause of one GPU or, with none, of the whole host."""

    name: str
    gpu: str | None = None
    by: str
    reason: str | None = None
    since: float
    until: float | None = None
    # A job's hold names a Slurm job or a process, and ends with it or with this boot.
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


class Bookmark(Struct, frozen=True, kw_only=True):
    """Where a reader left off, as its own JSON."""

    reader: str
    position: str

    @property
    def key(self) -> str:
        return self.reader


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
]


class Event(Struct, frozen=True, kw_only=True):
    time: float
    kind: EventKind
    gpu: str | None = None
    cause: str | None = None
    source: Source | None = None
    finding: Finding | None = None
    # What replays a probe's failure.
    result: Result | None = None
    by: str | None = None
    reason: str | None = None
    repeat: bool = False
