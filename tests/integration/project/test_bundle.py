"""The bundle, built for the oldest Python and used in a network namespace that has only loopback."""

import os
import subprocess
import sys
import tarfile

import pytest

from tests.integration.project.test_gpu_acceptance import table
from tests.support.doubles.accounting.driver import AccountingDriver
from tests.support.lab import REPOSITORY

pytestmark = pytest.mark.slow

OLDEST = REPOSITORY / ".peers/python-oldest/bin/python"
PYTHON, VERSION = (OLDEST, "3.10") if OLDEST.exists() else (sys.executable, "{}.{}".format(*sys.version_info))
OFFLINE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
# Brings loopback up, starts the daemon, and prints its metrics once it is healthy.
SERVE = """
import fcntl, socket, struct, subprocess, sys, time, urllib.request
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh22x", b"lo", 1))
assert [name for _, name in socket.if_nameindex()] == ["lo"]
daemon = subprocess.Popen([*sys.argv[1:], "--listen", "127.0.0.1:20835"])
opener, text = urllib.request.build_opener(urllib.request.ProxyHandler({})), ""
try:
    while daemon.poll() is None and 'state="healthy"} 1' not in text and 'state="degraded"} 1' not in text:
        time.sleep(0.2)
        try:
            text = opener.open("http://127.0.0.1:20835/metrics").read().decode()
        except OSError:
            continue
finally:
    daemon.terminate()
print(text)
"""


def offline(*argv, **options):
    variables = options.pop("env", os.environ) | {"PYTHON": str(options.pop("python", PYTHON))}
    return subprocess.run(
        [*OFFLINE, *argv], env=variables, capture_output=True, text=True, timeout=1800, **options
    )


def unpacked(folder):
    if subprocess.run([*OFFLINE, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace, which unshare cannot make here")
    build = [
        sys.executable,
        REPOSITORY / "scripts/bundle/build.py",
        "--python-version",
        VERSION,
        "--output",
        folder,
    ]
    with tarfile.open(subprocess.check_output(build, text=True).strip()) as archive:
        archive.extractall(folder, filter="data")
    (bundle,) = folder.glob("gpuwatchd-*/")
    return bundle


def test_it_installs_serves_verified_rounds_and_runs_the_acceptance_tests(lab, tmp_path):
    bundle, folder = unpacked(tmp_path / "a download"), tmp_path / "opt/gpuwatchd 1"
    wrong_python = offline(bundle / "install", folder, python="/bin/true")
    assert (wrong_python.returncode, f"is for Python {VERSION}" in wrong_python.stderr) == (3, True)
    installed = offline(bundle / "install", folder)
    assert installed.returncode == 0, installed.stderr
    again = offline(bundle / "install", folder)
    assert (again.returncode, "is not empty" in again.stderr) == (3, True)
    next(bundle.glob("wheels/rich-*")).write_text("cut short")
    assert "the bundle is damaged" in offline(bundle / "install", tmp_path / "other").stderr
    bundle.rename(tmp_path / "gone")

    lab.save()
    served = offline(
        sys.executable,
        "-c",
        SERVE,
        folder / "bin/gpuwatchd",
        "run",
        "--config",
        lab.config,
        env=lab.variables,
    )
    series = dict(line.rsplit(" ", 1) for line in served.stdout.splitlines() if line.startswith("gpuwatchd_"))
    assert series['gpuwatchd_gpu_health{gpu="cpu",state="healthy"}'] == "1.0", served.stderr
    assert (
        float(series['gpuwatchd_probe_verified_flops_total{environment="lab",gpu="cpu",probe="gemm"}']) > 1e9
    )

    gpu = lab.add_nvidia(nvlinks=None)
    options = ["--settings", lab.config, "--faults", "1", "--seeds", "1", "-k", "planted or verified"]
    with AccountingDriver(lab, [gpu]):
        lab.save()
        variables = {name: value for name, value in lab.variables.items() if not name.startswith("PYTEST_")}
        accepted = offline(folder / "bin/gpuwatchd-accept", *options, env=variables, cwd=tmp_path)
    assert accepted.returncode == 0, accepted.stdout + accepted.stderr
    report = (tmp_path / "gpu-acceptance.md").read_text()
    assert "**Passed: 2 pass**" in report
    detection = {(row["Fault"], row["Format"]): row for row in table(report, "Detection")}
    assert detection["none", "all"]["gpuwatchd"] == "0"
    assert [detection["a stuck output bit in one tile", name]["gpuwatchd"] for name in ("tf32", "int8")] == [
        "1"
    ] * 2
    throughput = table(report, "Verified throughput")
    assert [(row["Format"], row["Share verified"]) for row in throughput] == [
        ("fp32", "1"),
        ("fp16", "1"),
        ("bf16", "1"),
    ]


def test_a_python_that_is_too_old_is_refused_before_any_work():
    build = [sys.executable, REPOSITORY / "scripts/bundle/build.py", "--python-version", "3.9"]
    assert "no version of Python from 3.10" in subprocess.run(build, capture_output=True, text=True).stderr
