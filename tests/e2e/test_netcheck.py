"""`netcheck` on five nodes in network namespaces, with real torch.distributed, torchrun and Slurm."""

import json
from concurrent.futures import ThreadPoolExecutor

import pynvml
import pytest

from tests.e2e.netcheck_job import Job, verdicts
from tests.e2e.nodes import Network
from tests.e2e.slurm_cluster import Nodes
from tests.support.doubles.infiniband import Adapter
from tests.support.lab import Lab, eventually
from tests.support.stack import peer_python


@pytest.fixture
def job(tmp_path):
    network = Network(5)
    try:
        network.start()
        yield Job(tmp_path, network)
    finally:
        network.stop()


@pytest.fixture(params=["torchrun", "slurm"])
def launch(request, job, tmp_path):
    """Run the job, check how its launcher ended, and return the report."""

    def under_torchrun(status, *options):
        report = job.under_torchrun(*options)
        assert report["succeeded"][0] == (status == 0), report
        return report

    def under_slurm(status, *options):
        report = job.under_slurm(cluster, *options)
        assert report["exit"] == status, report
        return report

    if request.param == "torchrun":
        yield under_torchrun
        return
    cluster = Nodes(
        tmp_path / "slurm", job.network, "NodeName=n[1-5]", "PartitionName=all Nodes=ALL Default=YES"
    )
    try:
        cluster.start()
        yield under_slurm
    finally:
        cluster.stop()


def test_a_sound_set_passes(launch):
    report = launch(0)
    assert [(node["host"], node["verdict"]) for node in report["nodes"]] == [
        (f"n{n}", "passed") for n in range(1, 6)
    ]
    assert {(pair["backend"], *pair["transports"]) for pair in report["pairs"]} == {("gloo", "TCP")}
    assert all(pair["bus_bytes_per_second"] > 0 for pair in report["pairs"])


def test_a_node_that_corrupts_one_sum_is_named(job, launch):
    job.pythons["n2"].plant("all_reduce", "flip_bit", dtype="int32")
    report = launch(2)
    assert verdicts(report) == {1: "failed"}
    assert "wrong sums with" in report["nodes"][1]["reason"]
    assert "the CPU, 1 of 2096896 sums were wrong; at 7" in report["nodes"][1]["findings"][0]["evidence"][0]


def test_a_node_that_hangs_is_named_and_spoils_only_its_own_pairs(job, launch):
    job.pythons["n4"].plant("allreduce_", "hang_deaf")
    report = launch(2, "--timeout=15s")
    assert verdicts(report) == {3: "failed"}
    assert all((pair["outcome"] == "hung") == (3 in pair["ranks"]) for pair in report["pairs"])


def test_a_node_with_a_slow_link_is_named(job, launch):
    job.network.limit("n1", "100mbit")
    report = launch(1)
    assert verdicts(report) == {0: "slow"}
    assert report["nodes"][0]["bus_bytes_per_second"] < 1.1 * 100e6 / 8


def test_a_node_that_never_starts_is_named(request, job, launch):
    job.never_start("n3")
    report = launch(2, "--wait=40s")
    assert verdicts(report) == {2: "failed"}
    # Only Slurm tells which host a rank was to run on.
    host = "n3" if "slurm" in request.node.name else None
    assert (report["nodes"][2]["host"], report["nodes"][2]["reason"]) == (host, "it never arrived")


def test_what_a_worker_prints_is_classified(job):
    said = "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory"
    job.pythons["n3"].plant("all_reduce", "abort", text=said)
    first, *others = job.by_hand(nodes=3)
    assert [(each.returncode, each.stdout) for each in others] == [(2, "")] * 2
    assert first.stdout.startswith("FAILED: 3 nodes, 1 failed, 2 passed")
    assert "WARNING memlock_limit (n3)" in first.stdout


def test_a_node_whose_cable_is_pulled_in_the_middle_is_named(job):
    began = job.pythons["n3"].plant("all_reduce", "hang")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job.by_hand, "--json", "--timeout=15s", "--wait=30s", nodes=3)
        eventually(lambda: began() or running.done(), "n3's all-reduce")
        job.network.unplug("n3")
    first, _, third = running.result()
    report = json.loads(first.stdout)
    assert (verdicts(report), report["nodes"][2]["reason"]) == ({2: "failed"}, "it stopped answering")
    assert "no longer answers" in third.stderr


def test_two_nodes_cannot_settle_which_is_bad(job):
    job.pythons["n2"].plant("all_reduce", "flip_bit", dtype="int32")
    first, _ = job.by_hand("--json", nodes=2)
    report = json.loads(first.stdout)
    assert (first.returncode, verdicts(report)) == (1, {0: "undetermined", 1: "undetermined"})
    assert "Two nodes cannot settle" in report["notes"][0]


def test_without_rank_0_the_others_say_so(job):
    [done] = job.by_hand("--wait=15s", nodes=2, ranks=[1])
    assert (done.returncode, done.stdout) == (2, "")
    assert "n2 (rank 1): rank 0 at n1:29400 never answered" in done.stderr


def test_it_runs_in_the_oldest_torch(job):
    done = job.by_hand(nodes=2, python=peer_python("torch-1.10"))
    assert [each.returncode for each in done] == [0, 0], done


@pytest.fixture
def gpu_nodes(job, tmp_path):
    """Three nodes, each with three stand-in GPUs of which the job has the last two."""
    labs = [Lab(tmp_path / name) for name in job.network.names[:3]]
    for rank, lab in enumerate(labs):
        lab.gpus = [lab.add_nvidia() for _ in range(3)]
        lab.wrapper = [*job.network.enter(job.network.names[rank]), "prlimit", "--memlock=65536"]
        lab.variables.pop("VIRTUAL_ENV", None)
        lab.variables |= {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "n1", "MASTER_PORT": "29400"}
        lab.variables |= {"CUDA_VISIBLE_DEVICES": "1,2", "GLOO_SOCKET_IFNAME": "eth0"}
    yield labs
    for lab in labs:
        lab.close()


def run_on(labs):
    started = [lab.start("netcheck", "--json", "--size=1", "--wait=5m") for lab in labs]
    outputs = [process.communicate(timeout=900) for process in started]
    eventually(lambda: not any(lab.processes() for lab in labs), "every process to end")
    return json.loads(outputs[0][0])


def test_it_uses_the_jobs_gpus_and_tells_of_a_fall_back_to_tcp(gpu_nodes):
    first, second, third = gpu_nodes
    Adapter(first.root, "mlx5_0")
    said = "n1:7:9 [0] NCCL INFO Channel 00/0 : 3[1] -> 0[0] [receive] via NET/Socket/0"
    mask = ",".join(gpu.uuid for gpu in first.gpus[1:])
    first.python.plant("init", "say", text=said, gpu=mask)
    first.gpus[0].start_job(first.root.add_process(4242))
    third.gpus[1].start_job(third.root.add_process(4242))

    report = run_on(gpu_nodes)
    assert verdicts(report) == {2: "undetermined"}
    assert report["nodes"][2]["reason"] == f"GPU {third.gpus[1].id} is in use by ada"
    assert report["nodes"][1]["gpus"] == [gpu.id for gpu in second.gpus[1:]]
    assert [(pair["backend"], pair["transports"]) for pair in report["pairs"]] == [("nccl", ["Socket"])]
    assert [[found["cause"] for found in node["findings"]] for node in report["nodes"]] == [
        ["network_fabric", "memlock_limit"],
        [],
        [],
    ]


def test_a_node_whose_gpus_do_not_open_fails_by_itself(gpu_nodes):
    _, second, third = gpu_nodes
    second.python.plant("init", "throw", text="CUDA error: Error 802: system not yet initialized")
    for gpu in third.gpus:
        gpu.card.bind(None)
    third.nvml.set(error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED, fault_in="nvmlInitWithFlags")

    report = run_on(gpu_nodes)
    assert verdicts(report) == {0: "undetermined", 1: "failed", 2: "failed"}
    causes = [[found["cause"] for found in node["findings"]][:1] for node in report["nodes"]]
    assert causes == [[], ["fabric_manager"], ["driver_not_loaded"]]
