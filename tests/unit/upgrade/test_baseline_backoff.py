"""Whatever keeps a measurement due, a GPU is not measured all day."""

from types import SimpleNamespace

import pytest

from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.daemon.scheduler import Scheduler
from gpuwatchd.model.gpu import CPU
from gpuwatchd.probing.plan import RoundPlan
from gpuwatchd.upgrade.baselines.keeper import BaselineKeeper

_DAY_SECONDS = 86400


@pytest.mark.parametrize(("finishes", "most"), [(True, 12), (False, 8)])
def test_a_measurement_that_is_always_due_gets_rarer(lab, monkeypatch, finishes, most):
    lab.configure("probes", interval="10m", full_interval="24h")
    lab.save()
    engine = SimpleNamespace(
        configuration=load_configuration(Overrides(config=str(lab.config))),
        leases=SimpleNamespace(is_free=lambda _: True),
        host=SimpleNamespace(probeable=lambda: [CPU]),
    )
    now = 0
    keeper = BaselineKeeper(engine, Scheduler(engine.configuration.settings).next_full_run, clock=lambda: now)
    monkeypatch.setattr(keeper, "_measure", lambda gpus, *_: gpus if finishes else [])
    due = {CPU: SimpleNamespace(environments=("lab",), full=True)}
    measured = []
    for now in range(0, 7 * _DAY_SECONDS, 300):
        measured += [now // _DAY_SECONDS] * keeper.measure(due, RoundPlan(), lambda: None)
    assert all(1 <= measured.count(day) <= most for day in range(7)), measured
