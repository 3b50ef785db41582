"""Compiling a stub of a vendor's library, once per test process."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path


@functools.cache
def compiled(source: str, soname: str, *defines: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="gpuwatchd-stub-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    library = folder / soname
    options = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-pthread", f"-Wl,-soname,{soname}"]
    options += (f"-D{name}" for name in defines)
    subprocess.run(["gcc", *options, "-o", library, Path(__file__).with_name(source)], check=True)
    return library


def write_state(path: Path, owners: dict[str, dict[str, object]]) -> None:
    """Write what stub_state.h reads: a key and its value on each line. None leaves a key out."""
    values = {f"{owner}.{key}": value for owner, own in owners.items() for key, value in own.items()}
    lines = (f"{key} {_spelt(value)}\n" for key, value in values.items() if value is not None)
    draft = path.with_suffix(".new")
    draft.write_text("\n" + "".join(lines), errors="surrogateescape")
    draft.replace(path)


def _spelt(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_spelt, value))
    return str(int(value) if isinstance(value, bool) else value)
