"""A made-up machine, and the installed gpuwatchd run against it as a sysadmin would run it."""

import contextlib
import http.client
import json
import os
import re
import shlex
import signal
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from tests.support.doubles.nvml import NvmlStub
from tests.support.doubles.sysfs import Sysroot, write

REPOSITORY = Path(__file__).parents[2]
DOUBLES = REPOSITORY / "tests/support/doubles"
GPUWATCHD = str(Path(sys.executable).with_name("gpuwatchd"))
HSA_EXCEPTION = (
    ":0:rocdevice.cpp :2993: Callback: Queue 0x7f00 aborting with error : "
    "HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation resulted in a hardware exception. code: 0x1016"
)
_SLOW = ("gemm", "attention", "layers", "encoder", "decoder")
# Leaves the stand-in GPUs, which compute on the CPU, a round of a fraction of a second.
ONLY_CROSS_ENTROPY = [{"case": probe, "reason": "slow without a GPU"} for probe in _SLOW]
_TIMEOUT_SECONDS = 120
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(look, what="the condition"):
    """Return the first true value of `look`. The deadline only ends a test that would never finish."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def causes(status, *severities):
    wanted = severities or ("warning", "critical")
    return {found["cause"] for found in status["findings"] if found["severity"] in wanted}


def finding(status, cause):
    return next(found for found in status["findings"] if found["cause"] == cause)


def failures(status):
    return {
        f"{r['probe']}/{r['case']}": r for r in status["results"] if r["outcome"] not in ("pass", "skipped")
    }


def healths(status):
    return {gpu["id"]: gpu["health"] for gpu in status["gpus"]}


class Interpreter:
    """This Python, with faults and stand-in GPUs that a test can change between workers."""

    def __init__(self, plan: Path, gpus: list):
        self._plan, self._gpus, self._faults, self._planted = plan, gpus, [], 0
        self.variables = {"PYTHONPATH": str(DOUBLES / "interpreter"), "TEST_PLAN": str(plan)}
        self.save()

    def plant(self, at, do, **details):
        """Return a function that tells how often the fault has struck."""
        self._planted += 1
        self._faults.append({"id": self._planted, "at": at, "do": do, **details})
        self.save()
        tally = Path(f"{self._plan}.fired-{self._planted}")
        return lambda: tally.stat().st_size if tally.exists() else 0

    def heal(self):
        self._faults = []
        self.save()

    def save(self):
        write(self._plan, json.dumps({"faults": self._faults, "gpus": self._gpus}))


class ScriptedWorker(Interpreter):
    """An environment without torch, whose workers report what the plan says. `set` changes the plan:

    torch, transformers, components   the versions that it reports; its vendor is that of the lab's first GPU
    outcome, flops_verified           of every case
    slow               by visibility mask, or "" for all: how many times longer each call takes
    top                the rung on which a throughput case settles, or -1 for the highest
    broken             by case: the error that it gives; with `rungs_only`, only while it is being timed
    all_measurements   results are as large as a real GPU's, with random errors and memory peaks
    """

    def __init__(self, folder: Path, name: str, gpus: list):
        # Shared by the lab's scripted environments, so that they differ only in their plans.
        self.prefix = folder / "scripted-venv"
        self.executable = self.prefix / "bin/python"
        self.site = self.prefix / "lib/python3/site-packages"
        self._torch_file = self.site / "torch/version.py"
        self._timing_log = folder / "timing-workers.log"
        self._script = {
            "name": name,
            "torch_file": str(self._torch_file),
            "timing_log": str(self._timing_log),
            "torch": None,
            "transformers": None,
            "components": {},
            "outcome": None,
            "flops_verified": None,
            "slow": {},
            "top": 2,
            "broken": {},
            "rungs_only": False,
            "all_measurements": False,
            "ruined": False,
        }
        super().__init__(folder / f"{name}.json", gpus)
        self.variables["PYTHONPATH"] = str(DOUBLES / "scripted_worker")
        self.install("2.6.0")

    def set(self, **script):
        """Change the plan but none of the environment's files, as when a container's image is replaced."""
        assert script.keys() <= self._script.keys()
        self._script |= {"ruined": False, **script}
        self.save()

    def install(self, version, outcome="pass"):
        """Replace torch's files too, which the daemon watches."""
        # The plan goes first, or a worker could give the old outcome with the new files.
        self.set(torch=version, outcome=outcome)
        write(self._torch_file, f"__version__ = {version!r}")
        self.executable.parent.mkdir(exist_ok=True)
        if not self.executable.exists():
            self.executable.symlink_to(sys.executable)

    def ruin(self):
        """Until the next `set`, its workers die before they report their software."""
        self.set(ruined=True)

    def timing_workers(self):
        """The environment that each ran in, in order, over the whole lab."""
        return self._timing_log.read_text().split() if self._timing_log.exists() else []

    def save(self):
        write(self._plan, json.dumps({"faults": self._faults, "gpus": self._gpus, **self._script}))


class Lab:
    def __init__(self, folder: Path):
        self.folder = folder
        self.state = folder / "state"
        self.database = self.state / "state.db"
        # Goes in front of every command.
        self.wrapper = []
        self.root = Sysroot(folder / "root")
        self.root.write("dev/kmsg", b"")
        self.nvml = NvmlStub(folder / "nvml")
        self.stand_ins = []
        self.interpreters = {}
        self.settings = {
            "listen": "127.0.0.1:0",
            "state_dir": "state",
            "sysroot": "root",
            "telemetry": {"interval": "300ms", "pyrsmi": False},
            "environment": [],
        }
        self.config = folder / "config.toml"
        self.variables = {
            **{name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" not in name},
            **self.nvml.environment,
            "HOME": str(folder),
            "XDG_CONFIG_HOME": str(folder / "xdg"),
            "XDG_STATE_HOME": str(folder / "xdg"),
            "OMP_NUM_THREADS": "1",
            "TEST_LAB": str(folder),
        }
        self.python = self.add_environment("lab")
        self._daemons = []
        self._kernel_records = 0

    def add_environment(self, name, **keys):
        interpreter = self.interpreters[name] = Interpreter(self.folder / f"{name}.json", self.stand_ins)
        # `user` lets root use an interpreter that a developer's account owns.
        entry = {
            "name": name,
            "env": interpreter.variables,
            **({"user": "root"} if os.geteuid() == 0 else {}),
        }
        self.settings["environment"].append(entry | (keys or {"python": sys.executable}))
        return interpreter

    def script_workers(self, name="lab", **script):
        """Replace an environment's torch with scripted workers, adding the environment if it is new."""
        if name not in self.interpreters:
            self.add_environment(name)
        worker = self.interpreters[name] = ScriptedWorker(self.folder, name, self.stand_ins)
        worker.set(**script)
        entry = next(each for each in self.settings["environment"] if each["name"] == name)
        entry |= {"python": str(worker.executable), "env": worker.variables}
        self.python = self.interpreters["lab"]
        return worker

    def make_ad_hoc(self, name):
        """Take an environment out of the configuration, and return the options that name it instead."""
        entry = next(each for each in self.settings["environment"] if each["name"] == name)
        self.settings["environment"].remove(entry)
        variables = " ".join(f"{key}={shlex.quote(value)}" for key, value in entry["env"].items())
        python = self.folder / f"{name}-python"
        write(python, f'#!/bin/sh\n{variables} exec {shlex.quote(entry["python"])} "$@"')
        python.chmod(0o755)
        return ["--python", str(python), *(["--user", entry["user"]] if "user" in entry else [])]

    def add_amd(self, **details):
        card = self.root.add_amd_card(**details)
        digits = card.uuid.removeprefix("GPU-").encode().hex()
        self.add_stand_in("amd", card.uuid, card.id, uuid=digits, gcnArchName="gfx90a:sramecc+:xnack-")
        return card

    def add_nvidia(self, **values):
        gpu = self.nvml.add_gpu(**values)
        gpu.card = self.root.add_nvidia_card(uuid=gpu.uuid)
        major, minor = gpu.values["capability"]
        self.add_stand_in("nvidia", gpu.uuid, gpu.id, uuid=gpu.uuid[4:], major=major, minor=minor)
        return gpu

    def add_stand_in(self, vendor, mask, address, **properties):
        domain, bus, device = (int(part, 16) for part in re.split("[:.]", address)[:3])
        pci = {"pci_domain_id": domain, "pci_bus_id": bus, "pci_device_id": device}
        self.stand_ins.append(
            {"vendor": vendor, "mask": mask, "properties": {"name": "Stand-in", **pci, **properties}}
        )
        self.settings.setdefault("silence", list(ONLY_CROSS_ENTROPY))

    def configure(self, table, **keys):
        self.settings.setdefault(table, {}).update(keys)

    def save(self):
        write(self.config, tomli_w.dumps(self.settings))
        for interpreter in self.interpreters.values():
            interpreter.save()

    def log_kernel(self, *messages, priority=3, skip=0):
        self._kernel_records += skip
        with (self.root.path / "dev/kmsg").open("a") as log:
            first = self._kernel_records
            log.write(
                "".join(f"{priority},{first + n},5000000,-;{text}\n" for n, text in enumerate(messages))
            )
        self._kernel_records += len(messages)

    def log_xid(self, gpu, code, times=1):
        address = gpu.id.removesuffix(".0")
        self.log_kernel(
            *(f"NVRM: Xid (PCI:{address}): {code}, pid={4242 + n}, name=python" for n in range(times))
        )

    def set_clock(self, seconds_ahead):
        """Call it once before starting what should follow it."""
        write(self.folder / "clock", seconds_ahead)
        self.variables |= {"PYTHONPATH": str(DOUBLES / "clock"), "TEST_CLOCK": str(self.folder / "clock")}

    def reboot(self, uptime_seconds=4000):
        self.root.set_boot(f"boot-{time.monotonic()}", uptime_seconds=uptime_seconds)
        self.root.write("dev/kmsg", b"")
        self._kernel_records = 0

    def start(self, command, *words, **options):
        self.save()
        argv = [*self.wrapper, GPUWATCHD, command, "--config", str(self.config), *map(str, words)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, env=self.variables, text=True, **(pipes | options))

    def run(self, command, *words, stdin=""):
        process = self.start(command, *words, stdin=subprocess.PIPE)
        out, err = process.communicate(stdin, timeout=5 * _TIMEOUT_SECONDS)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def json(self, command, *words, **options):
        """The command's JSON, with its exit status under "exit"."""
        done = self.run(command, *words, "--json", **options)
        assert "Traceback" not in done.stderr, done.stderr
        return {**json.loads(done.stdout), "exit": done.returncode}

    def check(self, *words):
        return self.json("check", *words)

    def events(self, kind, *words):
        events = self.json("events", "--limit", 10_000, *words)["events"]
        return [event for event in events if event["kind"] == kind]

    def daemon(self, *words):
        self._daemons.append(Daemon(self, words))
        return self._daemons[-1].wait_until_serving()

    def processes(self):
        """Every live process that this lab's commands started, however it detached itself."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("TEST_LAB") == str(self.folder):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def workers(self):
        return [process for process in self.processes() if "gpuwatchd-worker-" in command_line(process)]

    def samplers(self):
        return [process for process in self.processes() if "sampler.server" in command_line(process)]

    def stop_and_find_nothing_left(self, daemon):
        assert daemon.stop() == 0
        eventually(lambda: not self.processes(), "every process to end")

    def database_is_sound(self):
        with contextlib.closing(sqlite3.connect(self.database)) as connection:
            return connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]

    def children_of(self, process):
        try:
            return {child.pid for child in psutil.Process(process.pid).children()}
        except psutil.Error:
            return set()

    def close(self):
        for daemon in self._daemons:
            daemon.stop()
        for process in self.processes():
            process.kill()


def command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def ask(client, path, headers=None):
    client.request("GET", path, headers=headers or {})
    response = client.getresponse()
    return response.status, response.read().decode()


class Daemon:
    def __init__(self, lab, words):
        self._lab = lab
        self._log = lab.folder / f"daemon-{time.monotonic()}.log"
        with self._log.open("w") as log:
            self.process = lab.start("run", *words, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def address(self):
        host, port = re.findall(r"serving https?://(\S+):(\d+)/metrics", self.log)[-1]
        return host, int(port)

    @property
    def url(self):
        return re.findall(r"serving (http://\S+)/metrics", self.log)[-1]

    def wait_until_serving(self):
        started = re.compile("serving (http|on no port)")
        eventually(lambda: started.search(self.log) or self.process.poll() is not None, "the daemon to start")
        assert self.process.poll() is None, self.log
        return self

    def get(self, path):
        with _LOOPBACK.open(self.url + path, timeout=_TIMEOUT_SECONDS) as response:
            return response.read().decode()

    def connect(self, tls=None, source="127.0.0.1"):
        options = {"timeout": _TIMEOUT_SECONDS, "source_address": (source, 0)}
        if tls:
            return http.client.HTTPSConnection(*self.address, context=tls, **options)
        return http.client.HTTPConnection(*self.address, **options)

    def ask(self, path, tls=None, headers=None):
        client = self.connect(tls)
        try:
            return ask(client, path, headers)
        finally:
            client.close()

    def raw(self, data=b""):
        client = socket.create_connection(self.address, _TIMEOUT_SECONDS)
        client.sendall(data)
        return client

    def status(self):
        return json.loads(self.get("/api/v1/status"))

    def until(self, test):
        """The first status that passes `test`."""
        latest = {}

        def look():
            latest.update(self.status())
            return test(latest)

        try:
            eventually(look)
        except AssertionError:
            raise AssertionError(f"{latest['gpus']}\n{latest['findings']}\n{self.log}") from None
        return latest

    def until_health(self, health):
        return self.until(lambda status: status["health"] == health)

    def after_readings(self, count=4):
        """The status once the host has been read several more times, for showing that nothing happens."""
        for _ in range(count):
            seen = self.status()["time"]
            self.until(lambda status, seen=seen: status["time"] > seen)
        return self.status()

    def series(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.get("/metrics")) for s in family.samples
        )
        return [s for s in samples if s.name == f"gpuwatchd_{name}" and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.series(name, **labels))

    def reload(self):
        self._lab.save()
        self.hang_up()

    def hang_up(self):
        answers = self.log.count("reload")
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.log.count("reload") > answers, "an answer to SIGHUP")

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        status = self.process.wait(_TIMEOUT_SECONDS)
        assert "Traceback" not in self.log, self.log
        return status
