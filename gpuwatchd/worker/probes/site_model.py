"""A site's own Hugging Face model, against the same weights on the host in higher precision."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ..capacity import host_available_bytes, spare_bytes
from ..cases import Case
from ..checks import Reference, largest, relative_error, to_host
from ..device import DTYPES, Device
from ..errors import UnsupportedError
from ..measurement import Measurement
from ..models.building import apply_compiling, attention_used, cast_weights, require_support, with_attention
from ..models.library import transformers_library
from ..models.texts import Texts
from .attention_backends import only_backend

# Less than any sliding window, so that no row is left without a key.
_MOST_PADDING = 32


def run(case: Case, device: Device, seed: int) -> Measurement:
    with transformers_library() as transformers, torch.no_grad():
        require_support(case, device)
        model = with_attention(case, partial(_load, transformers, case))
        _require_fit(model, case, device)
        tokens = case.shape["tokens"]
        vocabulary = model.get_input_embeddings().weight.shape[0]
        texts = Texts(case, seed, shortest=max(tokens // 2, tokens - _MOST_PADDING), vocabulary=vocabulary)
        reference = _reference(model, texts, case, device)
        model.to(device.handle)
        apply_compiling(model, case, device)
        comparisons = []
        with only_backend(case.backend):
            # The distinct texts alone come first, so that loading the kernels is not timed.
            for batch in (len(texts), texts.batch):
                states, seconds = device.timed(partial(_states, model, texts.inputs(device, batch)))
                comparisons.append(reference.compare(texts.without_padding(states, device)))
    return Measurement(seconds, None, comparisons, backend=attention_used(model))


def _load(transformers: Any, case: Case, attention: str) -> Any:
    name = case.options["model"]
    # Never None, with which transformers would ask on the terminal.
    trust = {"trust_remote_code": bool(case.options.get("trust_remote_code"))}
    config = transformers.AutoConfig.from_pretrained(name, **trust)
    if hasattr(config, "reference_compile") and "compile" in case.options:
        config.reference_compile = case.options["compile"]
    keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    # Remote code often offers only the class with a head.
    offered = [key for key in getattr(config, "auto_map", ()) if key.startswith("AutoModel")]
    loader = getattr(
        transformers, min(offered, key=len) if offered and trust["trust_remote_code"] else "AutoModel"
    )
    arguments = {keyword: DTYPES[case.dtype], "attn_implementation": attention, **trust}
    return loader.from_pretrained(name, config=config, **arguments).eval()


def _require_fit(model: Any, case: Case, device: Device) -> None:
    name, tokens = case.options["model"], case.shape["tokens"]
    if model.main_input_name != "input_ids":
        raise UnsupportedError(f"{name} does not take text; use a script for it")
    longest = getattr(model.config, "max_position_embeddings", None)
    if longest and 0 < longest < tokens:
        raise UnsupportedError(f"{name} takes at most {longest} tokens, not {tokens}")
    size = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    if size >> 20 > case.options.get("max_weights_mib", math.inf):
        raise UnsupportedError(f"the {size >> 20} MiB of {name} are over this probe's unattended_weights_mib")
    if device.is_gpu and size > spare_bytes(device):
        raise UnsupportedError(f"the {size >> 20} MiB of {name} do not fit in the GPU's free memory")
    if 3 * size > host_available_bytes():
        raise UnsupportedError(f"the host lacks the {3 * size >> 20} MiB for a reference of {name}")


def _states(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    if model.config.is_encoder_decoder:
        inputs = {**inputs, "decoder_input_ids": inputs["input_ids"]}
    states: torch.Tensor = model(**inputs)[0]
    return states


def _reference(model: Any, texts: Texts, case: Case, device: Device) -> Reference:
    """Trained weights amplify rounding in their own way, so the host also runs in the case's dtype."""

    def on_host() -> torch.Tensor:
        with only_backend(None if attention_used(model) else "math"):
            return texts.padded(
                [to_host(_states(model, {"input_ids": texts.alone(i)})) for i in range(len(texts))]
            )

    compiles = getattr(model.config, "reference_compile", False)
    model.config.reference_compile = False
    plain = on_host()
    # Some models keep a few layers in fp32, whatever was asked.
    dtypes = [parameter.dtype for parameter in model.parameters()]
    cast_weights(model, torch.float64 if case.dtype == "fp32" else torch.float32)
    values = on_host()
    for parameter, dtype in zip(model.parameters(), dtypes):
        parameter.data = parameter.data.to(dtype)
    model.config.reference_compile = compiles

    if math.isinf(largest(plain)) or math.isinf(largest(values)):
        raise UnsupportedError(f"{case.options['model']} overflows in {case.dtype} on the host too")
    eps = device.eps(case.dtype)
    # Under TF32 the device's roundings are that much coarser than the host's.
    plain_error = relative_error(plain, values) * eps / torch.finfo(DTYPES[case.dtype]).eps
    return Reference("output", values, eps=eps, plain_error=plain_error, gpu=device.is_gpu, from_host=True)
