"""A standalone script that shows the smallest failure, fit for an upstream bug report."""

import re
import textwrap
from string import Template

from msgspec.structs import replace

from gpuwatchd import __version__
from gpuwatchd.isolate.boundaries import smallest_failing
from gpuwatchd.isolate.context import Setup
from gpuwatchd.isolate.evidence import Evidence
from gpuwatchd.isolate.results import Isolation
from gpuwatchd.isolate.workarounds import (
    TORCH_DTYPES,
    backend_lines,
    gpu_variables,
    pinning,
    release_of,
)
from gpuwatchd.model.results import STARTUP, Result
from gpuwatchd.model.text import printable
from gpuwatchd.worker.cases import spec_of
from gpuwatchd.worker.reproducers import Body, Failure, templates

_STANDARD_MODULES = ("itertools", "os", "subprocess", "sys", "tempfile")
_WIDTH = 110
_SIZES_A_LINE = 7
_MESSAGE_CHARACTERS = 400


def reproducer_text(evidence: Evidence, isolation: Isolation) -> str:
    """The script with its header. `isolation` must have reproduced the failure."""
    setup = smallest_failing(evidence)
    failure = next(each.result for each in evidence.of(setup) if evidence.is_the_failure(each.result))
    if setup == evidence.context.start and isolation.rate:
        # The rate of all trials together decides how often the script repeats.
        failure = replace(failure, calls=isolation.rate.calls, wrong_calls=isolation.rate.wrong_calls)
    return f"{_header(setup, failure, isolation)}\n{script_for(setup, failure)}"


def script_for(setup: Setup, failure: Result) -> str:
    body = _body(setup, failure)
    if body is None:
        probe = setup.case.probe
        message = f"the {probe} probe has no reproducer; run it with: gpuwatchd check --probe {probe}"
        return f"raise SystemExit({message!a})\n"
    steps = [_filled(template, body) for template in body.templates]
    code = "\n\n\n".join([_preamble(setup, failure, body), *steps]) + '\nprint("passed")\n'
    standard = "".join(f"import {name}\n" for name in _STANDARD_MODULES if re.search(rf"\b{name}\.", code))
    libraries = "import torch\n" + "import transformers\n" * ("transformers." in code)
    return f"{standard}\n{libraries}\n{code}"


def _body(setup: Setup, result: Result) -> Body | None:
    """The code that reproduces the failure, or None if the probe's spec has no reproducer."""
    if result.case == STARTUP:
        return Body(templates("startup"))
    reproducer, mismatch = spec_of(setup.case).reproducer, result.mismatch
    if reproducer is None:
        return None
    failure = Failure(
        case=setup.case,
        on_cpu=setup.gpu.vendor == "cpu",
        arch=setup.gpu.arch or "",
        torch_release=release_of(result.versions.get("torch", "")),
        transformers_release=release_of(result.versions.get("transformers", "")),
        reported_shape=result.shape,
        precision=result.precision,
        method=mismatch.method if mismatch else None,
        rounding_limit=mismatch.tolerance if mismatch else None,
        calls=result.calls,
        wrong_calls=result.wrong_calls,
    )
    return reproducer(failure)


def _filled(template: str, body: Body) -> str:
    lines = template.splitlines()
    # A placeholder that is left empty is removed with its line.
    kept = [line for line in lines if not (line.startswith("$") and not body.blanks[line[1:]])]
    code = Template("\n".join(kept)).substitute(body.blanks)
    return re.sub(r"(?<=\S)\n(?=def )", "\n\n\n", code)


def _preamble(setup: Setup, failure: Result, body: Body) -> str:
    case = setup.case
    lines = [f'DEVICE = "{"cpu" if setup.gpu.vendor == "cpu" else "cuda"}"']
    lines += body.settings
    uses_dtype = body.tolerance is not None or any(re.search(r"\bDTYPE\b", code) for code in body.templates)
    if uses_dtype and not body.settings:
        lines.append(f"DTYPE = {TORCH_DTYPES[case.dtype]}")
    if body.tolerance is not None:
        lines.append(f"TOLERANCE = {body.tolerance!r}")
    sizes = {name: value for name, value in body.constants.items() if type(value) is int}
    for names in (
        list(sizes)[start : start + _SIZES_A_LINE] for start in range(0, len(sizes), _SIZES_A_LINE)
    ):
        lines.append(f"{', '.join(names)} = {', '.join(str(sizes[name]) for name in names)}")
    lines += (_assignment(name, value) for name, value in body.constants.items() if name not in sizes)
    lines += [f"SEED = {body.seed(failure.seed)}", "", "torch.manual_seed(SEED)"]
    return "\n".join([*lines, *backend_lines(case.backend, failure.versions.get("torch", ""))])


def _assignment(name: str, value: object) -> str:
    if not isinstance(value, dict):
        return f"{name} = {value!a}"
    arguments = ", ".join(f"{key}={each!r}" for key, each in value.items())
    return f"{name} = dict(\n{textwrap.indent(textwrap.fill(arguments, _WIDTH - 4), '    ')}\n)"


def _header(setup: Setup, failure: Result, isolation: Isolation) -> str:
    gpu = setup.gpu
    versions = ", ".join(f"{name} {version}" for name, version in failure.versions.items())
    device = "the CPU" if gpu.vendor == "cpu" else f"{gpu.name} ({gpu.arch or 'unknown architecture'})"
    command = [*gpu_variables(setup.environment), *pinning(gpu, *setup.peers), "python THIS_FILE"]
    rate = isolation.rate
    notes = [
        f"Case: {setup.case.key} on {device}",
        f"Versions: {versions or 'unknown, because torch could not be imported'}",
        f"Failure: {failure.cause}: {printable(failure.message or '', _MESSAGE_CHARACTERS)}",
        *(f"Printed: {line}" for line in failure.output[-1:] if failure.outcome == "crash"),
        f"Finding: {isolation.summary}",
        *(
            ["It fails only now and then, so run it in a loop."]
            if rate and rate.failures < rate.trials and not rate.wrong_calls
            else []
        ),
    ]
    wrapped = [
        line for note in notes for line in textwrap.wrap(printable(note), _WIDTH - 2, subsequent_indent="  ")
    ]
    # Python takes an encoding from a comment in the first two lines, so no text from a log may be there.
    if _body(setup, failure) is None:
        lines = [
            f"A failure recorded by gpuwatchd {__version__}.",
            "Its probe has no reproducer, so this file only describes the failure and tests nothing.",
            *wrapped,
        ]
    else:
        lines = [
            f"A reproducer written by gpuwatchd {__version__}.",
            'It prints "passed" and exits with 0 on a good stack, and otherwise dies or says what is wrong.',
            *wrapped,
            printable(f"Run: {' '.join(command)}"),
        ]
    return "".join(f"# {line}\n" for line in lines).encode("ascii", "replace").decode()
