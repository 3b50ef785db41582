"""Wrong results that a torch release is known for, and that no operator can fix on the machine."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpuwatchd.model.results import Result
from gpuwatchd.worker.cases import SPECS
from gpuwatchd.worker.specs.attention import EMPTY_ROWS, MASKED_DECODE, MASKED_NON_CONTIGUOUS, NEGATIVE_SCORES
from gpuwatchd.worker.specs.encoder import LONG_PADDED

# Starts the subject of each flaw's finding, after its probe.
KNOWN_FLAW = "known-flaw"
_STRIDED = (MASKED_NON_CONTIGUOUS, MASKED_DECODE)
_MASKED = ("padded", "sliding_window", "many_short", EMPTY_ROWS, NEGATIVE_SCORES, *_STRIDED)


@dataclass(frozen=True)
class _Failure:
    """The facts about a wrong result that tell the known flaws apart."""

    variant: str
    # The attention backend that the case asked for, and the one that ran.
    backends: tuple[str, str | None]
    has_window: bool
    # The name of the wrong tensor, if its first wrong element is NaN.
    nan_in: str | None
    release: tuple[int, ...]
    # "cuda", "rocm" or "".
    runtime: str

    def ran_on(self, backend: str) -> bool:
        # torch may not use the backend that it says it will pick, so its default may have been this one.
        asked, chosen = self.backends
        return asked == backend or (asked == "default" and chosen != "math")


@dataclass(frozen=True)
class KnownFlaw:
    """A bug of some torch releases: how to recognise it, and what to tell the operator."""

    subject: str
    summary: str
    advice: str
    matches: Callable[[_Failure], bool]


def _empty_rows(failure: _Failure) -> bool:
    # BERT, standing in for ModernBERT, has no window.
    leaves_rows_empty = failure.variant in (EMPTY_ROWS, LONG_PADDED) and failure.has_window
    fused_or_math = failure.backends[0] != "eager"
    return leaves_rows_empty and fused_or_math and bool(failure.nan_in) and failure.release < (2, 5)


def _strided_mask(failure: _Failure) -> bool:
    # 2.1.1 had the fix, and 2.1.2 lost it again.
    affected = failure.runtime == "cuda" and failure.release in ((2, 1, 0), (2, 1, 2))
    return affected and failure.variant in _STRIDED and failure.ran_on("efficient")


def _aotriton_mask(failure: _Failure) -> bool:
    affected = failure.runtime == "rocm" and failure.release[:2] == (2, 6)
    return affected and failure.variant in _MASKED and failure.ran_on("efficient")


def _negative_scores(failure: _Failure) -> bool:
    # cuDNN 9.26 has the fix, and torch 2.14 ships with 9.24. Before torch 2.11, only a case that forces
    # cuDNN meets the bug.
    on_cudnn = failure.ran_on("cudnn") if failure.release >= (2, 11) else "cudnn" in failure.backends
    affected = failure.runtime == "cuda" and failure.release < (2, 15) and on_cudnn
    return affected and failure.variant == NEGATIVE_SCORES and failure.nan_in == "grad_query"


FLAWS = (
    KnownFlaw(
        KNOWN_FLAW,
        "torch before 2.5 gives NaN for attention rows that see no key; the device is not at fault",
        "Padded batches in models with a sliding window, such as ModernBERT, can turn to NaN here. "
        "Upgrade torch to 2.5 or newer, or load such models with attn_implementation='eager'.",
        _empty_rows,
    ),
    KnownFlaw(
        f"{KNOWN_FLAW}-strided-mask",
        "torch 2.1.0 and 2.1.2 get masked attention on strided inputs wrong; the device is not at fault",
        "Upgrade torch to 2.2 or newer, or call .contiguous() on query, key and value. "
        "See https://github.com/pytorch/pytorch/issues/112577.",
        _strided_mask,
    ),
    KnownFlaw(
        f"{KNOWN_FLAW}-aotriton-mask",
        "torch 2.6 for ROCm gets masked memory-efficient attention wrong; the device is not at fault",
        "Padded batches can give wrong numbers here. Upgrade torch to 2.7 or newer, or call "
        "torch.backends.cuda.enable_mem_efficient_sdp(False). "
        "See https://github.com/pytorch/pytorch/issues/147460.",
        _aotriton_mask,
    ),
    KnownFlaw(
        f"{KNOWN_FLAW}-negative-scores",
        "cuDNN before 9.26 gives NaN gradients for masked attention over 64, 192, 320... tokens with very "
        "negative scores; the device is not at fault",
        "Training can turn to NaN here. Call torch.backends.cuda.enable_cudnn_sdp(False), pad to a multiple "
        "of 128 tokens, or use cuDNN 9.26 or newer. See https://github.com/pytorch/pytorch/issues/196678.",
        _negative_scores,
    ),
)


def known_flaw_of(result: Result, options: Mapping[str, object] | None = None) -> KnownFlaw | None:
    """The known flaw that explains a wrong result, if any. `options` are the case's.

    Each flaw is a kernel's mistake with a mask, so it shows in the comparison with the float64 formula.
    """
    mismatch = result.mismatch
    if mismatch is None or mismatch.method not in (None, "bound") or not (options or {}).get("mask", True):
        return None
    asked, _, rest = result.case.partition("-")
    failure = _Failure(
        variant=rest.partition("-")[0],
        backends=(asked, result.backend),
        has_window="window" in result.shape,
        nan_in=mismatch.tensor if mismatch.actual == "nan" else None,
        release=tuple(int(number) for number in re.findall(r"\d+", result.versions.get("torch", ""))[:3]),
        runtime=result.versions.get("runtime", "").partition(" ")[0],
    )
    spec = SPECS.get(result.probe)
    # Only the first flaw does not depend on the backend, and so can be recognised inside a model.
    flaws = FLAWS if spec and spec.forces_attention_backends else FLAWS[:1]
    return next((flaw for flaw in flaws if flaw.matches(failure)), None)
