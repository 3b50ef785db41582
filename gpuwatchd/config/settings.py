"""Every setting and its default. docs/configuration.md describes them."""

import re
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta, field

from gpuwatchd.config.burn import BurnSettings
from gpuwatchd.config.discovery import DiscoverySettings
from gpuwatchd.config.durations import Duration
from gpuwatchd.config.expect import ExpectSettings
from gpuwatchd.config.kubernetes import KubernetesSettings
from gpuwatchd.config.section import Section
from gpuwatchd.config.serving import LogFormat, ServingSettings
from gpuwatchd.config.telemetry import TelemetrySettings, Thresholds
from gpuwatchd.model.text import printable


class ProbeSettings(Section, frozen=True, kw_only=True):
    """The [probes] table: when probes run, their timeouts, and when a GPU counts as idle."""

    interval: Duration = Duration(600)
    full: bool = True
    full_interval: Duration = Duration(86400)
    # Five crontab fields. If set, they time the routine full level instead of `full_interval`.
    full_cron: str = ""
    # An IANA name, or empty for the host's zone.
    full_timezone: str = ""
    # A fraction of the interval.
    jitter: Annotated[float, Meta(ge=0, le=0.5)] = 0.1
    timeout: Duration = Duration(60)
    startup_timeout: Duration = Duration(180)
    parallel: Annotated[int, Meta(ge=1, le=256)] = 4
    max_utilization: Annotated[float, Meta(ge=0, le=1)] = 0.1
    min_free_memory_mib: Annotated[int, Meta(ge=0)] = 2048
    when_exclusive: bool = False
    when_held_idle: bool = False
    held_idle_after: Duration = Duration(1800)


class EnvironmentSettings(Section, frozen=True, kw_only=True):
    """One [[environment]] entry: how to start a Python that has torch."""

    name: str
    python: str | None = None
    command: tuple[str, ...] | None = None
    env: dict[str, str | int] = field(default_factory=dict)
    user: str | None = None
    # Probed and reported, but no part of a GPU's health, blame or paging.
    advisory: bool = False

    def __post_init__(self) -> None:
        if not self.name or self.name != printable(self.name, 1000):
            raise ValueError(
                "the name is empty, too long, or has a control character or a space at an end; change it"
            )
        if bool(self.python) == bool(self.command) or (self.command and not self.command[0]):
            raise ValueError(f"{self.name!r} needs exactly one of python and command; give it one")
        for variable in self.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
                raise ValueError(f"{variable!r:.60} in env is not a variable's name; rename it")
        texts = (self.python, self.user, *(self.command or ()), *self.env.values())
        if any("\0" in str(text) for text in texts):
            raise ValueError(f"{self.name!r} holds a NUL character; remove it")


class SiteProbe(Section, frozen=True, kw_only=True):
    """One [[probe]] entry: a site's own model or script, run as a probe."""

    name: str
    model: str | None = None
    batch: Annotated[int, Meta(ge=1, le=1 << 20)] = 8
    tokens: Annotated[int, Meta(ge=2, le=1 << 20)] = 128
    dtype: Literal["fp32", "fp16", "bf16"] = "fp32"
    trust_remote_code: bool = False
    # Leaves room for activations within the 2 GiB that unattended work may take.
    unattended_weights_mib: Annotated[int, Meta(ge=1)] = 1024
    script: str | None = None
    args: tuple[str, ...] = ()
    # If empty, the probe runs in every environment.
    environments: tuple[str, ...] = ()
    timeout: Duration = Duration(600)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", self.name):
            raise ValueError(f"{self.name!r:.60} is not a probe's name; use a-z, 0-9 and _")
        if bool(self.model) == bool(self.script):
            raise ValueError(f"{self.name!r} needs exactly one of model and script; give it one")
        if "\0" in "".join((self.model or "", self.script or "", *self.args)):
            raise ValueError(f"{self.name!r} holds a NUL character; remove it")


class IsolateSettings(Section, frozen=True, kw_only=True):
    """The [isolate] table: whether the daemon isolates failures by itself, and the limits on trials."""

    automatic: bool = True
    # Lets the kernel report a reset first, so that a GPU is not provoked in the middle of one.
    after: Duration = Duration(30)
    max_trials: Annotated[int, Meta(ge=1, le=10_000)] = 60
    max_time: Duration = Duration(600)


class LogSettings(Section, frozen=True, kw_only=True):
    """The [logs] table: which kernel and job logs are read, and where extra rules are."""

    kernel: bool = True
    jobs: tuple[str, ...] = ()
    rules_dir: str = ""
    quiet_period: Duration = Duration(86400)


class AdvisorySettings(Section, frozen=True, kw_only=True):
    """The [advisories] table: where a site's own advisories are."""

    dir: str = ""


class PolicySettings(Section, frozen=True, kw_only=True):
    """The [policy] table: what follows from a verdict."""

    # "hardware" also takes a node out for a warning that an experiment pinned on a card.
    drain_on: Literal["failed", "hardware"] = "failed"
    # The share of the GPU nodes that gpuwatchd may have out of service at once. Two always may be.
    max_drained: Annotated[float, Meta(ge=0, le=1)] = 0.25
    # The same critical hardware fault this often in 30 days holds until an operator clears it.
    repeat_limit: Annotated[int, Meta(ge=1, le=1000)] = 2


class UpgradeSettings(Section, frozen=True, kw_only=True):
    """The [upgrade] table: how snapshots and baselines are measured and compared."""

    baselines: bool = True
    # Fresh processes that time the throughput cases.
    workers: Annotated[int, Meta(ge=8, le=200)] = 12
    # The smallest change of speed that is reported, as a fraction.
    threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.05
    # With no change of stack: how far a GPU may fall behind its own baseline, and behind identical GPUs.
    drop_threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    peer_threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.15
    # How long `snapshot` and `compare` wait for a busy GPU.
    wait: Duration = Duration(300)


class HistorySettings(Section, frozen=True, kw_only=True):
    """The [history] table: limits on the age and size of the stored events."""

    max_age: Duration = Duration(180 * 86400)
    max_size_mib: Annotated[int, Meta(ge=1, le=1 << 20)] = 64


class Silence(Section, frozen=True, kw_only=True):
    """One [[silence]] entry, which turns matching conditions into notices or skips matching cases."""

    cause: str | None = None
    # A glob over probe/case, or over the case's name alone.
    case: str | None = None
    gpu: str | None = None
    environment: str | None = None
    reason: str

    def __post_init__(self) -> None:
        if not (self.cause or self.case):
            raise ValueError("a silence needs a cause or a case; add one")
        if not self.reason.strip():
            raise ValueError("a silence needs a reason; write one for `status` to show")


class Settings(Section, frozen=True, kw_only=True):
    """The whole configuration file."""

    listen: str = "127.0.0.1:20835"
    log_format: LogFormat = "auto"
    # Empty until the loader fills in this user's default.
    state_dir: str = ""
    sysroot: str = "/"
    exclude: tuple[str, ...] = ()
    serving: ServingSettings = ServingSettings()
    probes: ProbeSettings = ProbeSettings()
    telemetry: TelemetrySettings = TelemetrySettings()
    thresholds: Thresholds = Thresholds()
    expect: ExpectSettings = ExpectSettings()
    policy: PolicySettings = PolicySettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    isolate: IsolateSettings = IsolateSettings()
    upgrade: UpgradeSettings = UpgradeSettings()
    discovery: DiscoverySettings = DiscoverySettings()
    burn: BurnSettings = BurnSettings()
    logs: LogSettings = LogSettings()
    advisories: AdvisorySettings = AdvisorySettings()
    history: HistorySettings = HistorySettings()
    environment: tuple[EnvironmentSettings, ...] = ()
    probe: tuple[SiteProbe, ...] = ()
    silence: tuple[Silence, ...] = ()

    def __post_init__(self) -> None:
        environments = [environment.name for environment in self.environment]
        for kind, names in (("environments", environments), ("probes", [probe.name for probe in self.probe])):
            for name, count in Counter(names).items():
                if count > 1:
                    raise ValueError(f"two {kind} are named {name!r}; rename one")
        for probe in self.probe:
            for name in set(probe.environments).difference(environments or ["default"]):
                raise ValueError(
                    f"probe {probe.name!r} names the unknown environment {name!r:.60}; correct it"
                )
        paths = (self.state_dir, self.sysroot, self.logs.rules_dir, self.advisories.dir, *self.logs.jobs)
        if "\0" in "".join(paths):
            raise ValueError("a path holds a NUL character; remove it")
