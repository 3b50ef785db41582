from pathlib import Path

import msgspec
import pytest

from gpuwatchd.model.errors import UsageError
from gpuwatchd.upgrade.baselines.staging import FilesNotReady, StagedFiles
from gpuwatchd.upgrade.documents import read_snapshot

SAMPLE = Path(__file__).parents[2] / "integration/upgrade/snapshot-version-1.json"


def test_files_are_read_and_written_only_between_attempts(tmp_path):
    files, snapshot = StagedFiles(tmp_path), read_snapshot(SAMPLE)
    files.write(snapshot)
    with pytest.raises(FilesNotReady):
        files.require_ready()
    assert list(tmp_path.iterdir()) == []
    files.catch_up()
    name = files.write(snapshot)
    files.require_ready()

    for each in (name, "lost.json"):
        with pytest.raises(UsageError, match="not been read"):
            files.snapshot(each)
    files.catch_up()
    files.path_of(name).unlink()
    assert msgspec.json.encode(files.snapshot(name)) == msgspec.json.encode(snapshot)
    with pytest.raises(UsageError, match=r"lost\.json"):
        files.snapshot("lost.json")
    files.require_ready()
