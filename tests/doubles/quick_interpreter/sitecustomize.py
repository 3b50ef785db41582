"""On PYTHONPATH, makes workers that need no torch. The bootstrap, the guard and the protocol stay real.

Every case passes unless the plan in TEST_PLAN has a fault `at` "import", "init" or "case".
`do` names a function of this module or of interpreter/faults.py. The "torch" is the JSON in
torch/version.py under TEST_SITE.
"""

import json
import os
import sys
import time
import types

SESSION = "gpuwatchd_worker.session"


def wrong(fault, result):
    result["outcome"] = "wrong_result"


def dawdle(fault, result):
    time.sleep(fault["seconds"])


def receive(fault, result):
    os.kill(os.getpid(), fault["signal"])


def wait_for_file(fault, result):
    while not os.path.exists(fault["path"]):
        time.sleep(0.02)


def flood(fault, result):
    """For ever, on the protocol's descriptor too."""
    while True:
        for descriptor in (1, 2, 3):
            os.write(descriptor, fault["text"].encode() * (60_000 // len(fault["text"])))


def detach(fault, result):
    """Leaves another program in a session of its own, with the worker's pipes."""
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            os.set_inheritable(3, True)
            os.execvp(fault["argv"][0], fault["argv"])
        os._exit(0)


def serve(request, channel):
    import faults
    from gpuwatchd_worker.cases import Case

    added = (wrong, dawdle, receive, wait_for_file, flood, detach)
    vars(faults).update({each.__name__: each for each in added})
    with open(os.environ["TEST_PLAN"]) as file:
        injector = faults.Injector(json.load(file)["faults"], os.environ["TEST_PLAN"])
    if request["task"] != "locate":
        injector.at("import")
        with open(os.path.join(os.environ["TEST_SITE"], "torch/version.py")) as file:
            torch = json.load(file)
        software = {"executable": sys.executable, "python": "3.11.0", "torch": torch["version"]}
        channel.send("facts", facts={**software, "vendor": "nvidia", "runtime_version": "12.4"})
        if request["options"] is not None:
            channel.send("inspected", facts={})
    if request["task"] == "probe":
        injector.at("init")
        channel.send("ready", device={"name": "Stand-in", "identity_confirmed": True})
        for case in (Case(**fields) for fields in request["cases"]):
            channel.send("start", case=case.key)
            result = {"outcome": torch["outcome"], "seconds": 0.001, "flops_verified": 2.0**62}
            injector.at("case", output=result)
            channel.send("result", case=case.key, **result)
    channel.send("done")


sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "interpreter"))
sys.modules[SESSION] = types.ModuleType(SESSION)
sys.modules[SESSION].serve = serve
