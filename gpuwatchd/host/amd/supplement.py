"""Filling the gaps in a sample from pyrsmi. It is asked apart, so that its crash costs no other reading."""

import importlib.util
import time

from msgspec.structs import replace

from gpuwatchd.host.inventory import has_generic_name
from gpuwatchd.host.protocol import SamplerReport, SmiAnswer, SmiCard, SmiRequest
from gpuwatchd.host.sampler_process import SamplerError, SamplerProcess
from gpuwatchd.model.backoff import backoff_seconds
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.telemetry import CollectorStatus, Readings

_FIELDS = (
    "utilization_ratio",
    "memory_busy_ratio",
    "memory_used_bytes",
    "memory_total_bytes",
    "power_watts",
    "fan_rpm",
    "pcie_replays",
    "routes",
)
# After each failure in a row the back-off doubles, starting at one timeout.
_LONGEST_BACKOFF_SECONDS = 3600.0


class SmiSupplement:
    """Asks the sampler for the pyrsmi readings that a sample lacks, and backs off after a failure."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._installed = importlib.util.find_spec("pyrsmi") is not None
        self._failure: CollectorStatus | None = None
        self._failures = 0
        self._retry_at = 0.0

    def add_to(self, sampled: SamplerReport, sampler: SamplerProcess) -> None:
        cards = [gpu for gpu in sampled.gpus if gpu.vendor == "amd" and gpu.parent is None]
        missing = {gpu.id: _missing(sampled.readings.get(gpu.id)) for gpu in cards if _may_ask(gpu)}
        if not self._installed or not missing:
            return
        started = time.monotonic()
        if self._failure and started < self._retry_at:
            sampled.collectors.append(self._failure)
            return
        may_open = not any(gpu.state in ("suspended", "hung") for gpu in cards)
        request = SmiRequest(vendor="amd", missing=missing, may_open=may_open, timeout=self._timeout)
        try:
            answer = sampler.ask(request, SmiAnswer, self._timeout + 2)
        except SamplerError as error:
            answer = SmiAnswer(error=str(error))
        status = CollectorStatus(
            name="pyrsmi", duration_seconds=time.monotonic() - started, error=answer.error
        )
        if answer.error:
            wait = backoff_seconds(self._timeout, doublings=self._failures, longest=_LONGEST_BACKOFF_SECONDS)
            self._failure, self._retry_at = status, time.monotonic() + wait
            self._failures += 1
        else:
            self._failure, self._failures = None, 0
        if answer.error or answer.cards:
            sampled.collectors.append(status)
        for address, card in answer.cards.items():
            _merge(sampled, address, card, missing[address])


def _may_ask(gpu: Gpu) -> bool:
    return gpu.state in ("ready", "partitioned", "unreadable")


def _missing(readings: Readings | None) -> tuple[str, ...]:
    return tuple(field for field in _FIELDS if getattr(readings, field, None) in (None, ()))


def _merge(sampled: SamplerReport, address: str, card: SmiCard, fields: tuple[str, ...]) -> None:
    added = {field: getattr(card.readings, field) for field in fields}
    readings = replace(sampled.readings.get(address, Readings()), **added)
    if readings != Readings():
        sampled.readings[address] = readings
    for position, gpu in enumerate(sampled.gpus):
        if card.name and gpu.pci_address == address and has_generic_name(gpu):
            sampled.gpus[position] = replace(gpu, name=card.name)
