"""What may become a baseline, and what counts as a change of stack."""

import pytest

from gpuwatchd.config.settings import UpgradeSettings
from gpuwatchd.model.baselines import baseline_key
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.state import State
from gpuwatchd.state.transaction import Transaction
from gpuwatchd.upgrade.baselines.files import BaselineFiles
from gpuwatchd.upgrade.baselines.recording import BaselineRecorder, Measurement, SeenStack, note_change
from tests.support.upgrade import GPU, card, found, result, run, slowed, snapshot, timing

QUICK = ("gemm", "attention", "cross_entropy")
HOST = {"kernel": "6.8"}


class History:
    def __init__(self, folder):
        self._transaction, self._files = Transaction(State(), 0, None), BaselineFiles(folder)
        self._keeper = BaselineRecorder(
            self._transaction, self._files, UpgradeSettings(), (*QUICK, "encoder", "multi_gpu"), 1
        )

    @property
    def baseline(self):
        return self._transaction.state.baselines.get(baseline_key(GPU, "lab"))

    def measure(self, *results, more=(), **fields):
        """Return the verdict, and whether this measurement is now the baseline."""
        taken = snapshot(run(*results), probes=(*QUICK, *more), **fields)
        new = Measurement(
            Gpu(id=GPU, vendor="nvidia", name="A100"), taken, self._files.write(taken), 0, "files"
        )
        self._keeper.record(self.baseline, new, [])
        self._files.remove_unused([self.baseline])
        return self.baseline.comparison and self.baseline.comparison.verdict, self.baseline.file == new.file

    def upgrade(self):
        note_change(self._transaction, self.baseline, SeenStack(HOST, {}, {"torch": "2.7.0"}, None))


@pytest.fixture
def history(tmp_path):
    return History(tmp_path)


def test_the_quick_level_alone_does_not_vouch_for_the_full_one(history):
    history.measure(result("encoder/plain"), more=["encoder"])
    history.upgrade()
    assert history.measure() == ("inconclusive", False)
    assert history.measure(result("encoder/plain", "crash"), more=["encoder"]) == ("regressed", False)
    assert history.measure() == ("regressed", False)
    assert history.measure(result("encoder/plain"), more=["encoder"]) == ("same", True)


def test_a_probe_that_is_no_longer_configured_leaves_no_doubt(history):
    history.measure(result("site/script"), more=["site"])
    history.upgrade()
    assert history.measure() == ("same", True)


def test_multi_gpu_may_be_left_out_unless_it_is_known_to_fail(history):
    history.measure(result("multi_gpu/all_reduce"), more=["multi_gpu"])
    history.upgrade()
    failure = found("collective_error", source="probe", subject="multi_gpu")
    assert history.measure(findings=(failure,)) == ("regressed", False)
    assert history.measure() == ("same", True)


def test_a_slowdown_near_the_threshold_does_not_slip_in_by_being_repeated(history):
    history.measure(timing())
    history.upgrade()
    assert [history.measure(timing(slowed(factor))) for factor in (1.055, 1.048, 1.01)] == [
        ("regressed", False),
        ("regressed", False),
        ("same", True),
    ]


@pytest.mark.parametrize(
    ("first", "daily", "after", "verdict"),
    [
        ([], ["pcie_error"], ["pcie_error"], "same"),
        (["pcie_error"], [], [], "same"),
        (["pcie_error"], [], ["pcie_error"], "regressed"),
    ],
)
def test_a_finding_that_came_or_went_before_the_upgrade_is_not_its_doing(
    history, first, daily, after, verdict
):
    for causes in (first, daily):
        history.measure(findings=tuple(map(found, causes)))
    history.upgrade()
    assert history.measure(findings=tuple(map(found, after)))[0] == verdict


def test_a_missing_reading_is_no_change_and_is_watched_once_it_has_been_seen(history):
    def is_change(host, gpu):
        return SeenStack(HOST | host, gpu, None, None).differs_from(history.baseline)

    history.measure()
    assert not is_change({"cuda_driver": "12.4"}, {"firmware.gsp": "1"})
    history.measure(stack=HOST | {"cuda_driver": "12.4"}, gpus=(card(stack={"firmware.gsp": "1"}),))
    assert not is_change({}, {"pcie_width": "x1"})
    assert is_change({}, {"firmware.gsp": "2"})
    assert is_change({"cuda_driver": "12.8"}, {})
    assert is_change({"rocm": "6.4"}, {})
