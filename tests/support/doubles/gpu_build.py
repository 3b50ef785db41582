"""Makes a CPU build of torch describe itself as a ROCm or CUDA build. It computes nothing on a GPU.

variables = gpu_build(tmp_path, hip="6.2.41133", architectures="gfx90a", devices=2)
"""

import json
from pathlib import Path

_SITECUSTOMIZE = """
import ctypes, json, os, time, warnings
import torch

folder = os.path.dirname(__file__)
with open(os.path.join(folder, "build.json")) as file:
    build = json.load(file)


def count():
    open(os.path.join(folder, "runtime-started"), "w").close()
    if build["devices"] == "abort":
        os.abort()
    if build["devices"] == "hang":
        time.sleep(3600)
    if build["complaint"]:
        warnings.warn(build["complaint"])
    return build["devices"]


def create_context():
    open(os.path.join(folder, "context-created"), "w").close()


torch.version.hip, torch.version.cuda = build["hip"], build["cuda"]
torch._C._cuda_getArchFlags = lambda: build["architectures"]
torch._C._cuda_getDeviceCount = count
torch._C._cuda_init = torch.cuda._lazy_init = create_context
if build["installed_in"]:
    torch.__file__ = os.path.join(build["installed_in"], "__init__.py")
for library in build["libraries"]:
    ctypes.CDLL(library)
"""


def gpu_build(
    folder: Path,
    *,
    hip: str | None = None,
    cuda: str | None = None,
    architectures: str = "",
    devices: int | str = 1,
    complaint: str = "",
    libraries: tuple[Path, ...] = (),
    installed_in: Path | None = None,
) -> dict[str, str]:
    """Return the environment's variables. `devices` may be "abort" or "hang".

    The files runtime-started and context-created appear in `folder` when torch is made to do either.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    build = {"hip": hip, "cuda": cuda, "architectures": architectures, "devices": devices}
    build |= {"complaint": complaint, "libraries": list(map(str, libraries))}
    build["installed_in"] = installed_in and str(installed_in)
    (folder / "build.json").write_text(json.dumps(build))
    return {"PYTHONPATH": str(folder)}
