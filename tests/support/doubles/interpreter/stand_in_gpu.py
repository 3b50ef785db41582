"""Makes a CPU build of torch pass for a GPU one, so that the worker's GPU branch runs.

`cuda` tensors live on the host, but are told apart from host tensors and from another GPU's, and mixing them
raises as it does on a GPU. Visibility masks select among the given GPUs as the vendors' runtimes do.
"""

import os
import types

import sound_kernels
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
FREE_BYTES = 768 << 20
# These take a host tensor beside one on a GPU.
CROSSING = ("copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type")


def place_of(tensor):
    return getattr(tensor, "_place", CPU)


def named_place(device):
    device = torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def placed(result, place):
    for tensor in tensors_in(result) if place.type == "cuda" else ():
        tensor._place = place
    return result


def moved(tensor, *args, copy=False, **kwargs):
    """Tensor.to"""
    if args and isinstance(args[0], torch.Tensor):
        args = (place_of(args[0]), args[0].dtype)
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    place = place_of(tensor) if device is None else named_place(device)
    if "meta" in (place.type, tensor.device.type):
        return tensor.to(*args, **kwargs)
    return placed(tensor.to(dtype or tensor.dtype, copy=copy or place != place_of(tensor)), place)


def common_place(name, tensors):
    if name in CROSSING:
        return place_of(tensors[0])
    places = {place_of(tensor) for tensor in tensors if tensor.dim() or place_of(tensor) != CPU}
    if len(places) > 1:
        found = " and ".join(sorted(map(str, places), reverse=True))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}")
    return places.pop() if places else CPU


class HostAsCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == torch.Tensor.device.__get__:
            return getattr(args[0], "_place", None) or function(*args)
        if function == torch.Tensor.data.__set__:
            function(*args)
            args[0]._place = place_of(args[1])
            return None
        if function is torch.Tensor.cpu:
            return moved(args[0], CPU)
        if function is torch.Tensor.to:
            return moved(*args, **kwargs)
        if function is torch.Tensor.pin_memory:
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        place = common_place(getattr(function, "__name__", ""), tensors_in(args, kwargs))
        if kwargs.get("device") is not None:
            place = named_place(kwargs["device"])
            kwargs["device"] = CPU if is_cuda(place) else place
        return placed(function(*args, **kwargs), place)


def visible(gpus):
    names = ["CUDA_VISIBLE_DEVICES"]
    if gpus[0]["vendor"] == "amd":
        names = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]
    for name in names:
        if name in os.environ:
            wanted = os.environ[name].split(",")
            gpus = [gpu for word in wanted for n, gpu in enumerate(gpus) if word in (gpu["mask"], str(n))]
    return gpus


def install(gpus, on_init):
    amd = gpus[0]["vendor"] == "amd"
    seen = visible(gpus)

    def init():
        on_init()
        if not seen:
            raise RuntimeError("No HIP GPUs are available" if amd else "No CUDA GPUs are available")

    def properties(device=0):
        index = device if isinstance(device, int) else torch.device(device or "cuda").index or 0
        return types.SimpleNamespace(**{"major": 9, "minor": 0, **seen[index]["properties"]})

    torch.version.hip, torch.version.cuda = ("6.4.43482", None) if amd else (None, "12.4")
    torch.cuda.init = init
    torch.cuda.device_count = torch._C._cuda_getDeviceCount = lambda: len(seen)
    torch._C._cuda_getArchFlags = lambda: "gfx90a gfx942" if amd else "sm_70 sm_80 sm_90"
    torch.cuda.get_device_properties = properties
    install_runtime()
    install_mixed_precision()
    install_collectives()
    sound_kernels.install(gpus[0].get("modes", ()))
    HostAsCuda().__enter__()


def install_runtime():
    cuda = torch.cuda
    for name in ("_lazy_init", "synchronize", "set_device", "empty_cache", "reset_peak_memory_stats"):
        setattr(cuda, name, lambda *_: None)
    cuda.is_available = lambda: cuda.device_count() > 0
    cuda.current_device = torch._C._cuda_getCurrentRawStream = lambda *_: 0
    cuda.is_current_stream_capturing = lambda: False
    cuda.mem_get_info = lambda *_: (FREE_BYTES, 2 * FREE_BYTES)
    cuda.max_memory_allocated = lambda *_: 1 << 20
    cuda.max_memory_reserved = lambda *_: 2 << 20
    cuda.get_rng_state = lambda *_: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    # For accelerate. torch itself asks with check_available, and would go on to use streams.
    torch.accelerator.current_accelerator = lambda check_available=False: (
        None if check_available else torch.device("cuda")
    )
    blas = ["cublas"]

    def preferred_blas_library(library=None):
        blas[0] = library or blas[0]
        return blas[0]

    torch.backends.cuda.preferred_blas_library = preferred_blas_library


def install_mixed_precision():
    start_autocast = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: start_autocast(
        self, "cpu", *args, **kwargs
    )
    torch.cuda.is_bf16_supported = lambda *_, **__: True


def install_collectives():
    """gloo answers for NCCL."""
    distributed = torch.distributed
    join = distributed.init_process_group
    distributed.is_nccl_available = lambda: True
    distributed.init_process_group = lambda backend, **options: join("gloo", **options)
