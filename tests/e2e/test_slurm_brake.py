"""The brake, with a real Slurm controller and a dozen nodes that all have the same fault."""

import re

import pytest

from tests.e2e.nodes import SWITCH, Network
from tests.e2e.slurm_cluster import Nodes
from tests.support.lab import eventually

GPU_NODES = [f"n{number}" for number in range(1, 13)]


@pytest.fixture
def cluster(lab, scripted):
    """One daemon's verdict stands for that of every node. The nodes without GPUs have no slurmd."""
    network = Network(len(GPU_NODES))
    cluster = Nodes(
        lab.folder / "slurm",
        network,
        "NodeName=n[1-12] Gres=gpu:a100:1",
        "NodeName=c[1-20] NodeAddr=switch Port=17101-17120",
        "PartitionName=all Nodes=ALL Default=YES",
        "PartitionName=small Nodes=n[1-4] Hidden=YES",
    )
    try:
        network.start()
        (cluster.folder / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/null\n")
        cluster.start()
        lab.variables["SLURM_CONF"] = str(cluster.folder / "slurm.conf")
        lab.gpu = lab.add_nvidia()
        cluster.daemon = lab.daemon()
        cluster.daemon.until_health("healthy")
        lab.wrapper = network.enter(SWITCH)
        lab.log_xid(lab.gpu, 79)
        cluster.daemon.until_health("failed")
        yield cluster
    finally:
        cluster.stop()
        network.stop()


def drained(cluster):
    return set(re.findall(r"^(\S+) gpuwatchd", cluster.run("sinfo", "-haN", "--format=%N %E"), re.MULTILINE))


def check(lab, node, *options):
    return lab.json("slurm", "health-check", f"--node={node}", *options)


def test_past_a_quarter_of_the_gpu_nodes_it_drains_no_more_and_says_so(lab, cluster):
    daemon = cluster.daemon
    cluster.run("scontrol", "update", "nodename=n12", "state=drain", "reason=new disk")
    assert [check(lab, node)["action"] for node in ("n1", "n2")] == ["drain"] * 2
    assert "2 of the 4 GPU nodes of partition small" in check(lab, "n3", "--dry-run")["reason"]
    assert check(lab, "n5")["action"] == "drain"
    assert daemon.total("drain_withheld") == 0

    said = lab.run("slurm", "health-check", "--node=n6", "--quiet").stdout
    assert said.startswith("Not draining: the brake holds, as gpuwatchd already has 3 of the 12 GPU nodes")
    assert drained(cluster) == {"n1", "n2", "n5"}
    eventually(lambda: daemon.total("drain_withheld"), "the metric")
    assert "The host stays in service with its faults: the brake holds" in lab.run("status").stdout

    # An operator takes a node over, which makes room.
    cluster.run("scontrol", "update", "nodename=n5", "state=drain", "reason=ticket 7")
    assert check(lab, "n6")["action"] == "drain"
    eventually(lambda: not daemon.total("drain_withheld"), "the metric to fall")


def test_nodes_that_decide_at_the_same_moment_end_within_the_limit(lab, cluster):
    # Every node has counted before the first one drains, which is the worst that can happen.
    scontrol = lab.folder / "scontrol"
    scontrol.write_text(
        f'#!/bin/sh\ncase "$*" in *state=drain*)\n  touch {lab.folder}/counted-$2\n'
        f"  until [ $(ls {lab.folder} | grep -c ^counted-) = 8 ]; do sleep 0.1; done;;\n"
        'esac\nexec scontrol "$@"\n'
    )
    scontrol.chmod(0o755)
    started = [
        lab.start("slurm", "health-check", f"--node={node}", f"--scontrol={scontrol}")
        for node in GPU_NODES[4:]
    ]
    said = [process.communicate(timeout=200) for process in started]
    stayed = {node for node, (out, _) in zip(GPU_NODES[4:], said, strict=True) if out.startswith("Drained")}
    assert drained(cluster) == stayed, said
    assert len(stayed) <= 3
    assert sum(out.startswith("Not draining") for out, _ in said) == 8 - len(stayed), said
    # Any that stepped back too far go out at their next check.
    for node in GPU_NODES[4:]:
        check(lab, node)
    assert len(drained(cluster)) == 3


def test_a_node_that_was_cut_short_past_the_limit_steps_back_at_its_next_check(lab, cluster):
    cluster.run(
        "scontrol", "update", "nodename=n[5-9]", "state=drain", f"reason=gpuwatchd: gpu_lost on {lab.gpu.id}"
    )
    assert [check(lab, f"n{number}")["withheld"] for number in range(5, 10)] == [False] * 3 + [True] * 2
    assert drained(cluster) == {"n5", "n6", "n7"}
