"""On PYTHONPATH, makes workers that need no torch and whose results are as large as a healthy GPU's.

Every case passes, with each measurement that the real probe gives it. TEST_VENDOR is the build of "torch".
"""

import math
import os
import random
import sys
import types

SESSION = "gpuwatchd_worker.session"
_COPIES = ("memory", "transfer", "multi_gpu")
_PACKAGES = ("numpy", "triton", "tokenizers", "safetensors", "accelerate", "flash_attn", "blas", "dnn", "ccl")


def result_of(case):
    from gpuwatchd_worker.cases import THROUGHPUT, ladder

    shape = case.shape or ladder(case.probe, small=False)[-1]
    work = 2 * math.prod(shape.values())
    seconds = (work * 1e-14 if case.variant == THROUGHPUT else 0.0003) * random.uniform(0.995, 1.005)
    bound = random.uniform(0.001, 0.1)
    error = bound * random.uniform(0.01, 0.2)
    return {
        "outcome": "pass",
        "seconds": seconds,
        "bytes_per_second" if case.probe in _COPIES else "flops_per_second": work / seconds,
        "peak_memory_bytes": random.randrange(1 << 20, 1 << 30),
        "device_seconds": 3 * seconds,
        "tensor": "output",
        "error": error,
        "error_bound": bound,
        "error_ratio": error / bound,
        "shape": shape,
        "backend": case.backend,
    }


def serve(request, channel):
    from gpuwatchd_worker.cases import Case

    if request["task"] != "locate":
        software = {
            "executable": sys.executable,
            "python": "3.11.0",
            "torch": "2.6.0",
            "transformers": "4.57.0",
            "vendor": os.environ["TEST_VENDOR"],
            "runtime_version": "6.4" if os.environ["TEST_VENDOR"] == "amd" else "12.4",
            "components": dict.fromkeys(_PACKAGES, "1.2.3"),
        }
        channel.send("facts", facts=software)
        if request["options"] is not None:
            channel.send("inspected", facts={})
    if request["task"] == "probe":
        channel.send("ready", device={"name": "Stand-in", "identity_confirmed": True})
        for case in (Case(**fields) for fields in request["cases"]):
            channel.send("start", case=case.key)
            channel.send("result", case=case.key, **result_of(case))
    channel.send("done")


sys.modules[SESSION] = types.ModuleType(SESSION)
sys.modules[SESSION].serve = serve
