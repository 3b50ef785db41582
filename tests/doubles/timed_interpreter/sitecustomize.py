"""On PYTHONPATH, makes workers that need no torch and whose GPUs are as fast as the JSON in TEST_STACK says.

torch, components   what the environment reports
slow                by visibility mask, or "" for all: how many times longer each call takes
top                 the rung on which a throughput case settles
broken              by case: the error that it raises; with "rungs_only", only while it is being timed
log                 a file that gets this stack's name and the worker's first case
"""

import json
import math
import os
import random
import sys
import types

SESSION = "gpuwatchd_worker.session"
_SECONDS_AN_OPERATION = 1e-14


def result_of(case, stack, factor):
    from gpuwatchd_worker.cases import RUNG, THROUGHPUT, ladder

    error = stack["broken"].get(f"{case.probe}/{case.name}")
    if error and (RUNG in case.options or not stack.get("rungs_only")):
        return {"outcome": "error", "message": error, "traceback": error}
    if case.variant != THROUGHPUT:
        return {"outcome": "pass", "seconds": 0.001}
    shape = case.shape or ladder(case.probe, small=False)[: stack["top"] + 1][-1]
    flops = 2 * math.prod(shape.values())
    seconds = flops * _SECONDS_AN_OPERATION * factor
    return {"outcome": "pass", "seconds": seconds, "flops_per_second": flops / seconds, "shape": shape}


def serve(request, channel):
    from gpuwatchd_worker.cases import Case

    with open(os.environ["TEST_STACK"]) as file:
        stack = json.load(file)
    if request["task"] != "locate":
        software = {
            "executable": sys.executable,
            "python": "3.11.0",
            "vendor": "nvidia",
            "runtime_version": "12.4",
        }
        channel.send("facts", facts={**software, "torch": stack["torch"], "components": stack["components"]})
        if request["options"] is not None:
            channel.send("inspected", facts={})
    if request["task"] == "probe":
        slow, cases = stack["slow"], [Case(**fields) for fields in request["cases"]]
        factor = slow.get(os.environ["CUDA_VISIBLE_DEVICES"], slow.get("", 1)) * random.uniform(0.995, 1.005)
        with open(stack["log"], "a") as log:
            print(stack["name"], cases[0].key, file=log)
        channel.send("ready", device={"name": "Stand-in", "identity_confirmed": True})
        for case in cases:
            channel.send("start", case=case.key)
            channel.send("result", case=case.key, **result_of(case, stack, factor))
    channel.send("done")


sys.modules[SESSION] = types.ModuleType(SESSION)
sys.modules[SESSION].serve = serve
