"""A whole `gpuwatchd check` beside `python -c "import torch"`, in turns. The target is at most 2.5 times."""

import statistics
import subprocess
import sys
import tempfile
import time

PAIRS = 7


def seconds(*argv: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *argv], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as state:
        check = ("-m", "gpuwatchd", "check", "--config", "/dev/null", "--state-dir", state)
        pairs = [(seconds("-c", "import torch"), seconds(*check)) for _ in range(PAIRS)]
    imports, rounds = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"import torch {imports:.2f} s, quick round {rounds:.2f} s: {rounds / imports:.2f} times")


if __name__ == "__main__":
    main()
