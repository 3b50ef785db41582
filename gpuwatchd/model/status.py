"""The verdict on a machine, as `check`, `status` and /api/v1/status give it."""

from typing import Literal

from msgspec import Struct

from gpuwatchd.model.activity import GpuProcess
from gpuwatchd.model.baselines import BaselineStatus, ComparisonStatus
from gpuwatchd.model.fabric import FabricPort
from gpuwatchd.model.findings import Health
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.records import Condition, Fault, Hold
from gpuwatchd.model.results import Result
from gpuwatchd.model.telemetry import Readings

JSON_SCHEMA = 1


class GpuStatus(Gpu, frozen=True, kw_only=True):
    """A GPU with its health, latest probe times, readings and processes."""

    health: Health
    # The evidence that a verdict of healthy lacks, if any.
    missing_evidence: str | None = None
    # Unix times.
    last_probed: float | None = None
    last_passed: float | None = None
    # Why its latest round was skipped or cut short.
    waiting: str | None = None
    paused: bool = False
    # It is `unknown` only because its users leave no time for a probe, and what would get it one.
    in_use: bool = False
    to_verify: str | None = None
    # Unix time since which the processes on it have done no work.
    idle_since: float | None = None
    identity_confirmed: bool | None = None
    readings: Readings | None = None
    processes: tuple[GpuProcess, ...] | None = None
    # A card's critical hardware faults of the last 30 days, oldest first. A partition has none of its own.
    recent_faults: tuple[Fault, ...] = ()


class EnvironmentStatus(Struct, frozen=True, kw_only=True):
    """An environment and its versions, which are None until a worker has reported them."""

    name: str
    python: str | None = None
    torch: str | None = None
    runtime: str | None = None
    transformers: str | None = None
    advisory: bool = False


class SilenceStatus(Struct, frozen=True, kw_only=True):
    """A configured silence, as the status lists it."""

    cause: str | None
    case: str | None
    gpu: str | None
    environment: str | None
    reason: str


class HostStatus(Struct, frozen=True, kw_only=True):
    """The health of a machine and its GPUs, with the findings: all that a status and its summary share."""

    schema: int = JSON_SCHEMA
    version: str
    host: str
    time: float
    health: Health
    # "passive" when no probe was asked for.
    basis: Literal["probes", "passive"]
    # Whatever else qualifies the verdict.
    notes: tuple[str, ...]
    gpus: tuple[GpuStatus, ...]
    unmanaged: tuple[Gpu, ...]
    environments: tuple[EnvironmentStatus, ...]
    findings: tuple[Condition, ...]
    holds: tuple[Hold, ...]
    silences: tuple[SilenceStatus, ...]
    # InfiniBand and RoCE ports, without virtual functions.
    fabric_ports: tuple[FabricPort, ...] = ()
    # Why the brake keeps the host in service, although its faults would take it out.
    drain_withheld: str | None = None


class Status(HostStatus, frozen=True, kw_only=True):
    """A HostStatus with the result of every case behind it."""

    results: tuple[Result, ...]
    comparisons: tuple[ComparisonStatus, ...] = ()
    baselines: tuple[BaselineStatus, ...] = ()
