"""A cron expression means what it does in a crontab, or is refused."""

import time
from datetime import datetime, timezone

import pytest

from gpuwatchd.config.cron import parse_cron, parse_timezone
from gpuwatchd.daemon.cron_trigger import CrontabTrigger
from gpuwatchd.model.errors import UsageError


def upcoming(expression, count, start="2026-06-01T00:00Z", zone="UTC", form="%a %d"):
    """The next times, shown in UTC. The first of June 2026 is a Monday."""
    trigger = CrontabTrigger(parse_cron(expression), parse_timezone(zone))
    moment, times = datetime.strptime(start, "%Y-%m-%dT%H:%M%z").timestamp(), []
    for _ in range(count):
        moment = trigger.next_after(moment)
        times.append(datetime.fromtimestamp(moment, timezone.utc).strftime(form))
    return times


@pytest.mark.parametrize(
    ("weekdays", "days"),
    [
        ("0", "Sun Sun"),
        ("7", "Sun Sun"),
        ("SUN", "Sun Sun"),
        ("1", "Mon Mon"),
        ("1-5", "Mon Tue Wed Thu Fri Mon"),
        ("0-2", "Mon Tue Sun Mon"),
        ("5-7", "Fri Sat Sun Fri"),
        ("fri-sun", "Fri Sat Sun Fri"),
        ("sun-sun", "Sun Sun"),
        ("6,0", "Sat Sun Sat"),
        ("*/2", "Tue Thu Sat Sun Tue"),
        ("mon-fri/2,Sat", "Mon Wed Fri Sat Mon"),
        ("0-7", "Mon Tue Wed Thu Fri Sat Sun Mon"),
    ],
)
def test_weekdays_count_from_sunday(weekdays, days):
    assert upcoming(f"0 3 * * {weekdays}", len(days.split()), form="%a") == days.split()


@pytest.mark.parametrize(
    ("expression", "form", "times"),
    [
        ("0 3 10 * fri", "%a %d", ["Fri 05", "Wed 10", "Fri 12"]),
        ("0 3 1-31 * fri", "%a %d", ["Mon 01", "Tue 02"]),
        ("0 3 */2 * fri", "%a %d", ["Fri 05", "Fri 19"]),
        ("0 3 30 feb mon", "%b %d", ["Feb 01", "Feb 08"]),
        ("0 3 31 * *", "%b %d", ["Jul 31", "Aug 31", "Oct 31"]),
        ("0 3 29 2 *", "%Y", ["2028", "2032"]),
        ("0 3 1 */5 *", "%b", ["Jun", "Nov", "Jan"]),
        ("0 3 1 jan,Jul-aug *", "%b", ["Jul", "Aug", "Jan"]),
        ("  10-50/20\t02,22 * * * ", "%H:%M", ["02:10", "02:30", "02:50", "22:10"]),
        ("*/60 */24 * * *", "%d %H:%M", ["02 00:00", "03 00:00"]),
    ],
)
def test_days_ranges_lists_and_steps(expression, form, times):
    assert upcoming(expression, len(times), form=form) == times


@pytest.mark.parametrize(
    ("start", "times"),
    [
        pytest.param("2026-03-28T00:00Z", ["28 01:30", "29 01:30", "30 00:30"], id="skipped"),
        pytest.param("2026-10-24T00:00Z", ["24 00:30", "25 00:30", "26 01:30"], id="repeated"),
        pytest.param("2026-10-25T01:10Z", ["26 01:30"], id="from within the repeated hour"),
    ],
)
@pytest.mark.parametrize("zone", ["Europe/Berlin", ""], ids=["named", "the host's"])
def test_daylight_saving_neither_loses_nor_repeats_a_night(monkeypatch, request, zone, start, times):
    request.addfinalizer(time.tzset)
    with monkeypatch.context() as host:
        host.setenv("TZ", "Asia/Tokyo" if zone else "Europe/Berlin")
        time.tzset()
        assert upcoming("30 2 * * *", len(times), start, zone, "%d %H:%M") == times


@pytest.mark.parametrize(
    ("expression", "fix"),
    [
        ("0 3 * *", "five fields"),
        ("0 0 3 * * *", "five fields"),
        ("@daily", "five fields"),
        ("60 3 * * *", "the minute cannot be '60'; use 0 to 59"),
        ("0 24 * * *", "the hour cannot be '24'"),
        ("0 3 0 * *", "the day of the month cannot be '0'"),
        ("0 3 L * *", "the day of the month cannot be 'l'"),
        ("0 3 * 13 *", "or jan to dec"),
        ("0 3 * * 8", "use 0 to 7, or sun to sat"),
        ("0 3 * * sunday", "use 0 to 7, or sun to sat"),
        ("0 3 ? * *", "cannot read '?'"),
        ("0 3, * * *", "cannot read ''"),
        ("0 \u0663 * * *", "cannot read"),
        ("0 22-2 * * *", "write 22-23,0-2"),
        ("5/15 3 * * *", "write 5-59/15"),
        ("*/0 3 * * *", "use 1 to 60"),
        ("*/90 3 * * *", "use 1 to 60"),
        ("0 3 30 2 *", "never fires"),
        ("0 3 31 apr,jun */2", "never fires"),
    ],
)
def test_a_bad_expression_is_refused_with_its_fix(expression, fix):
    with pytest.raises(UsageError, match=r"^probes\.full_cron ") as refusal:
        parse_cron(expression)
    assert fix in str(refusal.value)


@pytest.mark.parametrize("name", ["Mars/Olympus", "Europe", "../passwd", "/etc/localtime", "a\0", "x" * 5000])
def test_an_unknown_zone_is_refused(name):
    with pytest.raises(UsageError, match=r"^probes\.full_timezone .* is not a known time zone; "):
        parse_timezone(name)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"full_cron": "0 3 31 2 *"}, "probes.full_cron '0 3 31 2 *': it never fires"),
        ({"full_timezone": "europe/berln"}, "did you mean 'Europe/Berlin'?"),
    ],
)
def test_the_config_command_reports_it(lab, setting, message):
    lab.configure("probes", **setting)
    done = lab.run("config")
    assert (done.returncode != 0, message in done.stderr) == (True, True), done.stderr


@pytest.mark.parametrize("command", ["status", "config"])
def test_only_the_daemon_imports_apscheduler(lab, command):
    lab.configure("probes", full_cron="0 3 * * *", full_timezone="Europe/Berlin")
    lab.variables["PYTHONPROFILEIMPORTTIME"] = "1"
    imports = lab.run(command).stderr
    assert "gpuwatchd.config.settings" in imports
    assert "apscheduler" not in imports
