import contextlib

import pytest

pytest.register_assert_rewrite("tests.support.lab")

from tests.support.faults import quick_level_lab  # noqa: E402
from tests.support.lab import Lab  # noqa: E402

pytest_plugins = ["tests.support.line_coverage"]


@pytest.fixture
def lab(tmp_path):
    with contextlib.closing(Lab(tmp_path)) as made:
        yield made


@pytest.fixture
def scripted(lab):
    """Gives `lab` scripted workers, for a test that is not about torch."""
    return lab.script_workers()


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(quick_level_lab(tmp_path)) as made:
        yield made
