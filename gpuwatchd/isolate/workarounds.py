"""The changes that were seen to avoid the failure, as lines to paste."""

import re
import shlex

from gpuwatchd.host.vendors import variable_prefixes, vendor_named
from gpuwatchd.isolate import steps
from gpuwatchd.isolate.boundaries import Axis, narrowed_axes
from gpuwatchd.isolate.context import Setup, Step
from gpuwatchd.isolate.evidence import Evidence
from gpuwatchd.isolate.results import Workaround
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.text import printable
from gpuwatchd.worker.cases import Case

TORCH_DTYPES = {"fp32": "torch.float32", "fp16": "torch.float16", "bf16": "torch.bfloat16"}
_SWITCHES = {"math": "math", "flash": "flash", "efficient": "mem_efficient", "cudnn": "cudnn"}
_CUDNN_SWITCH_SINCE = (2, 3)
# An environment's other variables may contain secrets, and these lines end up in public bug reports.
_GPU_VARIABLE = re.compile(r"(CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|AMD|HIP|HSA|ROC|MIOPEN|TORCH|PYTORCH|TRITON)\w*")
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|KEY")


def workarounds(evidence: Evidence) -> list[Workaround]:
    context = evidence.context
    torch_version = context.failure.versions.get("torch", "")

    def avoiding(candidates: list[Step]) -> list[Step]:
        return [
            step
            for step in candidates
            if step.factor not in ("cpu", "peers") and evidence.avoids_it(step.setup)
        ]

    return [
        *(_in_code(step, torch_version) for step in avoiding(steps.variations(context))),
        *filter(None, map(_smaller, narrowed_axes(evidence))),
        *(_elsewhere(step) for step in avoiding(steps.controls(context))),
    ]


def backend_lines(backend: str | None, torch_version: str) -> list[str]:
    """The lines of Python that restrict scaled_dot_product_attention to `backend`."""
    if backend not in _SWITCHES:
        return []
    release = release_of(torch_version)
    old = bool(release) and release < _CUDNN_SWITCH_SINCE
    return [
        f"torch.backends.cuda.enable_{switch}_sdp({name == backend})"
        for name, switch in _SWITCHES.items()
        if not (old and name == "cudnn")
    ]


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def gpu_variables(environment: Environment) -> list[str]:
    return [
        printable(f"{name}={shlex.quote(value)}")
        for name, value in environment.variables.items()
        if _is_gpu_variable(name) and not _SECRET.search(name) and "VISIBLE_DEVICES" not in name
    ]


def pinning(gpu: Gpu, *peers: Gpu) -> list[str]:
    selectors = ",".join(each.selector for each in (gpu, *peers) if each.selector)
    if not selectors:
        return []
    return [printable(f"{vendor_named(gpu.vendor).visibility.variable}={shlex.quote(selectors)}")]


def _is_gpu_variable(name: str) -> bool:
    return bool(_GPU_VARIABLE.fullmatch(name)) or (
        name.isidentifier() and name.startswith(variable_prefixes())
    )


def _in_code(step: Step, torch_version: str) -> Workaround:
    lines = _lines_for(step, step.setup.case, torch_version)
    return Workaround(factor=step.factor, summary=f"use {step.change}", language="python", lines=tuple(lines))


def _lines_for(step: Step, case: Case, torch_version: str) -> list[str]:
    model = steps.is_model(case)
    match step.factor:
        case "backend" if case.backend == "eager":
            return ['model = AutoModel.from_pretrained(name, attn_implementation="eager")']
        case "backend" if case.backend == "default":
            enabled = [line.replace("False", "True") for line in backend_lines("math", torch_version)]
            sdpa = ['model = AutoModel.from_pretrained(name, attn_implementation="sdpa")']
            return [*(sdpa if model else []), *enabled]
        case "backend":
            return backend_lines(case.backend, torch_version)
        case "blas":
            return [f'torch.backends.cuda.preferred_blas_library("{case.options["blas"]}")']
        case "dtype":
            subject = "model" if model else "tensor"
            return [f"{subject} = {subject}.to({TORCH_DTYPES[case.dtype]})"]
        case "mask":
            call = (
                "model(input_ids=input_ids)"
                if model
                else "torch.nn.functional.scaled_dot_product_attention(query, key, value)"
            )
            return [f"output = {call}  # only right where nothing needs masking: batch by length"]
        case _:
            return [
                'os.environ["TORCHDYNAMO_DISABLE"] = "1"  # before torch is imported',
                "model.config.reference_compile = False",
            ]


def _smaller(axis: Axis) -> Workaround | None:
    size = axis.boundary().largest_passing
    if size is None:
        return None
    summary = f"keep {axis.dimension} at {size}{_other_sizes(axis.at(size), axis.dimension)}"
    line = {
        "batch": f"parts = inputs.split({size})  # or DataLoader(..., batch_size={size})",
        "tokens": f"inputs = tokenizer(texts, padding=True, truncation=True, max_length={size})",
        "m": f"output = torch.cat([rows @ right for rows in left.split({size}, dim=-2)], dim=-2)",
    }[axis.dimension]
    return Workaround(factor="size", summary=summary, language="python", lines=(line,))


def _other_sizes(setup: Setup, dimension: str) -> str:
    shape = setup.case.shape
    others = [f"{name} {shape[name]}" for name in ("batch", "tokens") if name != dimension and name in shape]
    return f" (seen with {', '.join(others)})" if others else ""


def _elsewhere(step: Step) -> Workaround:
    setup = step.setup
    if step.factor == "gpu":
        words = ["export", *pinning(setup.gpu)]
    else:
        words = [*gpu_variables(setup.environment), shlex.join(setup.environment.argv), "your_script.py"]
    line = printable(" ".join(words))
    return Workaround(factor=step.factor, summary=f"use {step.change}", language="shell", lines=(line,))
