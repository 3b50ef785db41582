"""A third vendor, added to a copy of the package as one folder and seen through the real command."""

import json
import shutil
import subprocess
import sys

import pytest

from gpuwatchd.host.vendors import UnknownVendorError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.probing import messages
from gpuwatchd.probing.pinning import visibility_variables
from tests.support.lab import ONLY_CROSS_ENTROPY, REPOSITORY, causes, finding, healths

TOY_PCI_ID = 0x70F0

TOY_VENDOR = f"""
from msgspec.structs import replace

from gpuwatchd.host.attributes import read_int, read_label
from gpuwatchd.host.inventory import gpu_on_bus, in_state
from gpuwatchd.host.protocol import Source, SamplerReport
from gpuwatchd.host.sampler.calls import Calls
from gpuwatchd.host.vendors import DeviceNodes, GpuVendor, TorchBackend, Visibility
from gpuwatchd.model.activity import Activity
from gpuwatchd.model.telemetry import Readings


class ToySource(Source):
    def __init__(self):
        self.calls = Calls()

    def sample(self, request):
        sampled = SamplerReport()
        for card in request.bus.gpus:
            if card.driver == VENDOR.driver:
                gpu = in_state(gpu_on_bus(card), "ready", "")
                sampled.gpus.append(replace(gpu, selector=read_label(card.path + "/serial")))
                sampled.readings[gpu.id] = Readings(power_watts=read_int(card.path + "/watts"))
        return sampled

    def activity(self, request):
        return Activity(processes=(), utilization_ratio=0.0)


class Toy(GpuVendor):
    name = "toy"
    pci_id = {TOY_PCI_ID}
    driver = "toydrv"
    nodes = DeviceNodes(patterns=("/dev/toy/control",), shared=("/dev/toy/control",))
    visibility = Visibility(variable="TOY_CARDS")
    # torch accepts only the device types that it was compiled with, so the toy borrows the CPU's.
    torch = TorchBackend(name="ToyKit", version_attribute="toykit", device_type="cpu")

    def open_source(self, sysroot):
        return ToySource()


VENDOR = Toy()
"""

# Makes a CPU build of torch the toy's. Its runtime lists the cards in TOY_CARDS, or all when that is unset.
TOY_TORCH = """
import json, os, types
import torch

buses = json.loads(os.environ["TOY_BUSES"])


def visible():
    return os.environ["TOY_CARDS"].split(",") if "TOY_CARDS" in os.environ else list(buses)


def init():
    with open(os.environ["TOY_LOG"], "a") as log:
        masks = {k: v for k, v in os.environ.items() if k == "TOY_CARDS" or "VISIBLE_DEVICES" in k}
        print(json.dumps(masks), file=log)


torch.version.toykit, torch.version.cuda, torch.version.hip = "1.2", None, None
torch.cpu.init = init
torch.cpu.device_count = lambda: len(visible())
torch.cpu.get_device_properties = lambda n: types.SimpleNamespace(name="Toy", pci_bus_id=buses[visible()[n]])
for name in ("empty_cache", "reset_peak_memory_stats", "max_memory_allocated", "memory_allocated"):
    setattr(torch.cpu, name, lambda *_: 0)
torch.cpu.memory_reserved = lambda *_: 0
torch.cpu.max_memory_reserved = lambda *_: 0
"""


@pytest.fixture
def toy_folder(lab):
    """The toy's folder, in a copy of the package that the lab's commands then run."""
    package = lab.folder / "release/gpuwatchd"
    shutil.copytree(REPOSITORY / "gpuwatchd", package)
    folder = package / "host/toy"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "vendor.py").write_text(TOY_VENDOR)
    lab.variables["PYTHONPATH"] = str(package.parent)
    lab.settings["silence"] = list(ONLY_CROSS_ENTROPY)
    return folder


def add_toy_card(lab, bus, serial, watts):
    card = lab.root.add_function(f"0000:{bus:02x}:00.0", TOY_PCI_ID, 0x0001, 0x120000)
    card.bind("toydrv")
    card.write_all({"serial": serial, "watts": watts})
    return card


def test_its_card_is_found_read_and_probed_by_a_worker_that_its_own_variable_pins(lab, toy_folder):
    add_toy_card(lab, 0x41, "first", 31)
    card = add_toy_card(lab, 0x42, "second", 32)
    site, log = lab.folder / "toy-torch", lab.folder / "opened"
    site.mkdir()
    (site / "sitecustomize.py").write_text(TOY_TORCH)
    buses = json.dumps({"first": 0x41, "second": 0x42})
    lab.settings["environment"][0]["env"] = {"PYTHONPATH": str(site), "TOY_BUSES": buses, "TOY_LOG": str(log)}

    status = lab.check("--gpu", card.id)

    gpu = next(each for each in status["gpus"] if each["id"] == card.id)
    assert (gpu["vendor"], gpu["readings"]["power_watts"]) == ("toy", 32)
    assert [json.loads(line) for line in log.read_text().splitlines()] == [{"TOY_CARDS": "second"}]
    assert gpu["identity_confirmed"] is True
    assert (status["exit"], healths(status)[card.id], causes(status)) == (0, "healthy", set())
    assert status["environments"][0]["runtime"] == "toy 1.2"


def test_the_stack_checks_give_it_no_other_vendors_advice(lab, toy_folder):
    add_toy_card(lab, 0x41, "first", 31)
    status = lab.check()
    found = finding(status, "wrong_torch_build")
    assert "ToyKit" in json.dumps(found)
    assert not any(word in json.dumps(status["findings"]) for word in ("whl/cu", "whl/rocm", "nvidia"))


def test_a_vendor_that_leaves_out_its_visibility_variable_is_refused(lab, toy_folder):
    (toy_folder / "vendor.py").write_text(TOY_VENDOR.replace("    visibility = ", "    # "))
    done = lab.run("check")
    assert done.returncode != 0
    assert "gpuwatchd/host/toy lacks visibility" in done.stderr


def test_a_gpu_of_an_unknown_vendor_gets_no_unpinned_worker():
    with pytest.raises(UnknownVendorError, match="toy"):
        visibility_variables(Gpu(id="0000:41:00.0", vendor="toy", name="Toy", selector="first"))


@pytest.mark.parametrize(("vendor", "accepted"), [("amd", True), ("cpu", True), ("toy", False)])
def test_a_worker_cannot_claim_an_unknown_vendor(vendor, accepted):
    facts = {"executable": "python", "python": "3.11.0", "torch": "2.6.0", "vendor": vendor}
    assert bool(messages.decode(json.dumps({"kind": "facts", "facts": facts}).encode())) == accepted


def test_describing_the_vendors_loads_none_of_their_readers():
    code = "import sys, gpuwatchd.host.vendors as v; v.all_vendors(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gpuwatchd.host.nvidia.vendor" in loaded
    assert not [name for name in loaded if name.endswith(".source") or name in ("pynvml", "pyrsmi")]
