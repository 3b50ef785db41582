import pytest

from tests.support.upgrade import scripted_stack


@pytest.fixture
def stack(lab):
    return scripted_stack(lab, "lab")
