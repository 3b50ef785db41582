"""Writes the archive that installs gpuwatchd and runs its acceptance tests on a machine with no network."""

import argparse
import hashlib
import importlib.metadata
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

REPOSITORY = Path(__file__).resolve().parents[2]
# Beside gpuwatchd's own: what runs the acceptance tests, and pip, since Debian's Python comes without it.
TOOLS = ("pytest", "pip")
ACCEPTANCE = (
    "tests/__init__.py",
    "tests/gpu/*.py",
    "tests/support/__init__.py",
    "tests/support/doubles/__init__.py",
    "tests/support/doubles/silicon.py",
    "benchmarks/detection.py",
    "benchmarks/gemm_throughput.py",
    "benchmarks/side_by_side/__init__.py",
    "benchmarks/side_by_side/devices.py",
    "benchmarks/side_by_side/simple_checks.py",
)
MANUAL = ("README.md", "LICENSE", "docs/**/*.*")
# The wheels may need any glibc from the first of these to the second, which is Red Hat 8's.
GLIBC_MINORS = range(17, 29)


def pip(*words: str | Path) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *words]
    if subprocess.run(command, check=False).returncode:
        sys.exit("gpuwatchd: pip could not get every wheel, so no bundle was written; see its message above")


def download(wheels: Path, python: str, machine: str) -> None:
    platforms = [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in GLIBC_MINORS)]
    target = [
        "--only-binary=:all:",
        f"--python-version={python}",
        *(f"--platform={tag}" for tag in platforms),
    ]
    markers = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    wanted = [f"{next(wheels.glob('gpuwatchd-*.whl'))}[amd]", *TOOLS]
    while True:
        pip("download", "--dest", wheels, *target, *wanted)
        # pip judges a requirement's markers by the Python that runs it, and so misses those of an older one.
        missing = [each for each in unmet(wheels, markers) if each not in wanted]
        if not missing:
            return
        wanted += missing


def unmet(wheels: Path, markers: dict[str, str]) -> list[str]:
    present = {parse_wheel_filename(wheel.name)[0] for wheel in wheels.iterdir()}
    requirements = []
    for wheel in wheels.iterdir():
        (metadata,) = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
        requirements += map(Requirement, importlib.metadata.PathDistribution(metadata).requires or ())
    return [
        f"{each.name}{each.specifier}"
        for each in requirements
        if canonicalize_name(each.name) not in present
        if each.marker and each.marker.evaluate({**markers, "extra": ""})
    ]


def copy(patterns: tuple[str, ...], folder: Path) -> None:
    for path in (path for pattern in patterns for path in REPOSITORY.glob(pattern)):
        copied = folder / path.relative_to(REPOSITORY)
        copied.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copied)


def fill(folder: Path, python: str, machine: str) -> None:
    pip("wheel", "--no-deps", "--wheel-dir", folder / "wheels", REPOSITORY)
    download(folder / "wheels", python, machine)
    copy(ACCEPTANCE, folder / "acceptance")
    copy(MANUAL, folder)
    scripts = Path(__file__).parent
    shutil.copy(scripts / "install", folder)
    shutil.copy(scripts / "accept", folder / "acceptance")
    shutil.copy(scripts / "pytest.ini", folder / "acceptance")
    (folder / "TARGET").write_text(f"{python} {machine}\n")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    sums = (
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(folder)}\n" for path in files
    )
    (folder / "SHA256SUMS").write_text("".join(sums))


def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Or root would unpack it for whoever has the builder's user id there."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def python_version(text: str) -> str:
    if not (found := re.fullmatch(r"(3\.[1-9]\d)(\.\d+)?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is no version of Python from 3.10; write it like 3.12")
    return found[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", type=python_version, default=platform.python_version())
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default=platform.machine())
    parser.add_argument("--output", type=Path, default=REPOSITORY / "dist", help="the folder to write it to")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle")
        fill(folder, arguments.python_version, arguments.machine)
        version = parse_wheel_filename(next(folder.glob("wheels/gpuwatchd-*.whl")).name)[1]
        name = f"gpuwatchd-{version}-py{arguments.python_version}-{arguments.machine}"
        with tarfile.open(Path(scratch, "archive"), "w:gz") as archive:
            archive.add(folder, name, filter=as_roots)
        arguments.output.mkdir(parents=True, exist_ok=True)
        print(shutil.move(Path(scratch, "archive"), arguments.output / f"{name}.tar.gz"))


if __name__ == "__main__":
    main()
