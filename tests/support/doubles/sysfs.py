"""Synthetic /sys, /proc and /dev trees, laid out as the kernel does. No figure comes from real hardware.

root = Sysroot(tmp_path / "root")
card = root.add_amd_card()
card.start_job(root.add_process(4242, user="ada"))
card.write("ras/umc_err_count", "ue: 1\\nce: 0")
"""

import contextlib
import os
import shutil
import struct
from pathlib import Path

GIB = 1 << 30
BOOT_ID = "0b007000-aaaa-4bbb-8ccc-000000000001"
_KFD = "sys/class/kfd/kfd"


def write(path: Path, content: object) -> None:
    """Replace a file in one step, so that a sampler never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
    draft.replace(path)


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def gpu_metrics(*, energy: int = 0, width: int = 16, speed: int = 160, throttle: int = 0) -> bytes:
    """Version 1.3 of the table, with every other field marked unavailable."""
    table = bytearray(b"\xff" * 120)
    struct.pack_into("<HBB", table, 0, len(table), 1, 3)
    struct.pack_into("<Q", table, 24, energy)
    struct.pack_into("<HH", table, 74, width, speed)
    struct.pack_into("<Q", table, 112, throttle)
    return bytes(table)


class PciDevice:
    def __init__(self, root: "Sysroot", path: Path, vendor: int, device: int, pci_class: int) -> None:
        self.root, self.path, self.id = root, path, path.name
        self._event = f"PCI_CLASS={pci_class:X}\nPCI_ID={vendor:04X}:{device:04X}\nPCI_SLOT_NAME={self.id}"
        self.write_all(
            {
                "vendor": f"{vendor:#06x}",
                "device": f"{device:#06x}",
                "class": f"{pci_class:#08x}",
                "revision": "0x02",
                "uevent": self._event,
                "power/runtime_status": "active",
                "current_link_width": 16,
                "max_link_width": 16,
                "current_link_speed": "16.0 GT/s PCIe",
                "max_link_speed": "16.0 GT/s PCIe",
            }
        )
        self.set_aer(0, 0, 0)
        link(root.path / "sys/bus/pci/devices" / self.id, path)

    def write(self, name: str, content: object) -> None:
        write(self.path / name, content)

    def write_all(self, files: dict[str, object]) -> None:
        for name, content in files.items():
            self.write(name, content)

    def remove(self, *names: str) -> None:
        for name in names:
            (self.path / name).unlink()

    def bind(self, driver: str | None) -> None:
        # sysfs numbers its entries in turn, where a disk would give the next link this one's inode.
        with contextlib.suppress(FileNotFoundError):
            bound = self.path / "driver"
            bound.rename(self.root.path / f".unbound-{bound.lstat().st_ino}")
        self.write("uevent", f"DRIVER={driver}\n{self._event}" if driver else self._event)
        if driver:
            folder = self.root.path / "sys/bus/pci/drivers" / driver
            link(folder / self.id, self.path)
            link(self.path / "driver", folder)

    def set_aer(self, correctable: int, nonfatal: int, fatal: int) -> None:
        self.write("aer_dev_correctable", f"RxErr {correctable}\nBadTLP 0\nTOTAL_ERR_COR {correctable}")
        self.write("aer_dev_nonfatal", f"CmpltTO {nonfatal}\nTOTAL_ERR_NONFATAL {nonfatal}")
        self.write("aer_dev_fatal", f"DLP {fatal}\nTOTAL_ERR_FATAL {fatal}")

    def suspend(self, suspended: bool = True) -> None:
        self.write("power/runtime_status", "suspended" if suspended else "active")

    def block(self, name: str) -> None:
        """Make reading a file wait, as inside a wedged driver, until `unblock`."""
        self.remove(name)
        os.mkfifo(self.path / name)

    def unblock(self, name: str, content: object) -> None:
        pipe = os.open(self.path / name, os.O_RDWR)
        self.write(name, content)
        os.close(pipe)

    def unplug(self) -> None:
        (self.root.path / "sys/bus/pci/devices" / self.id).unlink()
        shutil.rmtree(self.path)


class AmdCard(PciDevice):
    hwmon: str
    uuid: str
    render_node: str
    # KFD's node folders, one for each partition.
    nodes: list[Path]

    def start_job(self, pid: int, memory_bytes: int = GIB, *, queues: int = 1, partition: int = 0) -> None:
        gpu_id = (self.nodes[partition] / "gpu_id").read_text().strip()
        folder = self.root.open_kfd(pid)
        write(folder / f"vram_{gpu_id}", memory_bytes)
        for _ in range(queues):
            write(folder / "queues" / str(len(os.listdir(folder / "queues"))) / "gpuid", gpu_id)

    def stop_job(self, pid: int) -> None:
        gone = (self.root.path / _KFD / f"proc/{pid}").rename(self.root.path / f".ended-{pid}")
        shutil.rmtree(gone)

    def link_xgmi(self, *peers: "AmdCard") -> None:
        """Replace its XGMI links with one to each of `peers`."""
        node = self.nodes[0]
        shutil.rmtree(node / "io_links", ignore_errors=True)
        for number, (kind, end) in enumerate([(2, 0), *((11, peer.nodes[0].name) for peer in peers)]):
            properties = f"type {kind}\nnode_from {node.name}\nnode_to {end}\nweight 15\n"
            write(
                node / f"io_links/{number}/properties",
                properties + "min_bandwidth 0\nmax_bandwidth 0\nflags 1",
            )
        self.root.topology_changed()

    def repartition(self, partitions: int, first_id: int) -> None:
        """As from Linux 6.18, KFD gives each partition its own id, and the PCI device keeps the card's."""
        known = dict(line.split() for line in (self.nodes[0] / "properties").read_text().splitlines())
        model = int(known["device_id"]), int(known["gfx_target_version"])
        self._leave_kfd()
        self.nodes = [self.root._add_node(self, n, *model, first_id + n) for n in range(partitions)]
        self.link_xgmi()

    def bind(self, driver: str | None) -> None:
        super().bind(driver)
        if driver != "amdgpu":
            self._leave_kfd()

    def unplug(self) -> None:
        self._leave_kfd()
        super().unplug()

    def _leave_kfd(self) -> None:
        while self.nodes:
            shutil.rmtree(self.nodes.pop())
        self.root.topology_changed()


class Sysroot:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._amd_cards = self._nvidia_cards = self._nodes = self._generation = self._slots = 0
        self._uids: dict[str, int] = {}
        self.set_boot(BOOT_ID, uptime_seconds=86_400.5)
        self.write("proc/sys/kernel/osrelease", "6.8.0-51-generic")
        self.write("proc/stat", "cpu 1 1 1 1 1 1 1 1 1 1\nbtime 1700000000")
        PciDevice(self, path / "sys/devices/pci0000:00/0000:00:00.0", 0x1022, 0x1480, 0x060000)

    def write(self, name: str, content: object) -> None:
        write(self.path / name, content)

    def set_boot(self, boot_id: str = BOOT_ID, *, uptime_seconds: float) -> None:
        self.write("proc/sys/kernel/random/boot_id", boot_id)
        self.write("proc/uptime", f"{uptime_seconds:.2f} 12.34")

    def add_slot(self) -> PciDevice:
        self._slots += 1
        path = self.path / f"sys/devices/pci0000:00/0000:00:{self._slots:02x}.1"
        return PciDevice(self, path, 0x1022, 0x1483, 0x060400)

    def add_function(
        self, address: str, vendor: int, device: int, pci_class: int, under: PciDevice | None = None
    ) -> PciDevice:
        return PciDevice(self, (under or self.add_slot()).path / address, vendor, device, pci_class)

    def add_nvidia_card(
        self,
        address: str | None = None,
        *,
        driver: str | None = "nvidia",
        uuid: str | None = None,
        under: PciDevice | None = None,
    ) -> PciDevice:
        """By default at the address, and with the UUID, of the GPU that `NvmlStub.add_gpu` adds in turn."""
        n = self._nvidia_cards
        self._nvidia_cards += 1
        card = self.add_function(address or f"0000:{0x1A + n:02x}:00.0", 0x10DE, 0x20B2, 0x030200, under)
        card.bind(driver)
        card.set_aer(71 + n, 0, 0)
        if driver == "nvidia":
            uuid = uuid or f"GPU-5eed{n:04x}-1111-2222-3333-444455556666"
            self.write(
                f"proc/driver/nvidia/gpus/{card.id}/information",
                f"Model: \t\t NVIDIA A100-SXM4-80GB\nGPU UUID: \t {uuid}\n"
                f"Video BIOS: \t 92.00.36.00.{n:02x}\n"
                f"Bus Location: \t {card.id}\nDevice Minor: \t {n}\nGPU Excluded:\t No",
            )
            self.write("sys/module/nvidia/version", "550.54.15")
            for name in (f"nvidia{n}", "nvidiactl", "nvidia-uvm"):
                self.write(f"dev/{name}", b"")
        return card

    def add_amd_card(
        self,
        address: str | None = None,
        *,
        name: str = "AMD Instinct MI210",
        device_id: int = 0x740F,
        gfx_version: int = 90010,
        unique_id: int | None = None,
        partitions: int = 1,
        under: PciDevice | None = None,
    ) -> AmdCard:
        """An idle, healthy card whose figures all differ, from each other and from those of other cards."""
        n = self._amd_cards
        self._amd_cards += 1
        path = (under or self.add_slot()).path / (address or f"0000:{0x63 + n:02x}:00.0")
        card = AmdCard(self, path, 0x1002, device_id, 0x038000)
        unique_id = 0x0A11CE00000000A0 + n if unique_id is None else unique_id
        card.hwmon, card.uuid = f"hwmon/hwmon{n}", f"GPU-{unique_id:016x}"
        card.render_node = f"renderD{128 + self._nodes}"
        card.bind("amdgpu")
        card.write_all(_amd_files(n) | {"product_name": name, "unique_id": f"{unique_id:016x}"})
        card.write_all({f"{card.hwmon}/{key}": value for key, value in _hwmon_files(n).items()})
        card.set_aer(61 + n, 0, 0)
        link(path / card.hwmon / "device", path)
        link(self.path / "sys/class" / card.hwmon, path / card.hwmon)
        for node in (f"card{n}", card.render_node):
            link(path / "drm" / node / "device", path)
            link(self.path / "sys/class/drm" / node, path / "drm" / node)
        if n == 0:
            self._load_amdgpu()
        card.nodes = [
            self._add_node(card, each, device_id, gfx_version, unique_id) for each in range(partitions)
        ]
        card.link_xgmi()
        return card

    def add_process(
        self,
        pid: int,
        *,
        user: str = "ada",
        argv: tuple[str, ...] = ("python", "train.py"),
        slurm_job: int | None = None,
    ) -> int:
        uid = self._uids.setdefault(user, 61_000 + len(self._uids))
        self.write("etc/passwd", "\n".join(f"{who}:x:{id}:{id}::/:/bin/sh" for who, id in self._uids.items()))
        name = os.path.basename(argv[0])[:15]
        scope = f"system.slice/slurmstepd.scope/job_{slurm_job}/step_0" if slurm_job else "user.slice"
        self.write(f"proc/{pid}/stat", f"{pid} ({name}) S " + "1 " * 49)
        self.write(f"proc/{pid}/status", f"Name:\t{name}\nUid:" + f"\t{uid}" * 4)
        self.write(f"proc/{pid}/cmdline", b"".join(os.fsencode(word) + b"\0" for word in argv))
        self.write(f"proc/{pid}/cgroup", f"0::/{scope}")
        self.write(f"proc/{pid}/environ", b"HOME=/\0")
        return pid

    def show_real_process(self, pid: int) -> int:
        """Let the tree's /proc show a process that really runs, such as a worker."""
        (self.path / f"proc/{pid}").symlink_to(f"/proc/{pid}")
        return pid

    def open_kfd(self, pid: int) -> Path:
        """Register a process with every AMD GPU, as importing torch does, without using any."""
        folder = self.path / _KFD / f"proc/{pid}"
        if not folder.exists():
            draft = self.path / f".starting-{pid}"
            (draft / "queues").mkdir(parents=True)
            write(draft / "pasid", 32768 + pid % 1000)
            for gpu_id in self.path.glob(f"{_KFD}/topology/nodes/*/gpu_id"):
                if number := int(gpu_id.read_text()):
                    write(draft / f"vram_{number}", 0)
                    write(draft / f"sdma_{number}", 0)
                    write(draft / f"stats_{number}/cu_occupancy", 0)
            draft.rename(folder)
        return folder

    def topology_changed(self) -> None:
        self._generation += 1
        self.write(f"{_KFD}/topology/generation_id", self._generation)

    def _load_amdgpu(self) -> None:
        self.write("sys/module/amdgpu/initstate", "live")
        self.write("sys/module/amdgpu/version", "6.8.5")
        self.write("dev/kfd", b"")
        (self.path / _KFD / "proc").mkdir(parents=True)
        (self.path / _KFD / "topology/nodes/0/io_links").mkdir(parents=True)
        cpu = {
            "properties": "cpu_cores_count 64\nsimd_count 0\nlocation_id 0\ndomain 0",
            "gpu_id": 0,
            "name": "",
        }
        for name, content in cpu.items():
            self.write(f"{_KFD}/topology/nodes/0/{name}", content)

    def _add_node(self, card: AmdCard, partition: int, device_id: int, gfx: int, unique_id: int) -> Path:
        domain, bus, device, function = (int(part, 16) for part in card.id.replace(".", ":").split(":"))
        minor = 128 + self._nodes
        self._nodes += 1
        node = self.path / _KFD / f"topology/nodes/{self._nodes}"
        properties = {
            "cpu_cores_count": 0,
            "simd_count": 416,
            "simd_per_cu": 4,
            "array_count": 8,
            "simd_arrays_per_engine": 1,
            "cu_per_simd_array": 14,
            "gfx_target_version": gfx,
            "vendor_id": 0x1002,
            "device_id": device_id,
            "location_id": bus << 8 | device << 3 | function | partition,
            "domain": domain,
            "drm_render_minor": minor,
            "hive_id": 0,
            "unique_id": unique_id,
        }
        write(node / "gpu_id", 40_000 + self._nodes)
        write(node / "name", "ip discovery")
        write(node / "properties", "\n".join(f"{key} {value}" for key, value in properties.items()))
        self.write(f"dev/dri/renderD{minor}", b"")
        return node


def _amd_files(n: int) -> dict[str, object]:
    return {
        "vbios_version": f"113-D67301-0{60 + n}",
        "gpu_busy_percent": 1 + n % 2,
        "mem_busy_percent": 3 + n,
        "mem_info_vram_total": 64 * GIB,
        "mem_info_vram_used": (11 + n) << 20,
        "pp_dpm_sclk": f"0: 500Mhz\n1: {800 + n}Mhz *\n2: 1700Mhz",
        "pp_dpm_mclk": f"0: 400Mhz\n1: {1600 + n}Mhz *",
        "pcie_replay_count": 23 + n,
        "gpu_metrics": gpu_metrics(energy=(7000 + n) << 16),
        "ras/features": "feature mask: 0x5",
        "ras/umc_err_count": f"ue: 0\nce: {13 + n}\nde: 0",
        "ras/gfx_err_count": f"ue: 0\nce: {4 + n}",
        "ras/gpu_vram_bad_pages": "0x00001a2b : 0x00001000 : R\n0x00003c4d : 0x00001000 : R",
    }


def _hwmon_files(n: int) -> dict[str, object]:
    files: dict[str, object] = {
        "name": "amdgpu",
        "power1_average": (42 + n) * 1_000_000,
        "power1_cap": 300_000_000,
        "fan1_input": 1234 + n,
        "pwm1": 51 + n,
        "pwm1_max": 255,
        "freq1_input": (800 + n) * 1_000_000,
        "freq2_input": (1600 + n) * 1_000_000,
    }
    sensors = [("edge", 35, 100, 105), ("junction", 46, 101, 110), ("mem", 57, 94, 99)]
    for number, (name, now, slowdown, shutdown) in enumerate(sensors, 1):
        files[f"temp{number}_label"] = name
        files[f"temp{number}_input"] = (now + n) * 1000
        files[f"temp{number}_crit"] = slowdown * 1000
        files[f"temp{number}_emergency"] = shutdown * 1000
    return files
