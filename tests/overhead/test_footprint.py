"""What the commands and the daemon's processes leave unloaded, on which their speed and size rest."""

import os
import pty
import subprocess
from pathlib import Path

import pytest

from tests.lab import GPUWATCHD
from tests.overhead.host import SteadyHost

NEVER = {"torch", "transformers", "numpy", "rich", "jinja2", "prometheus_client", "email", "_ssl"}


@pytest.fixture(scope="module")
def settled(tmp_path_factory):
    host = SteadyHost(tmp_path_factory.mktemp("steady"), "amd", 1)
    # Lists every import on standard error.
    host.variables["PYTHONPROFILEIMPORTTIME"] = "1"
    try:
        daemon = host.daemon()
        daemon.until(lambda status: status["baselines"])
        yield host, daemon
    finally:
        host.close()


def imported(profile):
    lines = (line for line in profile.splitlines() if line.startswith("import time:"))
    return {line.rpartition("|")[2].strip() for line in lines}


def test_a_daemon_that_has_done_a_days_work_has_loaded_no_heavy_library(settled):
    host, daemon = settled
    assert "healthy" in daemon.get("/")
    modules = imported(daemon.log)
    assert "gpuwatchd.daemon.service" in modules
    assert not modules & {*NEVER, "pynvml", "pyrsmi"}
    processes = host.processes()
    assert len(processes) == 2
    for process in processes:
        assert "libcrypto" not in Path(f"/proc/{process.pid}/maps").read_text()


@pytest.mark.parametrize(("words", "on_terminal"), [([], False), ([], True), (["--json"], False)])
def test_status_imports_only_what_it_prints_with(settled, words, on_terminal):
    host, _ = settled
    screen, terminal = pty.openpty()
    variables = {name: value for name, value in host.variables.items() if "COLOR" not in name}
    try:
        done = subprocess.run(
            [GPUWATCHD, "status", "--config", host.config, *words],
            env=variables | {"TERM": "xterm", "COLUMNS": "200"},
            stdout=terminal if on_terminal else subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            check=True,
        )
        assert "healthy" in (os.read(screen, 4096).decode() if on_terminal else done.stdout)
    finally:
        os.close(screen)
        os.close(terminal)
    modules = imported(done.stderr)
    assert "gpuwatchd.store.status_socket" in modules
    assert not modules & {*NEVER, "asyncio", "sqlite3", "psutil", "re2", "logging", "subprocess"}
    heavy = tuple(f"gpuwatchd.{package}" for package in ("rounds", "host", "diagnosis", "upgrade", "probing"))
    assert not [name for name in modules if name.startswith(heavy)]
