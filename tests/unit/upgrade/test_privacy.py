"""What must stay out of a snapshot, and what root must not be led to read."""

import os

import pytest

from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.probing.pinning import visibility_variables
from gpuwatchd.upgrade.baselines.files import BaselineFiles
from gpuwatchd.upgrade.documents import encode_snapshot
from gpuwatchd.upgrade.snapshot_store import SnapshotStore
from gpuwatchd.upgrade.stacks import environment_stack
from tests.support.upgrade import snapshot

_NOBODY = 65534


@pytest.mark.parametrize(
    "words",
    [
        ["-e", "HF_TOKEN=hunter2"],
        ["--env=WANDB=hunter2"],
        ["-e", "https_proxy=http://me:hunter2@proxy"],
        ["--docker-password", "hunter2"],
        ["--api-key=hunter2"],
        ["sh", "-c", "login --token hunter2 && python"],
    ],
)
def test_a_command_is_recorded_without_its_secrets(words):
    argv = ("docker", "run", "--gpus=all", *words, "torch:2.6", "python")
    recorded = environment_stack(Environment(name="lab", kind="command", argv=argv), None)["interpreter"]
    assert "hunter2" not in recorded
    assert (recorded.startswith("docker run --gpus=all"), recorded.endswith("torch:2.6 python")) == (
        True,
        True,
    )


def test_a_pipe_in_the_state_folder_is_not_waited_for(tmp_path):
    for folder, read in (
        ("snapshots", SnapshotStore(tmp_path).read),
        ("baselines", BaselineFiles(tmp_path).comparison),
    ):
        (tmp_path / folder).mkdir()
        os.mkfifo(tmp_path / folder / "a.json")
        with pytest.raises(UsageError, match="not a plain file"):
            read("a" if folder == "snapshots" else "a.json")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a state folder of another user")
@pytest.mark.parametrize("linked", ["snapshots", "snapshots/a.json"])
def test_root_follows_no_link_in_the_services_folder(tmp_path, linked):
    private, state = tmp_path / "private", tmp_path / "state"
    (private / "snapshots").mkdir(parents=True)
    (private / "snapshots/a.json").write_bytes(encode_snapshot(snapshot()))
    (state / linked).parent.mkdir(parents=True)
    (state / linked).symlink_to(private / linked)
    snapshot_store = SnapshotStore(state)
    assert snapshot_store.read("a") == snapshot()
    os.chown(state, _NOBODY, _NOBODY)
    with pytest.raises(UsageError, match="cannot read"):
        snapshot_store.read("a")
    assert not snapshot_store.is_own("a")


def test_only_variables_that_decide_a_gpus_work_are_recorded(monkeypatch):
    from gpuwatchd.worker.components import components

    kept = {"HSA_DISABLE_CACHE": "1", "NCCL_P2P_DISABLE": "1"}
    left_out = {
        "NVIDIA_API_KEY": "hunter2",
        "TORCH_MIRROR": "https://mirror/simple?signature=hunter2",
        "CUDA_CACHE_PATH": "/tmp/a",
        "NCCL_DEBUG_FILE": "/tmp/log.4242",
        "EDITOR": "vi",
        # An AMD worker has what an NVIDIA one beside it lacks, which must not pass for a change of stack.
        **dict.fromkeys(visibility_variables(Gpu(id="0", vendor="amd", name="MI210")), "1"),
    }
    for name, value in (kept | left_out).items():
        monkeypatch.setenv(name, value)
    recorded = components()
    assert {name for name in kept | left_out if f"variable.{name}" in recorded} == set(kept)
