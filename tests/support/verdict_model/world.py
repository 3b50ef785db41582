"""A simulated host: what is really true of its cards and environments, and what a sample or a probe shows."""

from dataclasses import dataclass, field
from functools import cache

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.results import STARTUP, ProbeRun, Result
from gpuwatchd.model.telemetry import Readings
from gpuwatchd.probing.runner import skipped_probe_run

SLOTS = ("0000:1a:00.0", "0000:1b:00.0", "0000:1c:00.0")
KERNEL_LINES = {
    "fell off the bus": "NVRM: Xid (PCI:{short}): 79, pid=4242, name=python, GPU has fallen off the bus.",
    "double-bit error": "NVRM: Xid (PCI:{short}): 48, An uncorrectable double bit error",
    "failed to start": "NVRM: GPU {slot}: RmInitAdapter failed! (0x26:0xffff:1474)",
    "a job's fault": "NVRM: Xid (PCI:{short}): 43, pid=4242, name=python, Ch 00000008",
    "reset begins": "amdgpu {slot}: amdgpu: GPU reset begin!",
    "reset ends": "amdgpu {slot}: amdgpu: GPU reset(1) succeeded!",
}
# What a worker raises at its start in an environment with this defect.
START_ERRORS = {
    "stray compat library": "driver_library_mismatch",
    "no torch": "library_missing",
    "prints an ECC error": "ecc_uncorrectable",
}
WRONG_EVERYWHERE, WRONG_ON_ONE_CARD = "wrong on every card", "wrong on the first card"


@cache
def classified(kind, slot):
    return _classifier().match_kernel(KERNEL_LINES[kind].format(slot=slot, short=slot[:-2]), {})


@cache
def _classifier():
    return Classifier(None)


@dataclass
class Card:
    serial: str
    # None while it is out of the machine.
    slot: str | None
    has_driver: bool = True
    driver_loads: int = 1
    # None, "hung" or "unknown error", and since when on the true clock.
    trouble: str | None = None
    trouble_since: float = 0.0
    ecc_errors: int = 0
    corrupts: bool = False
    partitions: int = 0
    is_busy: bool = False

    def load_driver(self):
        self.has_driver, self.trouble, self.ecc_errors = True, None, 0
        self.driver_loads += 1


@dataclass
class World:
    cards: list = field(default_factory=lambda: [Card("card-0", SLOTS[0]), Card("card-1", SLOTS[1])])
    # By environment.
    defects: dict = field(default_factory=dict)
    boots: int = 1
    # The true time, and how far the wall clock is from it.
    seconds: float = 0.0
    clock_offset: float = 1.7e9

    @property
    def boot_id(self):
        return f"boot-{self.boots}"

    def now(self):
        """The wall clock. Nothing happens at the same instant as anything else."""
        self.seconds += 0.01
        return self.seconds + self.clock_offset

    def card_at(self, gpu_id):
        return next((card for card in self.cards if card.slot and gpu_id.startswith(card.slot)), None)

    def sample(self):
        present = [card for card in self.cards if card.slot]
        return HostSample(
            taken=self.now(),
            gpus=tuple(gpu for card in present for gpu in _gpus_of(card)),
            boot_id=self.boot_id,
            uptime_seconds=4000,
            maybe_lost=tuple(c.slot for c in present if c.has_driver and c.trouble == "unknown error"),
            driver_bindings={c.slot: f"{self.boot_id} {c.driver_loads}" for c in present if c.has_driver},
            readings={
                card.slot: Readings(ecc_errors={"uncorrectable": card.ecc_errors})
                for card in present
                if card.has_driver and not card.trouble
            },
        )

    def is_wrong(self, card, environment):
        defect = self.defects.get(environment)
        return (
            card.corrupts
            or defect == WRONG_EVERYWHERE
            or (defect == WRONG_ON_ONE_CARD and card is self.cards[0])
        )

    def probe(self, gpu, environment, probes, *, is_paused, is_rushed):
        card, started = self.card_at(gpu.id), self.now()
        if is_paused or gpu.state != "ready" or card is None or card.is_busy:
            skipped = skipped_probe_run(gpu, environment, probes, "not free")
            return ProbeRun(
                gpu=gpu,
                environment=environment,
                started=started,
                finished=started,
                results=skipped.results,
                interruption=skipped.interruption,
                unfinished=skipped.unfinished,
            )
        start_error = START_ERRORS.get(self.defects.get(environment.name))
        results, diagnoses = _results(
            gpu.id, environment.name, probes, start_error, is_rushed, self.is_wrong(card, environment.name)
        )
        return ProbeRun(
            gpu=gpu,
            environment=environment,
            started=started,
            finished=self.now(),
            results=results,
            diagnoses=diagnoses,
        )


def _gpus_of(card):
    bare = {"vendor": "amd", "name": "MI300X", "pci_device_id": 0x74A1, "on_bus": True}
    if not card.has_driver:
        return [Gpu(id=card.slot, state="no_driver", state_reason="no driver is bound", **bare)]
    # As from Linux 6.18, the runtime's id changes with the partitioning.
    named = {"uuid": f"{card.serial}/{card.partitions}", "card_id": card.serial, **bare}
    if card.trouble:
        state = "hung" if card.trouble == "hung" else "lost"
        return [Gpu(id=card.slot, state=state, state_reason=card.trouble, **named)]
    partitions = [Gpu(id=f"{card.slot}-p{n}", parent=card.slot, **bare) for n in range(card.partitions)]
    return [Gpu(id=card.slot, state="partitioned" if partitions else "ready", **named), *partitions]


@cache
def _results(gpu, environment, probes, start_error, is_rushed, is_wrong):
    results = []
    for probe in probes:
        fields = {"case": "plain", "outcome": "pass", "revision": 99}
        if start_error:
            fields |= {"case": STARTUP, "outcome": "error", "cause": start_error, "repeated": True}
        elif is_rushed:
            fields |= {"outcome": "timeout", "cause": "gpu_hang", "repeated": True}
        elif is_wrong and probe == "gemm":
            fields |= {"outcome": "wrong_result", "cause": "wrong_result", "repeated": True}
        results.append(Result(gpu=gpu, environment=environment, probe=probe, **fields))
    return tuple(results), {each.key: finding(each.cause) for each in results if each.cause}
