import pytest

from tests.upgrade.support import Stack


@pytest.fixture
def stack(lab):
    return Stack(lab, "lab")
