import pytest

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.telemetry import TelemetrySettings
from gpuwatchd.host.monitor import HostMonitor
from tests.support.doubles.amd_smi import AmdSmiStub
from tests.support.doubles.nvml import DRIVER_NOT_LOADED, NvmlStub
from tests.support.doubles.sysfs import Sysroot


@pytest.fixture
def root(tmp_path):
    return Sysroot(tmp_path / "root")


@pytest.fixture
def use(monkeypatch):
    def use(stub):
        for name, value in stub.environment.items():
            monkeypatch.setenv(name, value)
        return stub

    return use


@pytest.fixture
def nvml(tmp_path, use):
    return use(NvmlStub(tmp_path / "nvml"))


@pytest.fixture
def smi(tmp_path, use):
    return use(AmdSmiStub(tmp_path / "rocm"))


@pytest.fixture
def watch(root, request, tmp_path, use):
    """Makes monitors, of `root` by default, and closes them afterwards."""
    if "nvml" not in request.fixturenames:
        # Hides the real GPUs of the machine that runs the tests.
        use(NvmlStub(tmp_path / "no-nvml")).set(error=DRIVER_NOT_LOADED)
    monitors = []

    def watch(path=root.path, *, timeout=20, exclude=(), **settings):
        settings.setdefault("pyrsmi", "smi" in request.fixturenames)
        monitors.append(HostMonitor(path, TelemetrySettings(timeout=Duration(timeout), **settings), exclude))
        return monitors[-1]

    yield watch
    for monitor in monitors:
        assert monitor.close() == []
