"""Two real daemons that between them export all that the rules and panels read."""

from tests.support.doubles.infiniband import Adapter
from tests.support.lab import HSA_EXCEPTION, eventually
from tests.support.upgrade import scripted_stack

AMD, NVIDIA = "0000:63:00.0", "0000:1a:00.0"


def _start_job(lab, gpu, daemon):
    gpu.start_job(lab.root.add_process(4242))
    eventually(lambda: daemon.series("gpu_user_memory_bytes"), "the job")


def upgraded_nvidia_host(lab):
    """Its new driver is slower and breaks a case. The workers are doubles, since a baseline takes many."""
    gpu, stack = lab.add_nvidia(), scripted_stack(lab, "lab")
    Adapter(lab.root, "mlx5_0")
    stack.set(top=3)
    lab.configure("probes", interval="1s", full_interval="1s")
    first = lab.daemon()
    eventually(lambda: first.series("baseline_timestamp_seconds"), "a baseline")
    first.stop()

    lab.configure("probes", full_interval="1h")
    lab.nvml.set(driver="570.10")
    stack.set(slow={"": 1.25}, broken={"attention/default-padded-fp16": HSA_EXCEPTION})
    daemon = lab.daemon()
    eventually(lambda: daemon.total("comparison_verdict", verdict="regressed"), "the comparison")
    _start_job(lab, gpu, daemon)
    daemon.until(lambda status: status["gpus"][0]["waiting"])
    return daemon


def healthy_amd_host(lab):
    """With real torch on a stand-in GPU, for `cross_entropy`, `transfer` and one throughput case."""
    gpu = lab.add_amd()
    Adapter(lab.root, "mlx5_0", link_layer="Ethernet")
    left_out = (
        "attention",
        "gemm/exact*",
        "gemm/random*",
        "gemm/throughput-*16",
        "transfer/to_host*",
        "transfer/*pinned*",
    )
    lab.settings["silence"] = [{"case": case, "reason": "slow without a GPU"} for case in left_out]
    lab.configure("probes", full=False)
    copied = lab.run("check", "--probe", "transfer")
    assert copied.returncode == 0, copied.stdout + copied.stderr
    daemon = lab.daemon()
    daemon.until_health("healthy")
    _start_job(lab, gpu, daemon)
    return daemon
