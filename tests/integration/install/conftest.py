import os

import pytest


@pytest.fixture
def services_folder(tmp_path):
    """Another user's state folder, which root works in with the harshest umask."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    folder = tmp_path / "state"
    folder.mkdir()
    os.chown(folder, 65534, 65534)
    umask = os.umask(0o777)
    yield folder
    os.umask(umask)
