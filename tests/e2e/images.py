"""Building deploy/container with Buildah and running the result, with no engine, registry or network.

The base stands in for a vendor's image: a small Debian whose python3 is the one that runs these tests.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.lab import REPOSITORY

_DOWNLOADS = REPOSITORY / ".e2e/image"
_SHARED = {sys.prefix, sys.base_prefix, str(_DOWNLOADS / "wheels")} - {"/usr"}
_BASE_VOLUMES = [f"--volume={path}:{path}:ro" for path in _SHARED]
_BASE_VARIABLES = {
    "PATH": f"/usr/local/bin:{Path(sys.executable).parent}:/usr/bin:/bin",
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": _DOWNLOADS / "wheels",
    "OMP_NUM_THREADS": "1",
}


class Images:
    def __init__(self, folder):
        self._argv = [
            "buildah",
            f"--root={folder}/root",
            f"--runroot={folder}/run",
            "--storage-driver=overlay",
        ]
        self._variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
        self._variables["BUILDAH_ISOLATION"] = "chroot"
        self._running = []

    def build(self):
        base = self._buildah("from", "scratch")
        self._buildah("add", base, _DOWNLOADS / "root.tar", "/")
        self._buildah("config", *(f"--env={name}={value}" for name, value in _BASE_VARIABLES.items()), base)
        self._buildah("commit", "--rm", base, "localhost/base")
        for name in ("cuda", "rocm"):
            self._buildah(
                "build",
                "--pull-never",
                "--build-arg=BASE=localhost/base",
                f"--file={REPOSITORY}/deploy/container/Containerfile.{name}",
                f"--tag=localhost/{name}",
                *_BASE_VOLUMES,
                REPOSITORY,
            )

    def settings(self, image):
        return json.loads(self._buildah("inspect", "--type=image", f"localhost/{image}"))["OCIv1"]["config"]

    def container(self, image, volumes):
        """Return a function that gives the command line for running a program in it."""
        name = self._buildah("from", "--pull-never", f"localhost/{image}")
        mounts = [*_BASE_VOLUMES, *(f"--volume={source}:{target}" for target, source in volumes.items())]
        return lambda *argv: [*self._argv, "run", *mounts, name, "--", *argv]

    def run(self, argv):
        return subprocess.run(argv, env=self._variables, capture_output=True, text=True, timeout=600)

    def start(self, argv, log):
        with log.open("w") as stream:
            self._running.append(
                subprocess.Popen(
                    argv, env=self._variables, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream
                )
            )
        return self._running[-1]

    def stop(self):
        while self._running:
            process = self._running.pop()
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
                process.wait()

    def _buildah(self, *words):
        done = self.run([*self._argv, *words])
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()
