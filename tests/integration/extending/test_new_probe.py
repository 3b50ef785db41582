"""A probe is a module and a spec: a toy one, dropped into a copy of the package, needs nothing else."""

import json
import shutil
import subprocess
import sys

import pytest

from gpuwatchd.worker.cases import SPECS, cases_of
from tests.support.lab import REPOSITORY, failures

TOY_PROBE = '''\
"""Cumulative sums of small integers, which are exact in any order."""

from __future__ import annotations

from ..cases import Case
from ..checks.verifier import Verifier
from ..device import DTYPES, Device
from ..inputs import Inputs
from ..measurement import INTEGER_SUMS, Measurement


def run(case: Case, device: Device, seed: int) -> Measurement:
    inputs = Inputs(seed, case.key, DTYPES[case.dtype])
    host = inputs.integers(case.shape["batch"], case.shape["tokens"], lowest=1, highest=7)
    expected = (host.double() @ host.new_ones(host.shape[1], host.shape[1]).double().triu()).to(host.dtype)
    values, flops, verifier = device.put(host), float(host.numel()), Verifier(case, device)
    times = verifier.check_exact(lambda: values.cumsum(1), expected, flops, INTEGER_SUMS, calls=4)
    return verifier.measurement(min(times), flops)
'''

TOY_SPEC = '''\
"""The spec of the `toy` probe: cumulative sums."""

from __future__ import annotations

from ..probe_spec import Case, ProbeSpec, Variations
from ..reproducers import Body, Failure, sizes

_CODE = """\\
sums = torch.ones(BATCH, TOKENS, dtype=DTYPE, device=DEVICE).cumsum(1).cpu()
if not (sums == torch.arange(1, TOKENS + 1)).all():
    sys.exit("wrong numbers: the cumulative sums differ")"""


def _cases(small: bool) -> list[Case]:
    return [Case("toy", "rows", "fp32", {"batch": 4 if small else 4096, "tokens": 32})]


def _reproducer(failure: Failure) -> Body:
    return Body((_CODE,), sizes(failure.case.shape))


SPEC = ProbeSpec(
    name="toy",
    level="full",
    cases=_cases,
    varies=Variations(sizes=("batch",)),
    reproducer=_reproducer,
)
'''

# The toy's shape has `batch` and `tokens`, as a transformer model's does.
BARE_SPEC = """\
from ..probe_spec import Case, ProbeSpec

SPEC = ProbeSpec("toy", "quick", lambda small: [Case("toy", "rows", "fp32", {"batch": 4, "tokens": 32})])
"""


@pytest.fixture
def add_toy(lab):
    """Returns a function that makes the lab's commands run a copy of the package with a toy probe."""
    package = lab.folder / "copy/gpuwatchd"

    def add(spec):
        shutil.copytree(REPOSITORY / "gpuwatchd", package)
        (package / "worker/probes/toy.py").write_text(TOY_PROBE)
        (package / "worker/specs/toy.py").write_text(spec)
        lab.variables["PYTHONPATH"] = str(package.parent)

    return add


def run_python(lab, *words, **variables):
    environment = lab.variables | variables
    return subprocess.run(
        [sys.executable, *words], env=environment, cwd=lab.folder, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_new_probe_is_checked_isolated_and_reproduced(lab, add_toy):
    add_toy(TOY_SPEC)
    status = lab.check("--probe", "toy")
    assert [(r["probe"], r["case"], r["outcome"]) for r in status["results"]] == [
        ("toy", "rows-fp32", "pass")
    ]

    lab.python.plant("cumsum", "scale", by=1.5)
    assert failures(lab.check("--probe", "toy"))["toy/rows-fp32"]["outcome"] == "wrong_result"
    script = lab.folder / "repro.py"
    found = lab.json("isolate", "--probe", "toy", "--reproducer", script)
    assert found["reproduced"]
    assert {trial["factor"] for trial in found["trials"]} == {"again", "size"}
    assert (found["smallest_failing"]["batch"], found["smallest_failing"]["tokens"]) == (1, 32)

    assert "wrong numbers" in run_python(lab, script, **lab.python.variables).stderr
    assert run_python(lab, script).stdout == "passed\n"


SCRIPTED_ISOLATION = """\
import json
from gpuwatchd.isolate.reproducer import reproducer_text
from gpuwatchd.worker.cases import MODEL_PROBES, QUICK_PROBES
from tests.support.scripted_trials import case_named, conclude, context, gather, when

evidence = gather(context(case=case_named("toy/rows-fp32")), when(lambda setup: True))
found = conclude(evidence)
factors = sorted({trial.factor for trial in found.trials})
print(json.dumps([QUICK_PROBES, MODEL_PROBES, factors, reproducer_text(evidence, found)]))
"""


def test_nothing_is_assumed_of_a_probe_whose_spec_is_bare(lab, add_toy):
    add_toy(BARE_SPEC)
    done = run_python(lab, "-c", SCRIPTED_ISOLATION, PYTHONPATH=f"{lab.variables['PYTHONPATH']}:{REPOSITORY}")
    quick, models, factors, script = json.loads(done.stdout)
    assert (quick[-1], "toy" in models, factors) == ("toy", False, ["again", "cpu"])
    assert "has no reproducer, so this file only describes the failure" in script
    done = run_python(lab, "-c", script)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "the toy probe has no reproducer; run it with: gpuwatchd check --probe toy\n"


def test_a_spec_under_another_name_is_refused(lab, add_toy):
    add_toy(BARE_SPEC.replace('ProbeSpec("toy"', 'ProbeSpec("gemm"'))
    done = run_python(lab, "-c", "import gpuwatchd.worker.cases")
    assert "specs.toy must define SPEC = ProbeSpec(name='toy', ...)" in done.stderr


def test_no_spec_imports_torch(lab):
    # import-linter cannot follow the imports by which specs are found.
    code = "import sys, gpuwatchd.worker.cases; print({'torch', 'transformers'} & set(sys.modules))"
    assert run_python(lab, "-c", code).stdout == "set()\n"


@pytest.mark.parametrize("probe", SPECS)
def test_a_spec_has_a_module_and_distinct_cases_of_its_own(probe):
    assert (REPOSITORY / f"gpuwatchd/worker/probes/{probe}.py").is_file()
    for small in (True, False):
        cases = cases_of(probe, small=small)
        assert {case.probe for case in cases} == {probe}
        assert len({case.key for case in cases}) == len(cases)
