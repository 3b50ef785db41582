"""The first code that runs in a worker. It reads the rest of this package from standard input."""

import importlib
import importlib.util
import json
import sys
import types
from typing import Any

if sys.version_info < (3, 8):  # noqa: UP036
    sys.exit("gpuwatchd needs Python 3.8 or newer in an environment, and this is " + sys.version.split()[0])

# Not `gpuwatchd`: the environment may hold another release of that.
PACKAGE = "gpuwatchd_worker"


class ShippedModules:
    """An import finder and loader that serves modules from a mapping of relative path to source."""

    def __init__(self, sources: "dict[str, str]") -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        stem = name.replace(".", "/")
        for origin, is_package in ((stem + "/__init__.py", True), (stem + ".py", False)):
            if origin in self._sources:
                loader: Any = self
                return importlib.util.spec_from_loader(name, loader, origin=origin, is_package=is_package)
        return None

    def modules_in(self, package: str) -> "list[str]":
        folder = package.replace(".", "/")
        paths = (origin.rpartition("/") for origin in self._sources)
        return [file[: -len(".py")] for parent, _, file in paths if parent == folder and file[0] != "."]

    def create_module(self, spec: Any) -> None:
        return None

    def get_source(self, name: str) -> str:
        return self._sources[self.find_spec(name).origin]

    def exec_module(self, module: types.ModuleType) -> None:
        spec: Any = module.__spec__
        exec(compile(self._sources[spec.origin], spec.origin, "exec"), vars(module))


if __name__ == "__main__":
    payload = json.loads(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
    sys.meta_path.insert(0, ShippedModules(payload["sources"]))
    importlib.import_module(PACKAGE + ".guard").main(payload["request"])
