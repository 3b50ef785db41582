"""Every quick case over many seeds on a healthy device. The target is no false alarm in 200.

Without --mode it needs only torch, so that any environment's Python can run it.
"""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks.side_by_side.devices import first_device
from gpuwatchd.worker.cases import EMPTY_ROWS, QUICK_PROBES, cases_of
from gpuwatchd.worker.facts import torch_release
from gpuwatchd.worker.session import run_case


def become_stand_in(modes: "list[str]") -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support/doubles/interpreter"))
    import stand_in_gpu

    gpu = {"vendor": "nvidia", "mask": "", "properties": {"name": "Stand-in"}, "modes": modes}
    stand_in_gpu.install([gpu], lambda: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="?", type=int, default=200)
    parser.add_argument("--mode", action="append", help="run on the stand-in GPU, in this sound mode")
    parser.add_argument("--small", action="store_true", help="use a CPU's shapes on a GPU too")
    arguments = parser.parse_args()
    if arguments.mode:
        become_stand_in(arguments.mode)
    device, alarms = first_device(), 0
    for probe in QUICK_PROBES:
        cases = cases_of(probe, small=arguments.small or not device.is_gpu)
        # Their NaN is a true finding.
        cases = [case for case in cases if case.variant != EMPTY_ROWS or torch_release() >= (2, 5)]
        ratios, unverified, uneven = [(0.0, "all skipped")], 0, 0
        for seed in range(arguments.seeds):
            for case in cases:
                result = run_case(case, device, seed)
                if result["outcome"] == "pass":
                    ratios.append((result["error_ratio"], case.name))
                    unverified += result["deterministic"] is False
                    uneven += result["uniform"] is False
                elif result["outcome"] != "skipped":
                    alarms += 1
                    print(f"seed {seed}, {case.key}: {result}")
        ratio, name = max(ratios)
        print(
            f"{probe}: {len(ratios) - 1} passes, {unverified} not deterministic and {uneven} not uniform; "
            f"the worst error is {ratio:.2f} of its bound ({name})",
            flush=True,
        )
    print(f"torch {torch.__version__}: {alarms} false alarms in {arguments.seeds} seeds")
    sys.exit(alarms > 0)


if __name__ == "__main__":
    main()
