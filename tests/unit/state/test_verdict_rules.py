"""The rules for verdicts hold through random sequences of events, and would not without their safeguards."""

from unittest import mock

import pytest

from tests.support.verdict_model.machine import run_sequences
from tests.support.verdict_model.mutants import MUTANTS

# In several parts, so that they can run side by side.
PARTS, SEQUENCES = 6, 500


@pytest.mark.parametrize("seed", range(PARTS))
def test_no_sequence_breaks_a_rule(seed):
    assert run_sequences(SEQUENCES, from_seed=seed) >= SEQUENCES


@pytest.mark.parametrize(("rule", "owner", "name", "mutant"), list(MUTANTS.values()), ids=list(MUTANTS))
def test_the_sequences_notice_a_missing_safeguard(rule, owner, name, mutant):
    with mock.patch.object(owner, name, mutant), pytest.raises(AssertionError, match=rule):
        run_sequences(10_000, from_seed=0, shrink=False)
