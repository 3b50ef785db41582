"""Real comparisons of a stack that has not changed, and how long a snapshot takes.

Each snapshot is compared with the one before it. None may be regressed, and a snapshot of one device
must take under three minutes. Options that are not listed here go to `gpuwatchd snapshot`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from typing import Any

BUDGET_SECONDS = 180


def gpuwatchd(state: str, *words: str) -> Any:
    argv = [sys.executable, "-m", "gpuwatchd", *words, "--state-dir", state, "--json"]
    answer = json.loads(subprocess.run(argv, capture_output=True, check=False).stdout)
    if "error" in answer:
        sys.exit(answer["error"])
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--state-dir", help="keep the snapshots here")
    arguments, for_snapshot = parser.parse_known_args()
    seconds, verdicts, ratios = [], Counter[str](), []
    with tempfile.TemporaryDirectory() as scratch:
        state = arguments.state_dir or scratch
        for number in range(arguments.count + 1):
            start = time.monotonic()
            snapshot = gpuwatchd(state, "snapshot", f"s{number}", "--replace", *for_snapshot)
            seconds.append((time.monotonic() - start) / len(snapshot["runs"]))
            if number:
                comparison = gpuwatchd(state, "compare", f"s{number - 1}", f"s{number}")
                verdicts[comparison["verdict"]] += 1
                ratios += (speed["ratio"] for speed in comparison["speeds"])
                print(
                    f"{number}: {comparison['verdict']} ({comparison['summary']}), {seconds[-1]:.0f} s",
                    flush=True,
                )
    print(", ".join(f"{verdicts[each]} {each}" for each in ("regressed", "inconclusive", "improved", "same")))
    print(f"speed ratios from {min(ratios):.2f} to {max(ratios):.2f}")
    median = statistics.median(seconds)
    print(
        f"a snapshot: {median:.0f} s, {median / BUDGET_SECONDS:.2f} of the budget; worst {max(seconds):.0f} s"
    )


if __name__ == "__main__":
    main()
