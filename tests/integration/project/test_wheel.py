"""The wheel, installed without torch in the oldest and newest Python of `make peers`, or in ours."""

import subprocess
import sys

import pytest

from tests.support.lab import REPOSITORY, causes

pytestmark = pytest.mark.slow

PYTHONS = {path.parent.parent.name: path for path in sorted(REPOSITORY.glob(".peers/python-*/bin/python"))}
PYTHONS = PYTHONS or {"ours": sys.executable}


@pytest.mark.parametrize("python", PYTHONS.values(), ids=PYTHONS)
def test_the_wheel_runs_without_torch_and_probes_another_python(lab, tmp_path, monkeypatch, python):
    venv = tmp_path / "bare"
    subprocess.run([python, "-m", "venv", venv], check=True)
    pip = [venv / "bin/pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY], check=True)
    subprocess.run([*pip, "install", "--no-compile", *tmp_path.glob("gpuwatchd-*.whl")], check=True)
    assert not list(venv.glob("lib/*/site-packages/torch*"))
    monkeypatch.setattr("tests.support.lab.GPUWATCHD", str(venv / "bin/gpuwatchd"))

    lab.add_nvidia()
    daemon = lab.daemon()
    daemon.until_health("healthy")
    assert "<h1" in daemon.get("/")
    assert (lab.run("status").returncode, daemon.stop()) == (0, 0)
    assert lab.json("explain", stdin="hipErrorNoDevice")["root"]["cause"] == "no_visible_device"

    lab.settings["environment"] = []
    done = lab.run("check")
    assert (done.returncode, "own Python has no torch; pass --python" in done.stderr) == (3, True)
    status = lab.daemon().until(lambda status: causes(status, "notice"))
    assert (status["health"], causes(status), causes(status, "notice")) == (
        "unknown",
        set(),
        {"library_missing"},
    )
