import pytest

from tests.upgrade.support import scripted_stack


@pytest.fixture
def stack(lab):
    return scripted_stack(lab, "lab")
