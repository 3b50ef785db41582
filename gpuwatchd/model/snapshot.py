"""The format of a snapshot file. Within a version, fields may be added with defaults, and none may change."""

from typing import Annotated

from msgspec import Meta, Struct

from gpuwatchd.model.fabric import FabricPort
from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.gpu import GpuState, Vendor
from gpuwatchd.model.results import Result

FORMAT = "gpuwatchd-snapshot"
VERSION = 1

# What is installed or set, by name: "kernel", "torch", "variable.NCCL_DEBUG".
Stack = dict[str, str]
Seconds = Annotated[float, Meta(ge=1e-12, le=1e6)]


class Timing(Result, frozen=True, kw_only=True):
    """The timing of a throughput case at one shape.

    Its duration and rate are typical values. Its error is that of the first result.
    """

    # The duration of one call, in each worker.
    seconds: tuple[Seconds, ...]


class TimedWorker(Struct, frozen=True, kw_only=True):
    """The state of the device while one worker was timing it."""

    time: float
    clocks_hertz: dict[str, float] = {}
    celsius: float | None = None
    power_watts: float | None = None
    throttle_reasons: tuple[str, ...] = ()
    # Where the CPU is probed: a fixed loop outside the environment, which shows how fast the machine was.
    control_seconds: Seconds | None = None
    # And how many cores other programs were using.
    other_cores: Annotated[float, Meta(ge=0, le=1e6)] | None = None


class Run(Struct, frozen=True, kw_only=True):
    """The results and timings of one environment on one GPU."""

    gpu: str
    environment: str
    # Why some or all of it is missing.
    not_measured: str | None = None
    results: tuple[Result, ...] = ()
    timings: tuple[Timing, ...] = ()
    workers: tuple[TimedWorker, ...] = ()


class SnapshotGpu(Struct, frozen=True, kw_only=True):
    """A GPU as a snapshot records it: its identity, state and stack."""

    id: str
    vendor: Vendor
    name: str
    uuid: str | None = None
    state: GpuState = "ready"
    state_reason: str = ""
    stack: Stack = {}


class SnapshotFinding(Finding, frozen=True, kw_only=True):
    """A finding as a snapshot records it, with its source."""

    source: Source


class Snapshot(Struct, frozen=True, kw_only=True):
    """A machine's stack, findings, results and timings at one time."""

    format: str = FORMAT
    version: int = VERSION
    name: str
    host: str
    # Unix time.
    taken: Annotated[float, Meta(ge=0, le=1e11)]
    gpuwatchd: str
    # The seed of every case's inputs.
    seed: int | None = None
    probes: tuple[str, ...]
    # An id shared by two snapshots that were taken together, with their workers alternating.
    interleaved: str | None = None
    stack: Stack
    environments: dict[str, Stack]
    gpus: tuple[SnapshotGpu, ...]
    # The ids of other GPUs that were present, but not chosen, excluded or divided into partitions.
    left_out: tuple[str, ...] = ()
    # None if they were not read, as by a release that knew of none.
    fabric_ports: tuple[FabricPort, ...] | None = None
    findings: tuple[SnapshotFinding, ...]
    runs: tuple[Run, ...]
