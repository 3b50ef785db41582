"""Plain torch programs that run in the environment under test, sent there as text. For Python 3.8.

The arguments are a function's name, the variables that select a GPU, and the function's argument.
"""

import base64
import importlib
import json
import os
import statistics
import sys
import tempfile
import time

_LOOP_SECONDS = 0.03
_LOOPS = 5


def job(torch, _):
    """Starts on a line from standard input, and holds the GPU until that closes."""
    say("waiting")
    sys.stdin.readline()
    torch.cuda.init()
    ones = torch.ones(512, 512, device="cuda")
    torch.cuda.synchronize()
    say("running")
    sys.stdin.read()
    say("right" if (ones @ ones).min().item() == 512 else "wrong")


def bare_loops(torch, results):
    """The seconds of one call for each of gpuwatchd's throughput results."""
    torch.cuda.init()
    with torch.no_grad():
        say([_seconds_per_call(torch, _call(torch, result)) for result in results])


def _call(torch, result):
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[result["dtype"]]

    def random(*keys):
        return torch.randn([result["shape"][key] for key in keys], device="cuda").to(dtype)

    if result["probe"] == "gemm":
        left, right = random("m", "k"), random("k", "n")
        return lambda: torch.matmul(left, right)
    operands = [random("batch", "heads", "tokens", "head_size") for _ in range(3)]
    return lambda: torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)


def _seconds_per_call(torch, call):
    def loop(calls):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    calls = max(1, round(_LOOP_SECONDS / min(loop(1) for _ in range(3))))
    return statistics.median(loop(calls) for _ in range(_LOOPS))


def benchmark(torch, argument):
    """The rows of one of gpuwatchd's benchmarks, whose code comes on standard input as a zip archive."""
    name, count = argument
    torch.cuda.init()
    with tempfile.NamedTemporaryFile(suffix=".zip") as archive:
        archive.write(base64.b64decode(sys.stdin.readline()))
        archive.flush()
        sys.path.insert(0, archive.name)
        device = importlib.import_module("benchmarks.side_by_side.devices").first_device()
        say(importlib.import_module(f"benchmarks.{name}").measure(device, count))


def say(value):
    # Marked, because images and modules print banners.
    print(f"\nanswer {json.dumps(value)}", flush=True)


if __name__ == "__main__":
    name, variables, argument = sys.argv[1], *map(json.loads, sys.argv[2:])
    os.environ.update(variables)
    import torch

    {"job": job, "bare_loops": bare_loops, "benchmark": benchmark}[name](torch, argument)
