"""A stub AMD SMI library under the real pyrsmi."""

import os
import shutil
from pathlib import Path

from tests.support.doubles.c_library import compiled, write_state

# pyrsmi asks a shell to `cat` the real /sys/module/amdgpu/initstate, whatever our sysroot is.
_CAT = """#!/bin/sh
[ "$1" = /sys/module/amdgpu/initstate ] && echo live || exec {} "$@"
"""


class AmdSmiStub:
    """Its figures differ from those of `Sysroot`'s cards, so a test can tell which source gave a reading.

    `set` and `add_gpu` take the same faults as the stub NVML.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._values: dict = {}
        self._gpus: list[dict] = []
        for name in ("lib", "bin"):
            (folder / name).mkdir(parents=True)
        shutil.copy(compiled("amd_smi_stub.c", "libamd_smi.so"), folder / "lib")
        (folder / "bin/cat").write_text(_CAT.format(shutil.which("cat")))
        (folder / "bin/cat").chmod(0o755)
        self.set()

    @property
    def environment(self) -> dict[str, str]:
        return {
            "ROCM_PATH": str(self.folder),
            "AMD_SMI_STUB_STATE": str(self.folder / "state"),
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
        }

    def add_gpu(self, address: str, **overrides) -> None:
        n = len(self._gpus)
        values = {
            "pci": [int(part, 16) for part in address.replace(".", ":").split(":")],
            "name": f"Instinct from SMI {n}",
            "activity": [81 + n, 71 + n],
            "memory_used": 900_000 + n,
            "memory_total": 8_000_000 + n,
            "watts": 151 + n,
            "route": [1, 2],  # hops, XGMI
        }
        self._gpus.append(values | overrides)
        self.set()

    def set(self, **values) -> None:
        self._values.update(values)
        owners = {"library": {"count": len(self._gpus), **self._values}}
        owners |= {f"gpu{index}": gpu for index, gpu in enumerate(self._gpus)}
        write_state(self.folder / "state", owners)

    def was_called(self) -> bool:
        """Needs `set(log=True)`."""
        return (self.folder / "state.calls").exists()
