"""Trials on a made-up machine, with scripted workers: idleness, hangs, resets, budgets and backing off."""

import contextlib
import time

import pytest

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.engine.one_off import observed_engine
from gpuwatchd.isolate import trials as isolating_trials
from gpuwatchd.isolate.narrowing import isolate_new_failures
from gpuwatchd.isolate.on_request import Request, isolate_on_request
from gpuwatchd.isolate.trials import Budget
from gpuwatchd.model.environment import Software
from gpuwatchd.model.results import Mismatch
from gpuwatchd.probing.messages import Finished
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.probing.worker_run import Death, WorkerRun
from gpuwatchd.state.conditions.step import Step

KEY = "cross_entropy/vocab16-fp32"
SOFTWARE = Software(executable="python", python="3.12.3", torch="2.6.0", vendor="amd")
WRONG = Mismatch(tensor="loss", index=(0,), expected="1", actual="2")


class Bench:
    def __init__(self, lab, monkeypatch, stack):
        self.lab, self.ran, self._stack = lab, [], stack
        self.one, self.other = lab.add_amd(), lab.add_amd()
        self.behave = lambda gpu, case: "crash" if gpu.id == self.one.id else "pass"
        lab.configure("isolate", automatic=True, after="1ms")
        monkeypatch.setattr(isolating_trials, "run_worker", self._run_worker)

    def open(self, cause="crashed", on=None):
        self.lab.save()
        self.engine = self._stack.enter_context(
            observed_engine(load_configuration(Overrides(config=str(self.lab.config))))
        )
        self.fail(cause, on or self.one)
        return self

    def fail(self, cause, card):
        with self.engine.store.changing() as state:
            step = Step(state, time.time() - 60, self.engine.host.sample.boot_id)
            found = finding(cause, gpu=card.id, environment="lab", subject="cross_entropy")
            step.raise_condition(found, "probe", cases=(KEY,))

    def forget(self):
        with self.engine.store.changing() as state:
            state.conditions.clear()

    def unattended(self):
        self.ran.clear()
        return isolate_new_failures(self.engine, RoundPlan())

    def by_hand(self, seconds=600):
        self.ran.clear()
        request = Request(
            probe="cross_entropy",
            case=None,
            gpu_names=[self.one.id],
            environments=self.engine.configuration.environments,
            seed=None,
            budget=Budget(60, Duration(seconds)),
        )
        return isolate_on_request(self.engine, request, RoundPlan()).isolation

    def conditions(self):
        with self.engine.store.reading() as state:
            return {
                (each.gpu, each.cause): each for each in state.conditions.values() if each.source == "probe"
            }

    def _run_worker(self, environment, task, settings, lease, *, gpu, cases, **_):
        self.ran.append((gpu.id, cases[0], environment.variables))
        ending, key = self.behave(gpu, cases[0]), cases[0].key
        run = WorkerRun(software=SOFTWARE, last_case=key)
        if ending == "job":
            self.one.start_job(4242)
            while not (reason := lease.interruption()):
                time.sleep(0.05)
            run.interruption = reason
        elif ending == "slow import":
            run = WorkerRun(death=Death("timeout", ending))
        elif ending in ("crash", "timeout"):
            run.death = Death(ending, ending)
        else:
            run.finished[key] = Finished(
                case=key, outcome=ending, mismatch=None if ending == "pass" else WRONG
            )
        return run


@pytest.fixture
def bench(lab, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Bench(lab, monkeypatch, stack)


def days_later(monkeypatch, days):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + days * 86400)


def test_a_failure_is_isolated_once_and_a_crash_on_one_gpu_drains_nothing(bench):
    assert bench.open().unattended()
    condition = bench.conditions()[bench.one.id, "crashed"]
    assert (condition.blame, condition.severity) == ("hardware", "warning")
    assert condition.isolation.startswith("It follows this GPU")
    assert next(variables for gpu, _, variables in bench.ran if gpu == "cpu")["HIP_VISIBLE_DEVICES"] == "-1"
    assert (bench.unattended(), bench.ran) == (False, [])
    with bench.engine.store.reading() as state:
        assert (state.tallies, state.probes) == ({}, {})


@pytest.mark.parametrize("reason", ["switched off", "too fresh", "silenced", "linked"])
def test_unattended_it_holds_back(bench, reason):
    if reason == "switched off":
        bench.lab.configure("isolate", automatic=False)
    elif reason == "too fresh":
        bench.lab.configure("isolate", after="1h")
    elif reason == "silenced":
        bench.lab.settings["silence"].append({"cause": "crashed", "reason": "known"})
    else:
        bench.other.link_xgmi(bench.one)
        bench.other.start_job(4242)
    assert (bench.open().unattended(), bench.ran) == (False, [])


def test_a_busy_control_is_passed_over(bench):
    bench.other.start_job(4242)
    assert bench.open().unattended()
    assert bench.other.id not in {gpu for gpu, _, _ in bench.ran}
    assert bench.conditions()[bench.one.id, "crashed"].blame == "undetermined"


def test_it_yields_to_a_job_and_waits_before_it_tries_again(bench, monkeypatch):
    bench.behave = lambda gpu, case: "job" if len(bench.ran) == 2 else "crash"
    assert (bench.open().unattended(), len(bench.ran)) == (True, 2)
    assert bench.conditions()[bench.one.id, "crashed"].isolation is None
    bench.one.stop_job(4242)
    bench.behave = lambda gpu, case: "crash"
    assert (bench.open().unattended(), bench.ran) == (False, [])
    days_later(monkeypatch, 1)
    assert bench.unattended()


def test_a_failure_that_keeps_returning_is_isolated_less_and_less(bench, monkeypatch):
    bench.open()
    isolated = []
    for _ in range(3):
        isolated.append(bench.unattended())
        bench.forget()
        bench.fail("crashed", bench.one)
    days_later(monkeypatch, 1)
    assert [*isolated, bench.unattended()] == [True, True, False, True]


@pytest.mark.parametrize("harm", ["hung", "reset the GPU"])
def test_a_hang_or_reset_ends_the_trials_and_suspends_the_case(bench, harm):
    def behave(gpu, case):
        if case.dtype == "fp32":
            return "crash"
        if harm == "hung":
            return "timeout"
        bench.lab.log_kernel(f"amdgpu {bench.one.id}: amdgpu: GPU reset begin!")
        return "crash"

    bench.behave = behave
    found = bench.open().by_hand()
    assert found.stopped == f"trial 6 (fp16) {harm}"
    assert len(bench.ran) == 6
    hang = bench.conditions()[bench.one.id, "gpu_hang"]
    assert (hang.suspends, hang.cases, hang.cleared_by) == (
        True,
        ("cross_entropy/vocab16-fp16",),
        ("operator",),
    )
    bench.by_hand()
    assert "fp16" not in {case.dtype for _, case, _ in bench.ran}


def test_a_case_that_is_suspended_is_not_tried_even_by_hand(bench):
    bench.behave = lambda gpu, case: "timeout"
    bench.open().by_hand()
    found = bench.by_hand()
    assert (bench.ran, bench.unattended()) == ([], False)
    assert "gpuwatchd clear" in found.stopped


def test_a_cpu_that_is_too_slow_for_a_gpus_case_is_no_hang(bench):
    bench.behave = lambda gpu, case: "timeout" if gpu.id == "cpu" else "crash"
    assert bench.open().by_hand().stopped is None


def test_a_slow_import_ends_the_trials_and_suspends_nothing(bench):
    bench.behave = lambda gpu, case: "slow import"
    assert (bench.open().by_hand().stopped, len(bench.ran)) == ("trial 1 (the same again) hung", 1)
    assert list(bench.conditions()) == [(bench.one.id, "crashed")]


def test_a_verdict_against_the_stack_does_not_take_back_a_drain(bench):
    bench.behave = lambda gpu, case: "wrong_result"
    assert bench.open("silent_corruption").by_hand().blame == "stack"
    condition = bench.conditions()[bench.one.id, "silent_corruption"]
    assert (condition.blame, condition.severity) == ("hardware", "critical")
    assert condition.isolation.endswith("until an operator clears it.")


def test_the_budget_of_time(bench):
    assert (bench.open().by_hand(seconds=0).stopped, len(bench.ran)) == ("the budget of 0s ran out", 1)


def test_wrong_numbers_of_the_stack_end_with_it(bench):
    bench.behave = lambda gpu, case: "wrong_result"
    bench.open("wrong_result").fail("wrong_result", bench.other)
    assert (bench.unattended(), bench.unattended()) == (True, False)
    assert [(each.blame, "stack_change" in each.cleared_by) for each in bench.conditions().values()] == [
        ("stack", True)
    ] * 2


def test_a_condition_that_was_cleared_meanwhile_stays_cleared(bench):
    bench.behave = lambda gpu, case: bench.forget() or ("wrong_result" if gpu.id == bench.one.id else "pass")
    assert bench.open("wrong_result").by_hand().blame == "hardware"
    assert bench.conditions() == {}
