"""A real daemon that runs the full level, and measures its baseline, at a cron time."""

import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tests.support.doubles.sysfs import write
from tests.support.lab import REPOSITORY, eventually

pytestmark = pytest.mark.slow

ZONE = "Asia/Tokyo"


def test_it_runs_once_at_each_cron_time(lab, stack):
    def set_clock(day, *time_of_day):
        moment = datetime(2031, 6, day, *time_of_day, tzinfo=ZoneInfo(ZONE)).timestamp()
        write(lab.folder / "clock", moment - time.time())
        return moment

    def measured_after(moment):
        daemon.until(lambda status: any(each["measured"] >= moment for each in status["baselines"]))

    def runs(probe):
        return daemon.total("probe_runs_total", probe=probe)

    lab.add_nvidia()
    lab.settings["silence"] = []
    lab.configure("probes", interval="1h", full_cron="0 3 * * *", full_timezone=ZONE)
    lab.variables |= {
        "PYTHONPATH": str(REPOSITORY / "tests/support/doubles/clock"),
        "TEST_CLOCK": str(lab.folder / "clock"),
    }
    set_clock(1, 12)
    daemon = lab.daemon()
    daemon.until_health("healthy")
    assert (daemon.after_readings()["baselines"], runs("transfer")) == ([], 0)
    assert "the full level is next scheduled for 2031-06-02 03:00 JST" in daemon.log

    # First the clock is stepped over a cron time, and then it runs into one.
    measured_after(set_clock(2, 3, 30))
    assert runs("transfer") == 1
    measured_after(set_clock(3, 2, 59, 57) + 3)
    assert runs("transfer") == 2

    lab.configure("probes", full_cron="0 3 31 2 *")
    daemon.reload()
    assert "reload refused: probes.full_cron" in daemon.log
    daemon.stop()

    lab.configure("probes", interval="500ms", full_cron="0 3 * * *")
    daemon = lab.daemon()
    rounds = runs("cross_entropy")
    eventually(lambda: runs("cross_entropy") >= rounds + 3)
    assert runs("transfer") == 2
