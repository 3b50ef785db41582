"""What the daemon tells systemd, and how it logs."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from gpuwatchd.daemon.systemd import Notifier
from tests.support.http_clients import TIMEOUT_SECONDS
from tests.support.lab import eventually


class Systemd:
    def __init__(self, address):
        self.variables = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.settimeout(TIMEOUT_SECONDS)

    def until(self, start):
        """Every message up to the first that starts so."""
        messages = [self.socket.recv(4096).decode()]
        while not messages[-1].startswith(start):
            messages.append(self.socket.recv(4096).decode())
        return messages

    def waiting(self):
        self.socket.setblocking(False)
        messages = []
        try:
            while True:
                messages.append(self.socket.recv(4096).decode())
        except BlockingIOError:
            self.socket.settimeout(TIMEOUT_SECONDS)
            return messages


@pytest.fixture
def systemd():
    made = Systemd(f"@gpuwatchd-test-{os.urandom(8).hex()}")
    yield made
    made.socket.close()


def test_a_life_under_systemd(resting_lab, systemd):
    lab = resting_lab
    # Without a watchdog, whose feeds would fill the socket's short queue while we are not reading.
    lab.variables["NOTIFY_SOCKET"] = systemd.variables["NOTIFY_SOCKET"]
    daemon = lab.daemon()
    assert systemd.until("READY=1")[0].startswith("STATUS=UNKNOWN")
    before = time.monotonic()
    daemon.reload()
    state, clock = systemd.until("RELOADING")[-1].split("\n")
    assert state == "RELOADING=1"
    assert before <= int(clock.removeprefix("MONOTONIC_USEC=")) / 1e6 <= time.monotonic()
    systemd.until("READY=1")
    lab.config.write_text("lisen = 1")
    daemon.hang_up()
    assert "reload refused" in systemd.until("READY=1")[-2]
    assert daemon.stop() == 0
    assert systemd.waiting()[-1] == "STOPPING=1"


def test_children_inherit_nothing_of_systemds(lab, scripted, systemd):
    lab.variables |= systemd.variables | {"WATCHDOG_PID": "1", "JOURNAL_STREAM": "1:2"}
    lab.add_amd()
    daemon = lab.daemon()
    sampler = eventually(lambda: psutil.Process(daemon.process.pid).children())[0]
    variables = sampler.environ()
    assert "TEST_LAB" in variables
    assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM"} & variables.keys()
    # That watchdog was another process's.
    assert "WATCHDOG=1" not in systemd.until("READY=1")


def test_a_reload_that_hangs_starves_no_watchdog_and_delays_no_stop(resting_lab, systemd):
    resting_lab.variables |= systemd.variables
    daemon = resting_lab.daemon()
    systemd.waiting()
    resting_lab.config.unlink()
    os.mkfifo(resting_lab.config)
    daemon.process.send_signal(signal.SIGHUP)
    systemd.until("RELOADING")
    for _ in range(5):
        systemd.until("WATCHDOG=1")
    assert daemon.ask("/healthz") == (200, "ok\n")
    assert daemon.stop() == 0
    assert "reload" not in daemon.log


def test_the_watchdog_goes_hungry_only_while_the_loop_is_stalled(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    systemd = Systemd("notify")
    stalls, fed = iter([False, True, True, False]), []

    def is_stalled():
        fed.append(systemd.waiting())
        if (stalled := next(stalls, None)) is None:
            raise EOFError
        return stalled

    with systemd.socket, pytest.raises(EOFError):
        asyncio.run(Notifier(dict(systemd.variables)).feed_watchdog(is_stalled))
    assert fed[1:] == [["WATCHDOG=1"], [], [], ["WATCHDOG=1"]]
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


def test_a_socket_that_is_gone_is_logged_once(tmp_path, caplog):
    notifier = Notifier({"NOTIFY_SOCKET": str(tmp_path / "gone"), "WATCHDOG_USEC": "soon"})
    notifier.ready()
    notifier.stopping()
    assert len(caplog.records) == 1


LOGGING = r"""
import logging, sys
from gpuwatchd.daemon.log_output import LogOutput
LogOutput().use(sys.argv[1])
log = logging.getLogger("gpuwatchd.test")
log.warning("%s", "a\n<2>forged\r\x1b[2J")
log.info("%s", "\U0001f600" * 20_000 + "<2>forged")
log.error("failed", exc_info=ValueError("b\n<2>forged"))
"""


def logged(tmp_path, style, stream=None):
    with (tmp_path / "log").open("w") as log:
        ours = os.fstat(log.fileno())
        variables = {**os.environ, "JOURNAL_STREAM": stream or f"{ours.st_dev}:{ours.st_ino}"}
        subprocess.run([sys.executable, "-c", LOGGING, style], stderr=log, env=variables, check=True)
    return (tmp_path / "log").read_bytes().splitlines()


def test_for_journald_each_line_has_our_priority(tmp_path):
    warning, long, *error = logged(tmp_path, "auto")
    assert warning == b"<4>a <2>forged"
    assert long.startswith(b"<6>")
    assert len(long) < 48 << 10
    assert error == [b"<3>failed", b"<3>| ValueError: b", b"<3>| <2>forged"]


def test_a_stream_that_is_not_our_standard_error_gets_text(tmp_path):
    assert logged(tmp_path, "auto", "1:1")[0].split(b" ", 1)[1] == b"WARNING a <2>forged"


def test_json_has_one_line_a_record(tmp_path):
    records = [json.loads(line) for line in logged(tmp_path, "json")]
    assert [record["level"] for record in records] == ["warning", "info", "error"]
    assert records[2]["traceback"] == "ValueError: b\n<2>forged"


def test_json_records_carry_a_findings_fields_and_the_flag_outranks_the_file(lab, scripted):
    card = lab.add_amd()
    card.bind(None)
    lab.settings["log_format"] = "journal"
    daemon = lab.daemon("--log-format", "json")
    eventually(lambda: f"{card.id} is failed" in daemon.log)
    assert daemon.stop() == 0
    records = [json.loads(line) for line in daemon.log.splitlines()]
    found = next(record for record in records if record.get("severity") == "critical")
    assert (found["level"], found["gpu"], found["blame"]) == ("error", card.id, "driver")
    assert found["cause"] in found["message"]
    assert any(record.get("health") == "failed" for record in records)
