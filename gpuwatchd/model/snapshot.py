"""A snapshot's document. Within a version, fields may be added with defaults, and none may change."""

from typing import Annotated

from msgspec import Meta, Struct

from gpuwatchd.model.findings import Finding, Source
from gpuwatchd.model.gpu import GpuState, Vendor
from gpuwatchd.model.results import Result

FORMAT = "gpuwatchd-snapshot"
VERSION = 1

# What is installed or set, by name: "kernel", "torch", "variable.NCCL_DEBUG".
Stack = dict[str, str]
Seconds = Annotated[float, Meta(ge=1e-12, le=1e6)]


class Timing(Result, frozen=True, kw_only=True):
    """A throughput case at one shape. Its duration and rate are typical ones, its error the first's."""

    # Of one call, in each worker.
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
    """One environment on one GPU."""

    gpu: str
    environment: str
    # Why some or all of it is missing.
    not_measured: str | None = None
    results: tuple[Result, ...] = ()
    timings: tuple[Timing, ...] = ()
    workers: tuple[TimedWorker, ...] = ()


class SnapshotGpu(Struct, frozen=True, kw_only=True):
    id: str
    vendor: Vendor
    name: str
    uuid: str | None = None
    state: GpuState = "ready"
    state_reason: str = ""
    stack: Stack = {}


class SnapshotFinding(Finding, frozen=True, kw_only=True):
    source: Source


class Snapshot(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    name: str
    host: str
    # Unix time.
    taken: Annotated[float, Meta(ge=0, le=1e11)]
    gpuwatchd: str
    # Of every case's inputs.
    seed: int | None = None
    probes: tuple[str, ...]
    # Shared by two snapshots whose workers took turns.
    interleaved: str | None = None
    stack: Stack
    environments: dict[str, Stack]
    gpus: tuple[SnapshotGpu, ...]
    # The ids of others that were there, but not chosen, excluded or divided into partitions.
    left_out: tuple[str, ...] = ()
    findings: tuple[SnapshotFinding, ...]
    runs: tuple[Run, ...]
