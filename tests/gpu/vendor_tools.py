"""The vendors' own tools, as controls that share no code with gpuwatchd.

Each gives figures by GPU id, in gpuwatchd's units, and leaves out what the tool does not know.
"""

import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

MIB = 1 << 20
_TIMEOUT_SECONDS = 120


class ToolError(Exception):
    pass


class _Tool:
    name: str

    def __init__(self, path):
        self._path = path

    def memory_used(self, gpus):
        """Called often while a probe runs."""
        return {id: found["memory used"] for id, found in self.figures().items() if "memory used" in found}

    def _run(self, options):
        # AMD's tools would show only the GPUs that these name.
        variables = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" not in name}
        done = subprocess.run(
            [self._path, *options.split()],
            env=variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
        if done.returncode:
            raise ToolError(f"`{self.name} {options}` failed: {(done.stderr or done.stdout).strip()}")
        return done.stdout

    def _json(self, options):
        text = self._run(options)
        # Warnings may come before it.
        start = re.search(r'^(\{\s*"|\[\s*\{)', text, re.MULTILINE)
        if start is None:
            raise ToolError(f"`{self.name} {options}` printed no JSON: {text.strip()}")
        return json.JSONDecoder().raw_decode(text, start.start())[0]


class NvidiaSmi(_Tool):
    name = "nvidia-smi"

    def figures(self):
        found = {}
        for card in ElementTree.fromstring(self._run("-q -x")).findall("gpu"):
            address = _address(card.get("id"))
            found[address] = self._card(card)
            for instance in card.findall("mig_devices/mig_device"):
                numbers = instance.findtext("gpu_instance_id"), instance.findtext("compute_instance_id")
                found[f"{address}-mig{numbers[0]}.{numbers[1]}"] = _known(self._memory(instance))
        return found

    def memory_used(self, gpus):
        if any(gpu["parent"] for gpu in gpus):
            return super().memory_used(gpus)
        # Far quicker, but without MIG instances.
        lines = self._run("--query-gpu=pci.bus_id,memory.used --format=csv,noheader,nounits").splitlines()
        rows = (line.split(",") for line in lines)
        return _known({_address(address): _number(used, MIB) for address, used in rows})

    def _card(self, card):
        def number(*paths, unit=1):
            values = (_number(card.findtext(path), unit) for path in paths)
            return next((value for value in values if value is not None), None)

        def power(*names):
            return number(
                *(f"{part}/{name}" for part in ("gpu_power_readings", "power_readings") for name in names)
            )

        return _known(
            {
                "uuid": card.findtext("uuid"),
                "vbios": card.findtext("vbios_version"),
                **self._memory(card),
                "utilisation": number("utilization/gpu_util", unit=0.01),
                "temperature gpu": number("temperature/gpu_temp"),
                "temperature mem": number("temperature/memory_temp"),
                "slowdown temperature": number("temperature/gpu_temp_slow_threshold")
                or self._slowdown_by_margin(number),
                "power": power("average_power_draw", "power_draw", "instant_power_draw"),
                "power cap": power("current_power_limit", "enforced_power_limit"),
                "PCIe lanes": number("pci/pci_gpu_link_info/link_widths/current_link_width"),
                "PCIe replays": number("pci/replay_counter"),
                "remapped rows": number("remapped_rows/remapped_row_unc"),
            }
        )

    @staticmethod
    def _memory(element):
        parts = ("total", "used")
        return {f"memory {part}": _number(element.findtext(f"fb_memory_usage/{part}"), MIB) for part in parts}

    @staticmethod
    def _slowdown_by_margin(number):
        names = ("gpu_temp", "gpu_temp_tlimit", "gpu_temp_slow_tlimit_threshold")
        now, margin, acts_at = terms = [number(f"temperature/{name}") for name in names]
        return None if None in terms else now + margin - acts_at


class AmdSmi(_Tool):
    name = "amd-smi"
    _addresses = None

    def figures(self):
        return self._metrics("--mem-usage --usage --power --temperature")

    def memory_used(self, gpus):
        return _known({id: found.get("memory used") for id, found in self._metrics("--mem-usage").items()})

    def _metrics(self, options):
        if self._addresses is None:
            self._addresses = {each["gpu"]: _address(each["bdf"]) for each in self._gpus("list")}
        return {self._addresses[each["gpu"]]: self._card(each) for each in self._gpus(f"metric {options}")}

    def _gpus(self, options):
        answer = self._json(f"{options} --json")
        # ROCm 7 wraps the list.
        return answer.get("gpu_data", [answer]) if isinstance(answer, dict) else answer

    @staticmethod
    def _card(card):
        def number(section, key, unit=1):
            value = card[section].get(key) if isinstance(card.get(section), dict) else None
            return _number(value["value"] if isinstance(value, dict) else value, unit)

        return _known(
            {
                # What it calls MB are MiB.
                "memory total": number("mem_usage", "total_vram", MIB),
                "memory used": number("mem_usage", "used_vram", MIB),
                "utilisation": number("usage", "gfx_activity", 0.01),
                "temperature edge": number("temperature", "edge"),
                "temperature junction": number("temperature", "hotspot"),
                "temperature mem": number("temperature", "mem"),
                # An MI250's second die gives zero.
                "power": number("power", "socket_power") or None,
            }
        )


class RocmSmi(_Tool):
    name = "rocm-smi"

    def figures(self):
        return self._cards("--showuse --showtemp --showpower --showmaxpower --showvbios --showreplaycount")

    def memory_used(self, gpus):
        return _known({id: found.get("memory used") for id, found in self._cards("").items()})

    def _cards(self, options):
        cards = self._json(f"--json --showbus --showmeminfo vram {options}").values()
        return {_address(card["PCI Bus"]): self._card(card) for card in cards if "PCI Bus" in card}

    @staticmethod
    def _card(card):
        sensors = {"edge": "edge", "junction": "junction", "mem": "memory"}
        keys = {
            "memory total": "VRAM Total Memory (B)",
            "memory used": "VRAM Total Used Memory (B)",
            **{
                f"temperature {ours}": f"Temperature (Sensor {theirs}) (C)"
                for ours, theirs in sensors.items()
            },
            "power cap": "Max Graphics Package Power (W)",
            "PCIe replays": "PCIe Replay Count",
        }
        watts = (
            _number(card.get(f"{kind} Graphics Package Power (W)")) for kind in ("Average", "Current Socket")
        )
        return _known(
            {
                "vbios": card.get("VBIOS version"),
                "utilisation": _number(card.get("GPU use (%)"), 0.01),
                "power": next(filter(None, watts), None),
                **{name: _number(card.get(key)) for name, key in keys.items()},
            }
        )


def find_tool(vendor):
    kinds = (NvidiaSmi,) if vendor == "nvidia" else (AmdSmi, RocmSmi)
    folders = f"{os.environ.get('PATH', '')}:{os.environ.get('ROCM_PATH', '/opt/rocm')}/bin"
    for kind in kinds:
        if path := shutil.which(kind.name, path=folders):
            return kind(path)
    raise ToolError(f"{' or '.join(kind.name for kind in kinds)} is needed as a witness; put it on the PATH")


def _address(text):
    domain, rest = text.strip().lower().split(":", 1)
    return f"{int(domain, 16):04x}:{rest}"


def _number(text, unit=1):
    match = re.match(r"\s*-?\d+(\.\d+)?", str(text))
    return float(match[0]) * unit if match else None


def _known(figures):
    return {name: value for name, value in figures.items() if value not in (None, "N/A")}
