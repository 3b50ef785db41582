"""Answering the daemon's requests from each vendor's source."""

import time
from functools import partial

from msgspec.structs import replace

from gpuwatchd.host.fabric.reader import FabricReader
from gpuwatchd.host.protocol import ActivityRequest, Request, SampleRequest, SamplerReport, SmiAnswer
from gpuwatchd.host.sampler.calls import CallFailed, Calls
from gpuwatchd.host.sampler.owners import Owners
from gpuwatchd.host.vendors import all_vendors, vendor_named
from gpuwatchd.model.activity import Activity, GpuProcess
from gpuwatchd.model.telemetry import CollectorStatus


class Sources:
    """All vendors' sources, which together answer each request."""

    def __init__(self, sysroot: str) -> None:
        self._calls = Calls()
        self._sources = {vendor.name: vendor.open_source(sysroot) for vendor in all_vendors()}
        self._owners = Owners(sysroot)
        self._fabric = FabricReader(sysroot)

    def answer(self, request: Request) -> SamplerReport | Activity | SmiAnswer:
        if isinstance(request, SampleRequest):
            return self._take_sample(request)
        if isinstance(request, ActivityRequest):
            return self._activity(request)
        return self._sources[request.vendor].read_supplement(request)

    def close(self) -> None:
        for source in self._sources.values():
            source.close(timeout=1.0)

    def _take_sample(self, request: SampleRequest) -> SamplerReport:
        sampled, sources = SamplerReport(), self._sources.values()
        # Started first, so that they run while the others are read on this thread.
        started = {
            name: self._calls.start(name, partial(source.sample, request), 2.5 * request.timeout + 1)
            for name, source in self._sources.items()
            if not source.keeps_own_deadlines
        }
        fabric = self._fabric.start(request)
        for source in sources:
            if source.keeps_own_deadlines:
                _absorb(sampled, source.sample(request))
        for name, call in started.items():
            try:
                _absorb(sampled, call.result())
            except CallFailed as error:
                driver = vendor_named(name).driver
                failure = CollectorStatus(name=driver, duration_seconds=call.seconds, error=str(error))
                sampled.collectors.append(failure)
        self._fabric.finish(fabric, sampled)
        self._name_owners(sampled, request.timeout / 2)
        stuck = self._calls.overdue()
        for source in sources:
            stuck += source.calls.overdue()
            sampled.outdated |= source.is_outdated(sampled.gpus)
        sampled.stuck_but_killable = bool(stuck) and all(call.killable for call in stuck)
        return sampled

    def _name_owners(self, sampled: SamplerReport, timeout: float) -> None:
        """In a call of its own, so that a stuck process or a slow directory service is no hung GPU."""
        if not sampled.processes:
            return
        found = sampled.processes

        def describe() -> dict[str, tuple[GpuProcess, ...]]:
            return {gpu: self._owners.describe(processes) for gpu, processes in found.items()}

        started = time.monotonic()
        failure = None
        try:
            if any(found.values()):
                sampled.processes = self._calls.start("owners", describe, timeout).result()
        except CallFailed as error:
            failure = str(error)
        seconds = time.monotonic() - started
        sampled.collectors.append(CollectorStatus(name="processes", duration_seconds=seconds, error=failure))

    def _activity(self, request: ActivityRequest) -> Activity:
        source = self._sources[request.gpu.vendor]

        def read() -> Activity:
            activity = source.activity(request)
            processes = activity.processes and self._owners.describe(activity.processes)
            return replace(activity, processes=processes)

        try:
            return source.calls.start(("activity", request.gpu.id), read, request.timeout).result()
        except CallFailed:
            return Activity()


def _absorb(sampled: SamplerReport, part: SamplerReport) -> None:
    sampled.gpus += part.gpus
    sampled.gpu_signs += part.gpu_signs
    sampled.readings |= part.readings
    sampled.processes |= part.processes
    sampled.collectors += part.collectors
    sampled.lost_without_address += part.lost_without_address
    sampled.maybe_lost += part.maybe_lost
    sampled.xid_events += part.xid_events
    sampled.cuda_version = sampled.cuda_version or part.cuda_version
    sampled.outdated |= part.outdated
