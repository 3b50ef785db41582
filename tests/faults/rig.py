"""A lab with cheap workers, a clock that can be set, and commands that can have a disk of their own."""

import contextlib
import json
import sqlite3
import subprocess
import sys

import psutil

from tests.doubles.sysfs import write
from tests.lab import GPUWATCHD, REPOSITORY, Lab, eventually

DOUBLES = REPOSITORY / "tests/doubles"
DOUBLE_BIT_ERROR = 48
USERS_FAULT = 31


class Rig(Lab):
    def __init__(self, folder):
        super().__init__(folder)
        self.state = folder / "state"
        self.database = self.state / "state.db"
        # Goes in front of every command.
        self.wrapper = []
        self.interpreter = folder / "venv/bin/python"
        self.site = folder / "venv/lib/python3/site-packages"
        self.install()
        self.python.variables.update(PYTHONPATH=str(DOUBLES / "quick_interpreter"), TEST_SITE=str(self.site))
        self.settings["environment"][0]["python"] = str(self.interpreter)
        self.configure("probes", full=False)
        self.configure("isolate", automatic=False)

    def install(self, version="2.0.0", outcome="pass"):
        """`outcome` is what every case gives with this torch."""
        write(self.site / "torch/version.py", json.dumps({"version": version, "outcome": outcome}))
        self.interpreter.parent.mkdir(exist_ok=True)
        if not self.interpreter.exists():
            self.interpreter.symlink_to(sys.executable)

    def set_clock(self, seconds_ahead):
        """Call it once before starting what should follow it."""
        write(self.folder / "clock", seconds_ahead)
        self.variables |= {"PYTHONPATH": str(DOUBLES / "clock"), "TEST_CLOCK": str(self.folder / "clock")}

    def start(self, command, *words, **options):
        self.save()
        argv = [*self.wrapper, GPUWATCHD, command, "--config", str(self.config), *map(str, words)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, env=self.variables, text=True, **(pipes | options))

    def log_xid(self, gpu, code, times=1):
        address = gpu.id.removesuffix(".0")
        self.log_kernel(
            *(f"NVRM: Xid (PCI:{address}): {code}, pid={4242 + n}, name=python" for n in range(times))
        )

    def events(self, kind, *words):
        events = self.json("events", "--limit", 10_000, *words)["events"]
        return [event for event in events if event["kind"] == kind]

    def samplers(self):
        return [process for process in self.processes() if "sampler.server" in command_line(process)]

    def stop_and_find_nothing_left(self, daemon):
        assert daemon.stop() == 0
        eventually(lambda: not self.processes(), "every process to end")

    def database_is_sound(self):
        with contextlib.closing(sqlite3.connect(self.database)) as connection:
            return connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def passes(daemon, **labels):
    return daemon.total("probe_runs_total", probe="cross_entropy", outcome="pass", **labels)


def await_passes(daemon, count=1, **labels):
    before = passes(daemon, **labels)
    eventually(lambda: passes(daemon, **labels) >= before + count, f"{count} more passing probes")


def kernel_failures(daemon, **labels):
    return daemon.total("failures_total", source="kernel", **labels)
