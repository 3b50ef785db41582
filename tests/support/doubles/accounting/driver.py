"""A stub driver's accounts of real processes, and the vendors' tools that print them."""

import contextlib
import json
import os
import threading
from pathlib import Path

import psutil

from tests.support.doubles.sysfs import write

CONTEXT_BYTES = 300 << 20
_MIB = 1 << 20
_SHOW = '#!/bin/sh\ncd "$(dirname "$0")" && case "$1" in\n{}\n*) exit 2;;\nesac\n'


class AccountingDriver:
    """Lists each process that opens one of `gpus`, with its memory, until it ends."""

    def __init__(self, lab, gpus):
        self._lab, self._gpus = lab, gpus
        self._contexts, self._tools = lab.folder / "contexts", lab.folder / "tools"
        self._contexts.mkdir()
        self._held = {gpu: set() for gpu in gpus}
        self._stop = threading.Event()
        # Faults of the tool: the GPU that it reports another's memory on, and its error in temperatures.
        self.misbooked = {}
        self.celsius_off = 0
        variables = lab.python.variables
        variables["PYTHONPATH"] = f"{Path(__file__).parent}:{variables['PYTHONPATH']}"
        variables["TEST_CONTEXTS"] = str(self._contexts)
        lab.variables["PATH"] = f"{self._tools}:{lab.variables['PATH']}"

    def __enter__(self):
        self._print_tools()
        self._thread = threading.Thread(target=self._keep_accounts)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _keep_accounts(self):
        while not self._stop.wait(0.02):
            ended = [(gpu, pid) for gpu, pids in self._held.items() for pid in pids if not _is_alive(pid)]
            requests = list(self._contexts.iterdir())
            for gpu, pid in ended:
                self._held[gpu].remove(pid)
                # KFD has one folder for a process, however many GPUs it uses.
                with contextlib.suppress(FileNotFoundError):
                    gpu.stop_job(pid)
            for request in requests:
                pid, masks = request.name.split()
                self._open(int(pid), [gpu for gpu in self._gpus if gpu.uuid in masks.split(",")])
            if ended or requests:
                self._print_tools()
            for request in requests:
                request.unlink()

    def _open(self, pid, gpus):
        if not os.path.lexists(self._lab.root.path / f"proc/{pid}"):
            self._lab.root.show_real_process(pid)
        for gpu in gpus:
            if pid not in self._held[gpu]:
                self._held[gpu].add(pid)
                gpu.start_job(pid, CONTEXT_BYTES)

    def _used_mib(self, gpu):
        contexts = sum(
            len(pids) for owner, pids in self._held.items() if self.misbooked.get(owner, owner) is gpu
        )
        return 8 + contexts * CONTEXT_BYTES // _MIB

    def _print_tools(self):
        name, answers = self._nvidia_smi() if hasattr(self._gpus[0], "values") else self._amd_smi()
        for number, text in enumerate(answers.values()):
            write(self._tools / f"answer-{number}", text)
        if not (self._tools / name).exists():
            cases = "\n".join(f"{word}) cat answer-{number};;" for number, word in enumerate(answers))
            (self._tools / name).write_text(_SHOW.format(cases))
            (self._tools / name).chmod(0o755)

    def _nvidia_smi(self):
        cards, lines = [], []
        for gpu in self._gpus:
            values, address = gpu.values, f"0000{gpu.id.upper()}"
            lines.append(f"{address}, {self._used_mib(gpu)}")
            cards.append(
                f"""<gpu id="{address}"><uuid>{gpu.uuid}</uuid>
                <vbios_version>{values["vbios"]}</vbios_version>
                <fb_memory_usage><total>{values["memory_total"] // _MIB} MiB</total>
                <used>{self._used_mib(gpu)} MiB</used></fb_memory_usage>
                <utilization><gpu_util>{values["utilization"]} %</gpu_util></utilization>
                <temperature><gpu_temp>{values["celsius"] + self.celsius_off} C</gpu_temp>
                <gpu_temp_tlimit>N/A</gpu_temp_tlimit>
                <gpu_temp_slow_threshold>{values["limits_celsius"][1]} C</gpu_temp_slow_threshold>
                </temperature>
                <gpu_power_readings><average_power_draw>N/A</average_power_draw>
                <instant_power_draw>{values["milliwatts"] / 1000:.2f} W</instant_power_draw>
                </gpu_power_readings></gpu>"""
            )
        return "nvidia-smi", {
            "-q": f"<nvidia_smi_log>{''.join(cards)}</nvidia_smi_log>",
            "--query-gpu=pci.bus_id,memory.used": "\n".join(lines),
        }

    def _amd_smi(self):
        metrics = []
        for number, gpu in enumerate(self._gpus):
            celsius = int((gpu.path / gpu.hwmon / "temp2_input").read_text()) // 1000 + self.celsius_off
            metrics.append(
                {
                    "gpu": number,
                    "usage": "N/A",
                    "temperature": {"edge": "N/A", "hotspot": {"value": celsius, "unit": "C"}},
                    "mem_usage": {"used_vram": {"value": self._used_mib(gpu), "unit": "MB"}},
                }
            )
        listed = [{"gpu": number, "bdf": gpu.id} for number, gpu in enumerate(self._gpus)]
        return "amd-smi", {"list": json.dumps(listed), "metric": json.dumps({"gpu_data": metrics})}


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
