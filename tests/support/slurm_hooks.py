"""deploy/slurm, installed for one made-up machine and started as slurmd starts it."""

import shutil
import subprocess

from tests.support.lab import GPUWATCHD, REPOSITORY


class Hooks:
    def __init__(self, lab, **settings):
        self.folder = lab.folder / "hooks"
        shutil.copytree(REPOSITORY / "deploy/slurm", self.folder)
        # The test machine may be far too busy for the default deadline.
        self.settings = {"GPUWATCHD": GPUWATCHD, "CONFIG": lab.config, "TIMEOUT_SECONDS": 100}
        self.configure(**settings)
        lab.save()

    def configure(self, **settings):
        self.settings |= settings
        (self.folder / "settings").write_text("".join(f"{k}={v}\n" for k, v in self.settings.items()))

    def run(self, hook, **variables):
        """Return what it printed. Slurm waits for the pipe to close, and so does this."""
        done = subprocess.run(
            [self.folder / hook],
            env={"SLURMD_NODENAME": "n1"} | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout
