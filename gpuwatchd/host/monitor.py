"""The daemon's view of the machine's GPUs."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuwatchd.config.telemetry import TelemetrySettings
from gpuwatchd.host import machine
from gpuwatchd.host.inventory import gpu_on_bus, in_state, settle
from gpuwatchd.host.pci import Bus, BusScanner, pci_paths
from gpuwatchd.host.protocol import (
    ACTIVITY_SECONDS,
    SAMPLE_TIMEOUTS,
    ActivityRequest,
    SampleRequest,
    SamplerReport,
)
from gpuwatchd.host.sampler_process import SamplerError, SamplerGone, SamplerProcess, SamplerSlot
from gpuwatchd.host.vendors import all_vendors
from gpuwatchd.model.activity import Activity, GpuProcess
from gpuwatchd.model.backoff import backoff_seconds
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.telemetry import CollectorStatus, XidEvent
from gpuwatchd.process.survivors import Survivor

_START_SECONDS = 10.0
# Without persistence mode, NVIDIA's driver can take half a minute to start eight GPUs. The most is what the
# daemon's liveness check leaves room for.
_EXTRA_START_TIMEOUTS = 8
_MOST_EXTRA_START_SECONDS = 45.0
_COLD_ACTIVITY_SECONDS = 3.0
_TRANSIT_SECONDS = 0.1
_LONGEST_RESTART_WAIT_SECONDS = 3600.0


class HostMonitor:
    """Samples the machine's GPUs, from the PCI bus and through the sampler process.

    Every method is thread-safe, takes bounded time and does not raise when a driver fails.
    """

    def __init__(self, sysroot: Path, settings: TelemetrySettings, exclude: Sequence[str] = ()) -> None:
        self._sysroot = str(sysroot.absolute()).rstrip("/")
        self._settings = settings
        self._exclude = frozenset(name.lower() for name in exclude)
        self._slot = SamplerSlot(self._sysroot)
        self._scanner = BusScanner(self._sysroot)
        self._supplements = [each for vendor in all_vendors() if (each := vendor.supplement(settings))]
        self._sampling = threading.Lock()
        self._bus = Bus()
        self._known: dict[str, Gpu] | None = None
        self._undelivered: list[XidEvent] = []
        self._last_success: dict[str, float] = {}
        self._stuck_since: float | None = None
        self._restarts = 0
        # The sampler that last found every GPU working, and the bus at the time.
        self._warm: tuple[SamplerProcess, Bus] | None = None

    def sample(self, *, recount: bool = False) -> HostSample:
        """With `recount`, even the counters that are too costly for every sample are read anew."""
        epoch = self._slot.epoch
        with self._sampling:
            sample = self._sample(epoch, recount=recount)
            events, self._undelivered = self._undelivered, []
        return replace(sample, xid_events=tuple(events))

    def activity(self, gpu_id: str) -> Activity:
        """Who uses the GPU at this moment. Every field is None if that cannot be read in time."""
        epoch = self._slot.epoch
        if self._known is None:
            with self._sampling:
                if self._known is None:
                    self._sample(epoch)
        gpu = (self._known or {}).get(gpu_id)
        if gpu is None or gpu.state not in ("ready", "suspended", "partitioned"):
            return Activity()
        function = next((each for each in self._bus.gpus if each.address == gpu.pci_address), None)
        try:
            sampler = self._slot.get(epoch, urgent=True)
            young = not sampler.has_answered and time.monotonic() - sampler.started < _COLD_ACTIVITY_SECONDS
            timeout = _COLD_ACTIVITY_SECONDS if young else ACTIVITY_SECONDS
            request = ActivityRequest(gpu=gpu, function=function, timeout=timeout)
            activity = sampler.ask(request, Activity, timeout + _TRANSIT_SECONDS)
        except SamplerError:
            return Activity()
        return replace(activity, processes=activity.processes and self._disclosed(activity.processes))

    def note_survivors(self, survivors: list[Survivor]) -> None:
        """Start no sampler while one of these, left by another process, is still stuck in the driver."""
        self._slot.inherited = survivors

    def close(self) -> list[Survivor]:
        """End the sampler, and with it every hold on a driver. A later call starts a new one."""
        return self._slot.close()

    def _sample(self, epoch: int, *, recount: bool = False) -> HostSample:
        bus = self._bus = self._scanner.scan()
        known = self._known or {}
        started = time.monotonic()
        failure = None
        try:
            sampled = self._take_sample(bus, known, epoch, recount=recount)
        except SamplerError as error:
            failure = str(error)
            sampled = self._without_sampler(bus, known, failure)
        self._undelivered += sampled.xid_events
        own = CollectorStatus(name="sampler", duration_seconds=time.monotonic() - started, error=failure)
        found = {gpu.id: gpu for gpu in (*map(gpu_on_bus, bus.gpus), *sampled.gpus)}
        gpus = settle(found.values(), known, self._exclude)
        self._known = {gpu.id: gpu for gpu in gpus}
        managed = {gpu.id for gpu in gpus if gpu.state != "unmanaged"}
        files = [] if gpus else machine.gpu_device_files(self._sysroot)
        taken, boot_id = time.time(), machine.boot_id(self._sysroot)
        return HostSample(
            taken=taken,
            gpus=gpus,
            gpu_signs=(*sampled.gpu_signs, *(f"{path} exists" for path in files)),
            lost_without_address=tuple(sampled.lost_without_address),
            maybe_lost=tuple(dict.fromkeys(sampled.maybe_lost)),
            driver_bindings={each.address: f"{boot_id} {each.binding}" for each in bus.gpus if each.binding},
            boot_id=boot_id,
            uptime_seconds=machine.uptime_seconds(self._sysroot),
            kernel_release=machine.kernel_release(self._sysroot),
            pci_paths={gpu.id: gpu.id for gpu in gpus if gpu.parent is None} | pci_paths(bus),
            cuda_version=sampled.cuda_version,
            readings={key: value for key, value in sampled.readings.items() if key in managed},
            processes={key: self._disclosed(who) for key, who in sampled.processes.items() if key in managed},
            collectors=tuple(self._dated(status, taken) for status in (own, *sampled.collectors)),
            fabric_ports=sampled.fabric_ports,
            peer_setup=sampled.peer_setup,
        )

    def _take_sample(self, bus: Bus, known: dict[str, Gpu], epoch: int, *, recount: bool) -> SamplerReport:
        cards = tuple(gpu for gpu in known.values() if gpu.parent is None)
        timeout = float(self._settings.timeout)
        request = SampleRequest(bus=bus, known=cards, exclude=self._exclude, timeout=timeout, recount=recount)
        sampler = self._slot.get(epoch)
        try:
            sampled = self._ask(sampler, request)
        except SamplerGone:
            # One that had been working and has died since, perhaps killed by hand, is replaced at once.
            if not sampler.has_answered:
                raise
            sampled = SamplerReport(outdated=True)
        if sampled.outdated or self._is_restart_due(sampled):
            self._undelivered += sampled.xid_events
            self._slot.retire(sampler)
            sampler = self._slot.get(epoch)
            sampled = self._ask(sampler, request)
        for supplement in self._supplements:
            supplement.add_to(sampled, sampler)
        return sampled

    def _ask(self, sampler: SamplerProcess, request: SampleRequest) -> SamplerReport:
        request = replace(request, extra_start_seconds=self._extra_start_seconds(sampler, request))
        timeout = SAMPLE_TIMEOUTS * request.timeout + request.extra_start_seconds
        timeout += 2.0 if sampler.has_answered else _START_SECONDS
        try:
            sampled = sampler.ask(request, SamplerReport, timeout)
        except SamplerError:
            self._slot.retire(sampler)
            raise
        working = all(gpu.state in ("ready", "partitioned", "unmanaged") for gpu in sampled.gpus)
        self._warm = (sampler, request.bus) if working else None
        return sampled

    def _extra_start_seconds(self, sampler: SamplerProcess, request: SampleRequest) -> float:
        """None while the driver is open and working, or has already had that time and hung."""
        states = {gpu.state for gpu in request.known} - {"unmanaged"}
        if self._warm == (sampler, request.bus) or states == {"hung"}:
            return 0.0
        return min(_EXTRA_START_TIMEOUTS * request.timeout, _MOST_EXTRA_START_SECONDS)

    def _is_restart_due(self, sampled: SamplerReport) -> bool:
        """Whether to try a new sampler on a hung GPU. Each try that does not help doubles the wait."""
        now = time.monotonic()
        if not sampled.stuck_but_killable:
            self._stuck_since, self._restarts = None, 0
            return False
        self._stuck_since = self._stuck_since or now
        first = 2.0 * self._settings.timeout
        longest = max(first, _LONGEST_RESTART_WAIT_SECONDS)
        if now - self._stuck_since < backoff_seconds(first, doublings=self._restarts, longest=longest):
            return False
        self._stuck_since, self._restarts = None, self._restarts + 1
        return True

    def _without_sampler(self, bus: Bus, known: dict[str, Gpu], failure: str) -> SamplerReport:
        unasked = [gpu for gpu in map(gpu_on_bus, bus.gpus) if gpu.state == "unreadable"]
        unasked += (gpu for gpu in known.values() if not gpu.on_bus and gpu.parent is None)
        # Without the bus, nothing says that this machine has no GPU.
        signs = [] if bus.visible or unasked else [failure]
        return SamplerReport(gpus=[in_state(gpu, "unreadable", failure) for gpu in unasked], gpu_signs=signs)

    def _dated(self, status: CollectorStatus, now: float) -> CollectorStatus:
        if status.success:
            self._last_success[status.name] = now
        return replace(status, last_success=self._last_success.get(status.name))

    def _disclosed(self, processes: tuple[GpuProcess, ...]) -> tuple[GpuProcess, ...]:
        if self._settings.memory_by_user:
            return processes
        return tuple(replace(process, user=None) for process in processes)
