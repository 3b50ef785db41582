"""Chosen sequences of events on a simulated host: what counts as one fault, and where a pause ends."""

import pytest
from msgspec.structs import replace

from gpuwatchd.config.settings import Settings
from gpuwatchd.model.records import Hold
from gpuwatchd.state.conditions.evidence import KernelLine, KernelLogRead, Sampled
from gpuwatchd.state.pauses import start_pause
from gpuwatchd.state.resuming import expire_pauses
from tests.support.verdict_model.watcher import Watcher, configuration
from tests.support.verdict_model.world import SLOTS, World, classified


class Host(Watcher):
    """The first card is the one that things happen to."""

    def __init__(self):
        super().__init__(World())
        self.card = self.world.cards[0]
        self.run_round()

    def look(self, *lines):
        self.log += (classified(kind, self.card.slot) for kind in lines)
        self.observe(())

    def run_round(self):
        self.look()
        self.record(self.probe(configuration(), "quick"), configuration(), self.state)

    def reboot(self):
        self.world.boots += 1
        self.card.load_driver()
        self.log.clear()
        self.restart()

    @property
    def faults(self):
        return [fault.cause for fault in self.state.gpus[SLOTS[0]].faults]

    @property
    def health(self):
        return self.status().gpus[0].health


@pytest.fixture
def host():
    return Host()


def test_a_counter_that_is_read_after_the_reset_is_the_same_fault(host):
    host.look("double-bit error")
    host.look("reset begins", "reset ends")
    host.card.ecc_errors = 1
    host.look()
    assert (host.faults, host.health) == (["ecc_uncorrectable"], "failed")


@pytest.mark.parametrize(("has_passed", "faults"), [(False, 1), (True, 2)])
def test_a_line_after_a_reset_is_a_new_fault_only_if_the_card_worked_in_between(host, has_passed, faults):
    host.card.ecc_errors = 1
    host.look("double-bit error")
    host.card.ecc_errors = 0
    host.run_round() if has_passed else host.look()
    host.look("double-bit error")
    assert len(host.faults) == faults


def test_a_memory_error_in_each_boot_is_a_new_fault_even_with_no_good_reading(host):
    for _ in range(3):
        host.reboot()
        host.card.ecc_errors = 1
        host.look()
    assert host.faults == ["ecc_uncorrectable"] * 3


def test_clearing_what_is_still_read_makes_no_second_fault(host):
    host.card.ecc_errors = 1
    host.look()
    host.clear(SLOTS[0])
    host.look()
    assert (host.faults, host.health) == (["ecc_uncorrectable"], "failed")


@pytest.mark.parametrize("reboots", [False, True])
def test_a_lost_card_whose_driver_is_reloaded_in_vain_has_one_fault(host, reboots):
    host.card.slot = None
    host.look()
    if reboots:
        host.reboot()
    host.card.slot, host.card.has_driver = SLOTS[0], False
    host.look()
    host.card.slot = None
    host.look()
    assert (host.faults, host.health) == (["gpu_lost"], "failed")


def test_a_loss_that_an_older_release_stored_and_the_first_reading_refutes_is_no_fault(host):
    host.card.slot = None
    host.look()
    host.state.gpus[SLOTS[0]] = replace(host.state.gpus[SLOTS[0]], faults=())
    host.card.slot = SLOTS[0]
    host.run_round()
    assert (host.faults, host.health) == ([], "healthy")


def test_a_reset_that_a_reload_of_the_driver_ended_does_not_turn_critical(host):
    host.look("reset begins")
    host.card.load_driver()
    host.world.seconds += 60
    host.look()
    assert host.health == "degraded"


def test_a_reading_that_began_during_a_pause_is_maintenance(host):
    host.pause(SLOTS[0])
    pauses = list(host.state.holds.values())
    host.card.ecc_errors = 1
    sample = host.world.sample()
    host.resume()
    host.transaction().apply(Sampled(sample, Settings(), pauses))
    assert host.state.conditions == {}
    host.look()
    assert host.health == "failed"


@pytest.mark.parametrize(
    ("logged_after", "read_after", "counts"),
    [(300, 7200, False), (610, 7200, True), (7000, 7200, True), (-3000, 605, False), (-3000, 7200, True)],
    ids=["within it", "just after", "long after", "a wrong time, read at once", "a wrong time, read late"],
)
def test_a_pause_that_ran_out_unwatched_excuses_only_its_own_ten_minutes(
    host, logged_after, read_after, counts
):
    began, uptime = host.world.now(), 4000
    start_pause(host.state, Hold(name="ada", by="ada", since=began, until=began + 600))
    host.world.seconds += read_after
    expire_pauses(host.transaction(), ())
    line = KernelLine(0, uptime + logged_after, classified("double-bit error", SLOTS[0]))
    host.transaction().apply(
        KernelLogRead(
            lines=[line], at_end=True, gpus=host.gpus, uptime_seconds=uptime + read_after, settings=Settings()
        )
    )
    assert bool(host.faults) == counts
