"""Which GPUs are listed, and in what state."""

import shutil

import pytest

from tests.support.doubles import nvml as codes
from tests.support.doubles.sysfs import BOOT_ID
from tests.support.host import HANG_TIMEOUT, collector, eventually, gpu_of, states

# Reading it is refused even to root, as a KFD node outside the device cgroup is.
REFUSED = "/proc/sys/vm/drop_caches"


def test_a_machine_without_gpus_shows_no_sign_of_one_although_nvml_is_installed(root, watch):
    root.add_function("0000:02:00.0", 0x1A03, 0x2000, 0x030000)  # a BMC's display
    root.add_function("0000:03:00.1", 0x10DE, 0x1AEF, 0x040300)  # audio
    root.add_function("0000:04:00.0", 0x10DE, 0x1AF1, 0x068000)  # NVSwitch
    sample = watch().sample()
    assert (sample.gpus, sample.gpu_signs) == ((), ())
    assert [(status.name, status.success) for status in sample.collectors] == [("sampler", True)]
    assert (sample.boot_id, sample.uptime_seconds) == (BOOT_ID, 86_400.5)
    assert sample.kernel_release == "6.8.0-51-generic"


def test_both_vendors_are_identified(root, nvml, watch):
    amd, _, nvidia = root.add_amd_card(), root.add_nvidia_card(), nvml.add_gpu()
    sample = watch().sample()
    assert [
        (
            gpu.id,
            gpu.vendor,
            gpu.name,
            gpu.state,
            gpu.arch,
            gpu.driver,
            gpu.vbios,
            gpu.index,
            gpu.pci_device_id,
        )
        for gpu in sample.gpus
    ] == [
        (
            nvidia.id,
            "nvidia",
            "NVIDIA A100-SXM4-80GB",
            "ready",
            "sm_80",
            "550.54.15",
            "92.00.36.00.00",
            0,
            0x20B2,
        ),
        (amd.id, "amd", "AMD Instinct MI210", "ready", "gfx90a", "6.8.5", "113-D67301-060", 0, 0x740F),
    ]
    assert [(gpu.uuid, gpu.selector) for gpu in sample.gpus] == [(nvidia.uuid,) * 2, (amd.uuid,) * 2]
    assert (sample.gpus[1].pci_revision, sample.gpus[1].render_node) == (2, "renderD128")
    assert sample.cuda_version == "12.4"


def test_nvml_alone_lists_gpus(nvml, watch, tmp_path):
    nvml.add_gpu("0001:CB:00.0")
    assert states(watch(tmp_path / "nothing").sample()) == {"0001:cb:00.0": "ready"}


def test_a_bridge_stands_for_a_gpu_only_if_it_leads_to_no_other(root, watch):
    slot = root.add_slot()
    ports = [root.add_function(f"0000:10:0{n}.0", 0x1000, 0xC010, 0x060400, slot) for n in range(2)]
    first, second = (root.add_amd_card(under=port) for port in ports)
    assert watch().sample().pci_paths == {
        first.id: first.id,
        ports[0].id: first.id,
        second.id: second.id,
        ports[1].id: second.id,
    }


@pytest.mark.parametrize(
    ("driver", "state"),
    [(None, "no_driver"), *((name, "unmanaged") for name in ("vfio-pci", "pci-stub", "nouveau", "radeon"))],
)
def test_a_card_without_its_compute_driver(root, watch, driver, state):
    root.add_amd_card().bind(driver)
    root.add_nvidia_card(driver=driver)
    sample = watch().sample()
    assert [gpu.state for gpu in sample.gpus] == [state, state]
    assert sample.readings == {}


def test_an_unbound_card_kept_for_a_virtual_machine_is_no_fault(root, watch):
    card = root.add_nvidia_card(driver=None)
    card.write("driver_override", "vfio-pci")
    assert states(watch().sample()) == {card.id: "unmanaged"}


def test_an_integrated_gpu_is_managed_only_when_it_is_the_only_one(root, watch):
    integrated = root.add_amd_card(device_id=0x164E, gfx_version=100306)
    monitor = watch()
    assert states(monitor.sample()) == {integrated.id: "ready"}
    discrete = root.add_amd_card()
    assert states(monitor.sample()) == {integrated.id: "unmanaged", discrete.id: "ready"}


def test_excluded_gpus_are_listed_but_not_read(root, nvml, watch):
    by_uuid, kept = root.add_amd_card(), root.add_amd_card()
    by_uuid.block("gpu_busy_percent")
    root.add_nvidia_card(), root.add_nvidia_card()
    by_id, with_mig = nvml.add_gpu(hang=True), nvml.add_gpu()
    with_mig.add_mig_instance()
    sample = watch(exclude=[by_uuid.uuid.upper(), by_id.id.upper(), with_mig.uuid.lower()]).sample()
    assert states(sample) == dict.fromkeys([by_uuid.id, by_id.id, with_mig.id], "unmanaged") | {
        kept.id: "ready"
    }
    assert list(sample.readings) == list(sample.processes) == [kept.id]
    assert all(status.success for status in sample.collectors)


def test_amd_gpus_without_a_usable_id_are_selected_by_their_place_in_kfd(root, watch):
    root.add_amd_card("0000:83:00.0", unique_id=7)
    root.add_amd_card("0000:43:00.0", unique_id=7)
    root.add_amd_card("0000:03:00.0", unique_id=0)
    assert [(gpu.id, gpu.uuid, gpu.selector) for gpu in watch().sample().gpus] == [
        ("0000:03:00.0", None, "2"),
        ("0000:43:00.0", None, "1"),
        ("0000:83:00.0", None, "0"),
    ]


def test_mi300_partitions_are_listed_under_their_card(root, watch):
    card = root.add_amd_card(partitions=2, gfx_version=90402)
    sample = watch().sample()
    assert [
        (gpu.id, gpu.state, gpu.parent, gpu.uuid, gpu.selector, gpu.render_node) for gpu in sample.gpus
    ] == [
        (card.id, "partitioned", None, card.uuid, None, "renderD128"),
        (f"{card.id}-p0", "ready", card.id, None, "0", "renderD128"),
        (f"{card.id}-p1", "ready", card.id, None, "1", "renderD129"),
    ]
    assert list(sample.readings) == [card.id]


def test_mig_instances_are_listed_under_their_card(nvml, watch):
    card = nvml.add_gpu()
    first, second = card.add_mig_instance(), card.add_mig_instance()
    sample = watch().sample()
    assert [(gpu.id, gpu.state, gpu.parent, gpu.selector) for gpu in sample.gpus] == [
        (card.id, "partitioned", None, None),
        (first.id, "ready", card.id, first.uuid),
        (second.id, "ready", card.id, second.uuid),
    ]
    assert sample.readings[second.id].memory_used_bytes == 2 << 20
    assert sample.readings[card.id].utilization_ratio is None


def refuse(card):
    (card.nodes[0] / "properties").unlink()
    (card.nodes[0] / "properties").symlink_to(REFUSED)


def remove_render_node(card):
    (card.root.path / "dev/dri" / card.render_node).unlink()


@pytest.mark.parametrize("withhold", [refuse, remove_render_node])
def test_an_amd_gpu_withheld_from_a_container_is_no_fault(root, watch, withhold):
    other, ours = root.add_amd_card(), root.add_amd_card(unique_id=0)
    withhold(other)
    sample = watch().sample()
    assert states(sample) == {other.id: "unmanaged", ours.id: "ready"}
    assert gpu_of(sample, ours.id).selector == "0"


def test_being_given_no_gpu_at_all_is_a_matter_of_permission(root, nvml, watch):
    refuse(root.add_amd_card())
    root.add_nvidia_card()
    (root.path / "dev/nvidia0").unlink()
    assert [gpu.state for gpu in watch().sample().gpus] == ["no_permission", "no_permission"]


@pytest.mark.parametrize("hidden", ["dev/nvidia1", "proc/driver/nvidia/gpus/0000:1b:00.0/information"])
def test_an_nvidia_gpu_withheld_from_a_container_is_no_fault(root, nvml, watch, hidden):
    ours, other = root.add_nvidia_card(), root.add_nvidia_card(uuid="GPU-????????-????")
    nvml.add_gpu()
    (root.path / hidden).unlink()
    assert states(watch().sample()) == {ours.id: "ready", other.id: "unmanaged"}


@pytest.mark.parametrize(("uuid", "state"), [("GPU-????????-????", "init_failed"), (None, "unreadable")])
def test_a_card_that_nvml_leaves_out_has_failed_only_if_the_driver_shows_it(root, nvml, watch, uuid, state):
    good, missing = root.add_nvidia_card(), root.add_nvidia_card(uuid=uuid)
    nvml.add_gpu()
    assert states(watch().sample()) == {good.id: "ready", missing.id: state}


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (codes.VERSION_MISMATCH, "driver_mismatch"),
        (codes.NO_PERMISSION, "no_permission"),
        (codes.DRIVER_NOT_LOADED, "unreadable"),
        (codes.UNKNOWN, "unreadable"),
    ],
)
def test_bound_cards_when_nvml_will_not_open(root, nvml, watch, error, state):
    card = root.add_nvidia_card()
    nvml.set(error=error)
    sample = watch().sample()
    assert states(sample) == {card.id: state}
    assert f"NVML error {error}" in sample.gpus[0].state_reason
    assert not collector(sample, "nvml").success


def test_without_the_library_the_kernel_module_names_the_card(root, nvml, watch):
    root.add_nvidia_card()
    uuid = nvml.add_gpu().uuid
    (nvml.folder / "libnvidia-ml.so.1").write_text("not a library")
    (gpu,) = watch().sample().gpus
    assert (gpu.state, gpu.name, gpu.uuid, gpu.driver) == (
        "unreadable",
        "NVIDIA A100-SXM4-80GB",
        uuid,
        "550.54.15",
    )


@pytest.mark.parametrize("fault", [{"error": codes.VERSION_MISMATCH}, {"hang": True}, {"crash": True}])
def test_a_failing_nvml_and_no_bus_is_a_sign_of_gpus(nvml, watch, tmp_path, fault):
    nvml.add_gpu()
    nvml.set(**fault)
    sample = watch(tmp_path / "nothing", timeout=HANG_TIMEOUT).sample()
    assert sample.gpus == ()
    assert sample.gpu_signs


def test_an_nvml_that_never_opens_is_called_hung_only_after_a_long_wait(root, nvml, watch):
    card = root.add_nvidia_card()
    nvml.set(hang=True)
    assert states(watch(timeout=HANG_TIMEOUT).sample()) == {card.id: "unreadable"}
    eventually(watch(timeout=0.05).sample, lambda sample: states(sample) == {card.id: "hung"})


def test_a_drm_card_is_found_without_the_bus_or_kfd(root, watch):
    card = root.add_amd_card()
    card.remove("driver", "vendor", "device", "class")
    shutil.rmtree(root.path / "sys/bus")
    shutil.rmtree(root.path / "sys/class/kfd")
    (gpu,) = watch().sample().gpus
    assert (gpu.id, gpu.state, gpu.uuid, gpu.selector) == (card.id, "ready", card.uuid, None)
    assert (gpu.pci_device_id, gpu.render_node) == (0x740F, "renderD128")


def test_text_from_a_device_stays_text(root, nvml, watch):
    root.add_amd_card().write("product_name", b"\x1b[2JMI\xff210\nline" + b"x" * 500)
    nvml.add_gpu(name="A\udcff100\x1b[31m\x07")
    nvidia, amd = watch().sample().gpus
    assert nvidia.name == "A\ufffd100"
    assert amd.name.startswith("MI\ufffd210 line")
    assert len(amd.name) <= 128
