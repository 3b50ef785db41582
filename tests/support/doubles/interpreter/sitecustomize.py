"""On PYTHONPATH, makes an interpreter follow the plan in the file TEST_PLAN once it imports torch."""

import importlib.util
import json
import os
import sys


class AfterTorchImport:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        if spec:
            import_torch = spec.loader.exec_module
            spec.loader.exec_module = lambda module: follow_plan(lambda: import_torch(module))
        return spec


def follow_plan(import_torch):
    import faults

    with open(os.environ["TEST_PLAN"]) as file:
        plan = json.load(file)
    injector = faults.Injector(plan["faults"], os.environ["TEST_PLAN"])
    injector.at("import")
    import_torch()
    if plan["gpus"]:
        import stand_in_gpu

        stand_in_gpu.install(plan["gpus"], lambda: injector.at("init"))
    injector.watch_all_reduces()
    injector.watch_operators()


if "TEST_PLAN" in os.environ:
    sys.meta_path.insert(0, AfterTorchImport())
