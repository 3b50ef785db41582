"""Random sequences of events against the rules for verdicts. The target is no broken rule in 100,000.

It then undoes each safeguard in turn, and counts the sequences until a rule breaks.
"""

import argparse
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from tests.support.verdict_model import machine
from tests.support.verdict_model.mutants import MUTANTS

# A seed stops at its first broken rule and runs on one core, so there are many short ones.
_SEQUENCES_A_SEED = 1000


def broken_rule(seed: int) -> str | None:
    """The shortest sequence found that breaks a rule, if any does."""
    try:
        machine.run_sequences(_SEQUENCES_A_SEED, from_seed=seed)
    except AssertionError as error:
        return f"seed {seed}: {''.join(traceback.format_exception_only(error))}"
    return None


def sequences_to_notice(mutant: str, seed: int) -> int | None:
    _, owner, name, replacement = MUTANTS[mutant]
    with (
        mock.patch.object(owner, name, replacement),
        mock.patch.object(machine, "World", wraps=machine.World) as worlds,
    ):
        try:
            machine.run_sequences(5 * _SEQUENCES_A_SEED, from_seed=seed, shrink=False)
        except AssertionError:
            # Hypothesis runs the failing sequence once more, to report it.
            return worlds.call_count - 1
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", nargs="?", type=int, default=100_000)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    arguments = parser.parse_args()
    first, began, broken = arguments.first_seed, time.monotonic(), 0
    seeds = range(first, first + -(-arguments.sequences // _SEQUENCES_A_SEED))
    with ProcessPoolExecutor(arguments.processes) as pool:
        for report in filter(None, pool.map(broken_rule, seeds)):
            broken += 1
            print(report, flush=True)
        print(
            f"{len(seeds)} seeds of {_SEQUENCES_A_SEED} sequences, each of up to {machine.STEPS} steps: "
            f"{broken} broke a rule ({time.monotonic() - began:.0f} s)",
            flush=True,
        )
        missed = 0
        for mutant in MUTANTS:
            counts = list(pool.map(sequences_to_notice, [mutant] * 5, range(first, first + 5)))
            missed += None in counts
            print(f"{mutant}: noticed after {counts} sequences", flush=True)
    sys.exit(broken + missed > 0)


if __name__ == "__main__":
    main()
