import pytest

from tests.support.http_clients import Authority


@pytest.fixture
def resting_lab(lab):
    """A paused machine, on which the daemon starts no probe."""
    lab.run("pause")
    return lab


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)
