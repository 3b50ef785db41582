"""The machine under test: its GPUs, the installed gpuwatchd with throwaway state, and plain torch."""

import base64
import contextlib
import io
import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

import psutil
import tomli_w

import gpuwatchd
from tests.gpu.vendor_tools import ToolError, find_tool

# These only end a run that would never finish.
_COMMAND_SECONDS = 3 * 3600
_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.05


class Refusal(Exception):
    """The run cannot start here."""


def wait_for(look, what, seconds=_TIMEOUT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(_POLL_SECONDS)
    return value


class Command:
    """A gpuwatchd command that has been started."""

    def __init__(self, argv, folder):
        self._name = argv[1]
        self._output, self._errors = folder / "output", folder / "errors"
        self._started = time.monotonic()
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)

    def workers(self):
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    found += [child] * any("gpuwatchd-worker-" in word for word in child.cmdline())
        return found

    def answer(self):
        """Its JSON, with its exit status and how long it took."""
        status = self.process.wait(_COMMAND_SECONDS)
        text = self._output.read_text()
        assert text.startswith("{"), (
            f"gpuwatchd {self._name} exited with {status}: {self._errors.read_text()}"
        )
        answer = json.loads(text)
        assert not answer.get("error"), f"gpuwatchd {self._name}: {answer['error']}"
        return {**answer, "exit": status, "seconds": time.monotonic() - self._started}


class Program:
    """One of programs.py, on a GPU."""

    def __init__(self, process):
        self.process = process

    def answer(self, seconds=_TIMEOUT_SECONDS):
        printed = []
        watchdog = threading.Timer(seconds, self.process.kill)
        watchdog.start()
        try:
            for line in self.process.stdout:
                if line.startswith("answer "):
                    return json.loads(line.removeprefix("answer "))
                printed.append(line)
        finally:
            watchdog.cancel()
        raise AssertionError(f"plain torch failed:\n{''.join(printed[-30:])}")


class MemoryWatch:
    """By the vendor's tool, how much more memory each GPU uses than the least seen so far."""

    def __init__(self, rig):
        self._read = rig.memory_used
        self._least = self._read()
        self.peak = dict.fromkeys(self._least, 0.0)

    def now(self):
        used = {id: size for id, size in self._read().items() if id in self._least}
        # An earlier process's memory may still have been on its way back when the watch began.
        self._least |= {id: min(self._least[id], size) for id, size in used.items()}
        rises = {id: size - self._least[id] for id, size in used.items()}
        self.peak |= {id: max(self.peak[id], rise) for id, rise in rises.items()}
        return rises

    def during(self, command):
        wait_for(lambda: (self.now(), command.process.poll())[1] is not None, "the round", _COMMAND_SECONDS)
        return command.answer()


class Rig:
    def __init__(self, options, folder):
        self._folder = folder
        self._processes = []
        self._program = shutil.which("gpuwatchd", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        if self._program is None:
            raise Refusal("gpuwatchd is not installed beside this Python or on the PATH")
        # Naming a file keeps the system's own from being read.
        (empty := folder / "empty.toml").touch()
        self._settings = options.settings or empty
        given = {"--python": options.python, "--environment": options.environment, "--user": options.user}
        self._common = [word for flag, value in given.items() if value for word in (flag, value)]
        try:
            self._environment = self._only_environment(options)
            status = self.run("check", "--no-probes", *_named(options.gpu))
            self.gpus = _usable(status)
            self.tools = {vendor: find_tool(vendor) for vendor in {gpu["vendor"] for gpu in self.gpus}}
        except (AssertionError, ToolError) as error:
            raise Refusal(str(error).partition("\n")[0]) from None
        self.status = status

    def new_state(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    def start(self, name, *words, state=None, settings=None):
        """With fresh state, unless given some: a finding must not make the next round skip a case."""
        state = state or self.new_state()
        places = ["--config", settings or self._settings, "--state-dir", state / "state"]
        command = Command([self._program, name, *map(str, (*words, *places)), *self._common, "--json"], state)
        self._processes.append(command.process)
        return command

    def run(self, name, *words, **places):
        return self.start(name, *words, **places).answer()

    def settings_without_other_gpus(self):
        """For the commands that have no --gpu."""
        ours = {id for gpu in self.gpus for id in (gpu["id"], gpu["parent"])}
        others = [gpu["id"] for gpu in self.run("check", "--no-probes")["gpus"] if gpu["id"] not in ours]
        settings = self.run("config")
        settings = {key: settings[key] for key in settings.keys() - {"schema", "file", "exit", "seconds"}}
        path = self._folder / "only-these-gpus.toml"
        path.write_text(tomli_w.dumps(_without_unset(settings | {"exclude": settings["exclude"] + others})))
        return path

    def check(self, *words, gpus=None):
        return self.start("check", *words, *self.selection(gpus))

    def selection(self, gpus=None):
        return _named(gpu["id"] for gpu in gpus or self.gpus)

    def figures(self):
        return {id: found for tool in self.tools.values() for id, found in tool.figures().items()}

    def memory_used(self):
        used = {id: size for tool in self.tools.values() for id, size in tool.memory_used(self.gpus).items()}
        return {gpu["id"]: used[gpu["id"]] for gpu in self.gpus if gpu["id"] in used}

    def program(self, name, gpu, argument=None):
        masks = {"CUDA_VISIBLE_DEVICES": gpu["selector"]}
        if gpu["vendor"] == "amd":
            masks = {
                "ROCR_VISIBLE_DEVICES": gpu["selector"],
                "HIP_VISIBLE_DEVICES": "0",
                "CUDA_VISIBLE_DEVICES": "0",
            }
        environment = self._environment
        variables = {**os.environ, **{key: str(value) for key, value in environment["env"].items()}}
        identity = {}
        if environment["user"] and (account := pwd.getpwnam(environment["user"])).pw_uid != os.geteuid():
            groups = os.getgrouplist(account.pw_name, account.pw_gid)
            identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
            variables["HOME"] = account.pw_dir
        source = Path(__file__).with_name("programs.py").read_text()
        argv = [*environment["argv"], "-c", source, name, json.dumps(masks), json.dumps(argument)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            argv, cwd="/", env=variables, text=True, errors="replace", **pipes, **identity
        )
        self._processes.append(process)
        return Program(process)

    def benchmark(self, name, gpu, count):
        program = self.program("benchmark", gpu, [name, count])
        # If it has died, its answer says why.
        with contextlib.suppress(BrokenPipeError):
            print(_benchmarks_archive(), file=program.process.stdin, flush=True)
        return program.answer(_COMMAND_SECONDS)

    def end_processes(self):
        while self._processes:
            process = self._processes.pop()
            if process.stdin:
                with contextlib.suppress(OSError):
                    process.stdin.close()
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()

    def _only_environment(self, options):
        entries = [{"python": options.python}] if options.python else self.run("config")["environment"]
        entries = [entry for entry in entries if options.environment in (None, entry.get("name"))]
        if len(entries) > 1:
            raise Refusal("the settings have several environments; choose one with --environment")
        entry = entries[0] if entries else {"python": str(Path(sys.executable))}
        argv = entry.get("command") or [entry["python"]]
        # It is started from another folder. Not resolve(), which would leave a venv.
        argv[0] = os.path.abspath(argv[0]) if "/" in argv[0] else argv[0]
        return {"argv": argv, "env": entry.get("env", {}), "user": options.user or entry.get("user")}


def _benchmarks_archive():
    """With the installed worker's code: the environment may be a container that sees none of our files."""
    root, installed = Path(__file__).parents[2], Path(gpuwatchd.__file__).parents[1]
    files = {path.relative_to(installed): path for path in installed.glob("gpuwatchd/worker/**/*.py")}
    files |= {path.relative_to(root): path for path in root.glob("benchmarks/**/*.py")}
    files["tests/support/doubles/silicon.py"] = root / "tests/support/doubles/silicon.py"
    with io.BytesIO() as data:
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for name, path in files.items():
                archive.write(path, name)
            for package in ("gpuwatchd", "benchmarks", "tests", "tests/support", "tests/support/doubles"):
                archive.writestr(f"{package}/__init__.py", "")
        return base64.b64encode(data.getvalue()).decode()


def _without_unset(value):
    if isinstance(value, dict):
        return {key: _without_unset(each) for key, each in value.items() if each is not None}
    return list(map(_without_unset, value)) if isinstance(value, list) else value


def _named(gpus):
    return [word for gpu in gpus for word in ("--gpu", gpu)]


def _usable(status):
    gpus = [gpu for gpu in status["gpus"] if gpu["vendor"] != "cpu" and gpu["state"] != "partitioned"]
    if not gpus:
        raise Refusal("gpuwatchd finds no AMD or NVIDIA GPU here, and a CPU proves nothing")
    for gpu in gpus:
        jobs = [process["pid"] for process in gpu["processes"] or () if not process["graphics"]]
        if gpu["state"] not in ("ready", "suspended"):
            raise Refusal(f"{gpu['id']} is {gpu['state']}: {gpu['state_reason']}")
        if jobs:
            raise Refusal(f"{gpu['id']} is in use by process {jobs[0]}; wait, or name idle GPUs with --gpu")
        if gpu["state"] == "ready" and gpu["processes"] is None:
            raise Refusal(f"cannot tell whether {gpu['id']} is in use; in a container, share the host's PIDs")
    return gpus
