"""The configuration that an install puts in place."""

import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil
import tomli_w

from gpuwatchd.config.settings import Settings
from gpuwatchd.config.toml_file import read_toml
from gpuwatchd.model.errors import UsageError

_HEADER = """\
# gpuwatchd's configuration. `gpuwatchd config` prints every setting.
# After a change: sudo systemctl reload gpuwatchd

# For a Prometheus on another host:
# listen = ":20835"
"""
_HELD_IDLE = """
[probes]
# Also probe a GPU whose processes have done no work for half an hour, such as a forgotten notebook's.
when_held_idle = true
"""
_UNDER_SLURM = """
# This host runs Slurm, and a GPU that a job has been given is the job's even while it idles. So
# probes.when_held_idle is off, and VERIFY_AFTER in the Slurm hooks' settings has GPUs probed between jobs.
"""
_DRAIN_ON_HARDWARE = """
[policy]
# Under Slurm or Kubernetes, also take the node out for a warning that an experiment pinned on a card.
drain_on = "hardware"
"""
_NO_ENVIRONMENT = """
# Nothing is probed until a Python that has torch is named:
# [[environment]]
# name = "lab"
# python = "/srv/venvs/lab/bin/python"
"""


def choose_config(
    target: Path, pythons: Sequence[str], given: Path | None, *, replace: bool, under_slurm: bool = False
) -> tuple[bytes | None, list[str]]:
    """What to write to `target`, or None to keep it, and what the admin should be told."""
    if replace and not (pythons or given):
        raise UsageError("--replace-config needs --config or --python; add one")
    if pythons and given:
        raise UsageError("--python and --config both give the configuration; drop one")
    if given:
        # A pipe would be empty by the second reading.
        if given.exists() and not given.is_file():
            raise UsageError(f"--config {given} is not a file; save the configuration in one")
        read_toml(given, Settings)
    paths = list(dict.fromkeys(map(_interpreter, pythons)))
    busy_policy = _UNDER_SLURM if under_slurm else _HELD_IDLE
    wanted = given.read_bytes() if given else first_config(paths, busy_policy + _DRAIN_ON_HARDWARE)
    if not os.path.lexists(target):
        return wanted, []
    present = target.read_bytes()
    if not replace and (present == wanted or not (paths or given)):
        return None, []
    if replace:
        return wanted, []
    # The unedited example contains nothing that the admin wrote, so it may be replaced. Its policy stays.
    for policies in map("".join, itertools.product(("", _HELD_IDLE, _UNDER_SLURM), ("", _DRAIN_ON_HARDWARE))):
        if present == first_config([], policies):
            return wanted if given else first_config(paths, policies), []
    if given:
        return None, [f"Kept {target}, which differs from {given}; --replace-config replaces it."]
    named = {entry.python for entry in read_toml(target, Settings).environment}
    return None, [
        f"Kept {target}, which does not name {path}; add an [[environment]] for it there."
        for path in paths
        if path not in named
    ]


def runs_slurm() -> bool:
    """Whether this is a Slurm node. It need have no slurm.conf, nor slurmd on root's PATH."""
    is_running = any(process.info["name"] == "slurmd" for process in psutil.process_iter(["name"]))
    return is_running or shutil.which("slurmd") is not None


def first_config(pythons: Sequence[str], policies: str = _HELD_IDLE + _DRAIN_ON_HARDWARE) -> bytes:
    tables: dict[str, str] = {}
    for python in pythons:
        name = stem = _name_of(Path(python))
        number = 1
        while name in tables:
            number += 1
            name = f"{stem}-{number}"
        tables[name] = "\n[[environment]]\n" + tomli_w.dumps({"name": name, "python": python})
    return (_HEADER + policies + ("".join(tables.values()) or _NO_ENVIRONMENT)).encode()


def _interpreter(python: str) -> str:
    if "/" not in python or not python.isprintable():
        raise UsageError(f"--python {python!r:.80} is no path; give one, such as /srv/venvs/lab/bin/python")
    # Never resolves links: only a venv's own path selects it.
    return os.path.abspath(os.path.expanduser(python.strip()))


def _name_of(python: Path) -> str:
    generic = ("bin", "venv", ".venv", "env", "usr", "local")
    names = (folder.name.strip() for folder in python.parents if folder.name not in generic)
    return next(filter(None, names), "system")
