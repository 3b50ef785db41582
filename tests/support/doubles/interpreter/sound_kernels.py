"""A stand-in GPU's kernels, which lie below any planted fault. Each mode is something that sound GPUs do.

atomics            partial sums are added in the order in which they arrive, as in rocBLAS and in fused
                   attention's backward pass
rare_atomics       the same, where they mostly arrive in one order
split_k            the order differs from tile to tile but not from call to call, as in stream-K, in Tensile's
                   staggered loops and in attention that splits its keys
reduced_precision  partial sums are rounded to the output's dtype, as torch allows cuBLAS by default
flush_denormals    denormal operands and results become zero, as in MI200's matrix units
truncation         bf16 outputs are cut off and not rounded, as in some of rocBLAS's kernels
tf32_by_shape      TF32 is allowed, and the library uses it only for some shapes
"""

import warnings

import torch

_SPLIT_MODES = ("atomics", "rare_atomics", "split_k", "reduced_precision")
MODES = (*_SPLIT_MODES, "flush_denormals", "truncation", "tf32_by_shape")
_SPLITS = 4
_TILE = 48
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_aten = torch.ops.aten
# Its own, so that no probe's or reproducer's inputs depend on it.
_chance = torch.Generator().manual_seed(0)


def install(modes):
    """Return the library, which holds the kernels for as long as it lives."""
    assert set(modes) <= set(MODES), modes
    torch._stand_in_kernels = library = torch.library.Library("aten", "IMPL")

    def addmm(bias, left, right, beta=1, alpha=1):
        return _product(modes, left, right, beta * bias, alpha)

    kernels = {
        "mm": lambda left, right: _product(modes, left, right),
        "bmm": lambda left, right: _product(modes, left, right),
        "addmm": addmm,
        "_int_mm": lambda left, right: _multiply(left.double(), right.double()).int(),
    }
    if "split_k" in modes:
        kernels[_ATTENTION] = _attention_split_by_head(torch.library.get_kernel(f"aten::{_ATTENTION}", "CPU"))
    if "atomics" in modes:
        backward = torch.library.get_kernel(f"aten::{_ATTENTION}_backward", "CPU")
        kernels[f"{_ATTENTION}_backward"] = _attention_backward_in_any_order(backward)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU", with_keyset=name.startswith(_ATTENTION))
    return library


def _multiply(left, right):
    operator = _aten.bmm if left.dim() == 3 else _aten.mm
    return operator.out(left, right, out=left.new_empty(0))


def _product(modes, left, right, bias=None, alpha=1):
    dtype = left.dtype
    if not dtype.is_floating_point:
        return _multiply(left, right)
    flush = _flushed if "flush_denormals" in modes else lambda tensor: tensor
    # Many CPUs multiply half precision 50 times slower than fp32.
    left, right = (flush(each).to(torch.promote_types(dtype, torch.float32)) for each in (left, right))
    by_shape = "tf32_by_shape" in modes and left.shape[-1] != 256
    if dtype == torch.float32 and (by_shape or torch.backends.cuda.matmul.fp32_precision == "tf32"):
        left, right = _as_tf32(left), _as_tf32(right)
    if set(_SPLIT_MODES).isdisjoint(modes):
        total = _multiply(left, right)
    else:
        total = _split_product(modes, left, right, dtype)
    total = total if alpha == 1 else alpha * total
    total = total if bias is None else total + bias
    if "truncation" in modes and dtype == torch.bfloat16:
        total = (total.view(torch.int32) & -(1 << 16)).view(torch.float32)
    return flush(total.to(dtype))


def _split_product(modes, left, right, dtype):
    pairs = zip(left.tensor_split(_SPLITS, -1), right.tensor_split(_SPLITS, -2), strict=True)
    parts = torch.stack([_multiply(*pair) for pair in pairs])
    parts = parts.to(dtype) if "reduced_precision" in modes else parts
    total = torch.empty_like(parts[0])
    shuffled = "atomics" in modes or ("rare_atomics" in modes and torch.rand((), generator=_chance) < 0.05)
    for tile, start in enumerate(range(0, total.shape[-2], _TILE)):
        order = torch.arange(_SPLITS).roll(tile if "split_k" in modes else 0)
        order = torch.randperm(_SPLITS, generator=_chance) if shuffled else order
        total[..., start : start + _TILE, :] = sum(
            parts[n, ..., start : start + _TILE, :] for n in order.tolist()
        )
    return total


def _flushed(tensor):
    return tensor.masked_fill(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0)


def _as_tf32(tensor):
    return ((tensor.contiguous().view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


def _as_bias(query, key, is_causal, mask):
    bias = torch.zeros(query.shape[-2], key.shape[-2], dtype=query.dtype)
    if is_causal:
        return bias.masked_fill(torch.ones_like(bias).triu(1) > 0, -torch.inf)
    return bias if mask is None else mask


def _attention_split_by_head(kernel):
    def attend(keys, query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
        output, sums = kernel.call_boxed(
            keys, query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
        )
        bias = _as_bias(query, key, is_causal, attn_mask).flip(-1)
        reverse = kernel.call_boxed(keys, query, key.flip(2), value.flip(2), attn_mask=bias, scale=scale)[0]
        output[:, 1::2] = reverse[:, 1::2]
        return output, sums

    return attend


def _attention_backward_in_any_order(kernel):
    def gradients(
        keys, upstream, query, key, value, output, sums, _, is_causal, *, attn_mask=None, scale=None
    ):
        order = torch.randperm(key.shape[2], generator=_chance)
        bias = _as_bias(query, key, is_causal, attn_mask)[..., order]
        arguments = (upstream, query, key[:, :, order], value[:, :, order], output, sums, 0.0, False)
        of_query, *others = kernel.call_boxed(keys, *arguments, attn_mask=bias, scale=scale)
        return of_query, *(each[:, :, order.argsort()] for each in others)

    return gradients
