"""Noticing that an environment's files have changed, as they do while pip or conda is at work."""

import contextlib
import glob
import hashlib
import os
import shutil
from collections.abc import Iterator

from gpuwatchd.host.vendors import all_vendors
from gpuwatchd.model.environment import Environment, Software

CHANGED = "the environment's files changed meanwhile"
# What probes load, with each vendor's own. Installing anything else must neither cancel a round nor hide a
# failure.
_PACKAGES = ("torch", "pytorch", "triton", "transformers", "numpy")


def installation_stamp(environment: Environment) -> str:
    """A digest that changes when the interpreter, torch or one of their libraries is replaced.

    It cannot see files inside a container.
    """
    program = shutil.which(environment.argv[0], path=environment.variables.get("PATH"))
    if program is None:
        return "missing"
    facts = [_fact(program)]
    roots = [path for path in environment.variables.get("PYTHONPATH", "").split(":") if os.path.isabs(path)]
    if environment.kind != "command":
        prefix = glob.escape(os.path.dirname(os.path.dirname(program)))
        for layout in ("lib/python3*/site-packages", "lib/python3*/dist-packages"):
            roots += glob.glob(f"{prefix}/{layout}")
            roots += glob.glob(f"{prefix}/local/{layout}")
    packages = (*_PACKAGES, *(prefix for vendor in all_vendors() for prefix in vendor.package_prefixes))
    for root in roots:
        facts += (_fact(path) for path in _entries(root) if os.path.basename(path).startswith(packages))
        facts += (_fact(path) for folder in ("torch", "torch/lib") for path in _entries(f"{root}/{folder}"))
    return hashlib.sha256(os.fsencode("\n".join(sorted(facts)))).hexdigest()[:16]


def versions_of(software: Software | None) -> tuple[str | None, ...] | None:
    """The main versions, which are all that tells one container image from the next."""
    return (software.python, software.torch, software.runtime, software.transformers) if software else None


def _entries(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from (f"{folder}/{name}" for name in os.listdir(folder) if name != "__pycache__")


def _fact(path: str) -> str:
    # A folder's mtime is left out, because the first import changes it by creating a __pycache__.
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            details = os.stat(path)
            return f"{path} {details.st_size} {details.st_mtime_ns}"
    return path
