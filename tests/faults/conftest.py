import contextlib

import pytest

pytest.register_assert_rewrite("tests.faults.rig")

from tests.faults.rig import Rig  # noqa: E402


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(Rig(tmp_path)) as made:
        yield made
