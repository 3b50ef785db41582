"""A made-up machine, and the installed gpuwatchd run against it as a sysadmin would run it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from tests.doubles.nvml import NvmlStub
from tests.doubles.sysfs import Sysroot, write

REPOSITORY = Path(__file__).parent.parent
GPUWATCHD = str(Path(sys.executable).with_name("gpuwatchd"))
HSA_EXCEPTION = (
    ":0:rocdevice.cpp :2993: Callback: Queue 0x7f00 aborting with error : "
    "HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation resulted in a hardware exception. code: 0x1016"
)
_SLOW = ("gemm", "attention", "layers", "encoder", "decoder")
# Leaves the stand-in GPUs, which compute on the CPU, a round of a fraction of a second.
ONLY_CROSS_ENTROPY = [{"case": probe, "reason": "slow without a GPU"} for probe in _SLOW]
_PATIENCE_SECONDS = 120
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(look, what="the condition"):
    """Return the first true value of `look`. The deadline only ends a test that would never finish."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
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
        self.variables = {"PYTHONPATH": str(REPOSITORY / "tests/doubles/interpreter"), "TEST_PLAN": str(plan)}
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


class Lab:
    def __init__(self, folder: Path):
        self.folder = folder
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

    def reboot(self, uptime_seconds=4000):
        self.root.set_boot(f"boot-{time.monotonic()}", uptime_seconds=uptime_seconds)
        self.root.write("dev/kmsg", b"")
        self._kernel_records = 0

    def start(self, command, *words, **options):
        self.save()
        argv = [GPUWATCHD, command, "--config", str(self.config), *map(str, words)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, env=self.variables, text=True, **(pipes | options))

    def run(self, command, *words, stdin=""):
        process = self.start(command, *words, stdin=subprocess.PIPE)
        out, err = process.communicate(stdin, timeout=5 * _PATIENCE_SECONDS)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def json(self, command, *words, **options):
        """The command's JSON, with its exit status under "exit"."""
        done = self.run(command, *words, "--json", **options)
        assert "Traceback" not in done.stderr, done.stderr
        return {**json.loads(done.stdout), "exit": done.returncode}

    def check(self, *words):
        return self.json("check", *words)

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
        return [process for process in self.processes() if "gpuwatchd-worker-" in _command_line(process)]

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


def _command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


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
    def url(self):
        return re.findall(r"serving (http://\S+)/metrics", self.log)[-1]

    def wait_until_serving(self):
        eventually(
            lambda: "serving http" in self.log or self.process.poll() is not None, "the daemon to start"
        )
        assert self.process.poll() is None, self.log
        return self

    def get(self, path):
        with _LOOPBACK.open(self.url + path, timeout=_PATIENCE_SECONDS) as response:
            return response.read().decode()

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
        status = self.process.wait(_PATIENCE_SECONDS)
        assert "Traceback" not in self.log, self.log
        return status
