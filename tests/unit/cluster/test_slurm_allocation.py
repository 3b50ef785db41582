"""From Slurm's numbers to PCI addresses."""

import pytest
from msgspec.structs import replace

from gpuwatchd.cluster.slurm.allocation import job_gpus
from gpuwatchd.cluster.slurm.gres import expand
from gpuwatchd.model.gpu import Gpu
from tests.support.doubles.sysfs import write

NVIDIA = [
    Gpu(id=f"0000:{0x1A + n:x}:00.0", vendor="nvidia", name="A100", index=n, uuid=f"GPU-{n}")
    for n in range(4)
]
ALL_FOUR = "Name=gpu File=/dev/nvidia[0-3]"


@pytest.fixture
def held(tmp_path):
    """The positions in `gpus` of those that a job holds, or None for all."""

    def look(numbers, gres, gpus=NVIDIA, minors=(0, 1, 2, 3), **variables):
        for gpu, minor in zip(gpus, minors, strict=False):
            write(tmp_path / f"proc/driver/nvidia/gpus/{gpu.id}/information", f"Device Minor: \t {minor}")
        if gres is not None:
            write(tmp_path / "gres.conf", gres)
        slurm = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "SLURMD_NODENAME": "gpu07"}
        variables = {"SLURM_JOB_GPUS": numbers, "CUDA_VISIBLE_DEVICES": numbers, **slurm, **variables}
        chosen = job_gpus(gpus, variables, tmp_path)
        return chosen and [gpus.index(gpu) for gpu in chosen]

    return look


@pytest.mark.parametrize(
    "gres",
    [
        ALL_FOUR,
        "AutoDetect=nvml",
        f"# Include other\nNodeName=gpu[01-06] Name=gpu File=/dev/nvidia0\nnodename=a,gpu[07-12] {ALL_FOUR}",
        f"{ALL_FOUR} \\\n Cores=0-7\nName=shard Count=8 File=/dev/nvidia2",
    ],
)
def test_where_every_order_agrees_a_job_holds_exactly_its_gpus(held, gres):
    assert held("1,3", gres) == [1, 3]


def test_device_files_out_of_bus_order_hold_both_candidates(held):
    assert held("0", ALL_FOUR, minors=(2, 3, 0, 1)) == [0, 2]
    assert held("0", "AutoDetect=nvml", minors=(2, 3, 0, 1)) == [0, 2]


def test_a_gpu_that_slurm_is_not_given_shifts_the_numbers(held):
    assert held("1", "Name=gpu File=/dev/nvidia[1-3]") == [1, 2]


def test_gres_conf_in_an_order_of_its_own(held):
    assert held("0", "Name=gpu File=/dev/nvidia[2-3]\nName=gpu File=/dev/nvidia[0-1]") == [0, 2]


def test_amd_goes_by_render_node_and_by_the_runtimes_order(held):
    cards = [
        replace(gpu, vendor="amd", render_node=f"renderD{128 + n}", index=(1, 0, 2, 3)[n])
        for n, gpu in enumerate(NVIDIA)
    ]
    assert held("2", "Name=gpu File=/dev/dri/renderD[128-131]", cards) == [2]
    assert held("0", "AutoDetect=rsmi", cards) == [0, 1]


def test_mig_instances_go_by_uuid_alone(held):
    card = replace(NVIDIA[0], state="partitioned")
    instances = [replace(card, id=f"{card.id}-{n}", parent=card.id, uuid=f"MIG-{n}") for n in (1, 2)]
    gpus = [card, *instances, NVIDIA[1]]
    assert held("1", "AutoDetect=nvml", gpus, CUDA_VISIBLE_DEVICES="MIG-2") == [2]
    assert held("1,2", "AutoDetect=nvml", gpus, CUDA_VISIBLE_DEVICES="MIG-2,2") is None
    assert held("1", "AutoDetect=nvml", gpus, CUDA_VISIBLE_DEVICES="MIG-9") is None


@pytest.mark.parametrize(
    ("numbers", "gres", "changes"),
    [
        ("4", ALL_FOUR, {}),
        ("0-1", ALL_FOUR, {}),
        ("0", None, {}),
        ("0", "", {}),
        ("0", "AutoDetect=nvml\nInclude more.conf", {}),
        ("0", "Name=gpu File=/dev/nvidia[0-7]", {}),
        ("0", "Name=gpu File=/dev/nvidia[3-x]", {}),
        ("0", "Name=gpu File=/dev/nvidia[0-99999999999]", {}),
        ("0", "Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia1", {}),
        ("0", ALL_FOUR, {"name": "T400"}),
        ("0", "AutoDetect=nvml", {"state": "lost"}),
    ],
)
def test_in_doubt_it_holds_them_all(held, numbers, gres, changes):
    assert held(numbers, gres, [*NVIDIA[:3], replace(NVIDIA[3], **changes)]) is None


def test_hostlists():
    assert expand("r[1-2]n[09-10],login") == ["r1n09", "r1n10", "r2n09", "r2n10", "login"]
    assert expand("/dev/nvidia[0,2-3]") == ["/dev/nvidia0", "/dev/nvidia2", "/dev/nvidia3"]
