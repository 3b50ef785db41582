"""Machines and environments for the stack checks' tests."""

import os
import shutil
import subprocess
import sys

import pytest

from gpuwatchd.config.settings import ProbeSettings
from gpuwatchd.config.telemetry import TelemetrySettings
from gpuwatchd.host.monitor import HostMonitor
from gpuwatchd.model.environment import Environment, Software
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.stack import HostStack
from gpuwatchd.probing.worker_run import run_worker
from gpuwatchd.stack import stack_checks
from tests.support.lab import REPOSITORY

PEERS = REPOSITORY / ".peers"
MI210 = "740F:02"
TABLE = "# Made up\n\n1.0.0\n1111,\t00,\tAMD Example One\n740F,\t02,\tAMD Instinct MI210\n"
OLD_TABLE = "1.0.0\n1111,\t00,\tAMD Example One\n740F,\t01,\tAMD Example Two\n"
_BUILDS = {"amd": "6.2.41133-dd7f9", "nvidia": "12.4", "cpu": None}


def amd(number=0, **fields):
    usual = {"name": "AMD GPU 0x740f", "arch": "gfx90a", "pci_device_id": 0x740F, "pci_revision": 2}
    usual |= {"id": f"0000:6{number}:00.0", "render_node": f"renderD{128 + number}"}
    return Gpu(vendor="amd", **usual | fields)


def nvidia(number=0, **fields):
    usual = {"id": f"0000:1{number}:00.0", "name": "NVIDIA A100", "arch": "sm_80", "driver": "550.54.15"}
    return Gpu(vendor="nvidia", **usual | fields)


def machine(*gpus, **fields):
    return HostSample(taken=0, gpus=gpus, **{"kernel_release": "6.8.0-51-generic"} | fields)


def sample_of(root):
    monitor = HostMonitor(root.path, TelemetrySettings(pyrsmi=False))
    try:
        return monitor.sample()
    finally:
        monitor.close()


def put(path, content, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(mode)
    return path


def check_host(root, sample):
    return stack_checks.host_findings(stack_checks.read_host_stack(root, sample), sample)


def judge(sample, vendor, *, runtime_version=None, kind="python", host=None, opened=None, **inspection):
    """The findings for an inspection that is given rather than run."""
    version = runtime_version or _BUILDS[vendor]
    software = Software(
        executable="/srv/lab/bin/python",
        python="3.11.7",
        torch="2.6.0",
        vendor=vendor,
        runtime_version=version,
    )
    environment = Environment(name="lab", kind=kind, argv=(software.executable,))
    return stack_checks.environment_findings(
        environment, software, inspection, opened or {}, host or HostStack(), sample
    )


class _Bystander:
    tag = "gpuwatchd-worker-stack-test"

    def interruption(self):
        return None

    def on_message(self, message):
        pass


def check_environment(root, sample, variables, *, argv=(sys.executable,), user=None, **options):
    """The findings for a real worker's inspection."""
    kind = "python" if len(argv) == 1 else "command"
    environment = Environment(
        name="lab", kind=kind, argv=tuple(map(str, argv)), variables=variables, user=user
    )
    host = stack_checks.read_host_stack(root, sample)
    options = stack_checks.inspection_options(host, sample) | options
    run = run_worker(environment, "inspect", ProbeSettings(), _Bystander(), options=options)
    assert run.death is None, run.output
    assert not run.survivors
    return stack_checks.environment_findings(environment, run.software, run.inspection, {}, host, sample)


def verdicts(findings):
    return sorted((finding.cause, finding.severity) for finding in findings)


def only(findings, cause):
    (found,) = (finding for finding in findings if finding.cause == cause)
    return found


def peer_python(name):
    python = PEERS / name / "bin/python"
    if not python.exists():
        pytest.skip(f"{name} is not in .peers")
    return python.resolve()


def in_mount_namespace(script):
    """A command that, like a container, has mounts of its own."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("user namespaces are not available")
    return ("unshare", "-rm", "sh", "-ec", f'{script}; exec "$0" "$@"', sys.executable)


def shared_library(path, *strings):
    """A loadable library that holds `strings`."""
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    path.parent.mkdir(parents=True, exist_ok=True)
    source = "const char *strings[] = {" + "".join(f'"{each}", ' for each in ("first", *strings)) + "};"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True)
    return path


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
