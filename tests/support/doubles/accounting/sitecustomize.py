"""Before ../interpreter on PYTHONPATH, makes opening a stand-in GPU wait until the stub driver lists it."""

import os
import runpy
import time

import faults

runpy.run_path(os.path.join(os.path.dirname(faults.__file__), "sitecustomize.py"))
_act = faults.Injector.at


def _open_a_context(injector, place, *details):
    if place == "init":
        masks = os.environ.get("ROCR_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"]
        request = os.path.join(os.environ["TEST_CONTEXTS"], f"{os.getpid()} {masks}")
        open(request, "w").close()
        while os.path.exists(request):
            time.sleep(0.01)
    _act(injector, place, *details)


faults.Injector.at = _open_a_context
