"""`netcheck` on several nodes, each with an environment of its own in which faults can be planted."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.lab import GPUWATCHD, Interpreter

_TORCHRUN = str(Path(sys.executable).with_name("torchrun"))


class Job:
    def __init__(self, folder, network):
        self.network = network
        self.pythons = {name: Interpreter(folder / f"{name}.json", []) for name in network.names}
        self._folder = folder
        self._runs = 0
        # One script for all, as a launcher starts it. A node whose marker exists never starts the command.
        self._script = folder / "on-each-node"
        variables = self.pythons["n1"].variables | {"TEST_PLAN": f"{folder}/$(hostname).json"}
        exports = " ".join(f'{name}="{value}"' for name, value in variables.items())
        command = shlex.join([GPUWATCHD, "netcheck", f"--sysroot={folder}/empty", "--user=root"])
        self._script.write_text(
            f'#!/bin/sh\n[ -e "{folder}/absent-$(hostname)" ] || {exports} exec {command} "$@"\n'
        )
        self._script.chmod(0o755)
        (folder / "empty").mkdir()

    def never_start(self, name):
        (self._folder / f"absent-{name}").touch()

    def under_torchrun(self, *options, nodes=None):
        """The report, with whether each node's launcher succeeded under "succeeded"."""
        names, self._runs = self.network.names[:nodes], self._runs + 1
        launch = [
            f"--nnodes={len(names)}",
            "--master-addr=n1",
            f"--master-port={29500 + self._runs}",
            "--no-python",
        ]
        started = [
            self._start(name, [_TORCHRUN, *launch, f"--node-rank={rank}", *self._command(options)], {})
            for rank, name in enumerate(names)
        ]
        outputs = [process.communicate(timeout=900) for process in started]
        assert outputs[0][0], outputs[0][1]
        assert not any(out for out, _ in outputs[1:])
        return {**json.loads(outputs[0][0]), "succeeded": [process.returncode == 0 for process in started]}

    def under_slurm(self, cluster, *options):
        """The report, with srun's exit status under "exit"."""
        count = len(self.network.names)
        done = cluster.attempt("srun", f"--nodes={count}", "--ntasks-per-node=1", *self._command(options))
        assert done.stdout, done.stderr
        return {**json.loads(done.stdout), "exit": done.returncode}

    def by_hand(self, *options, nodes, ranks=None, python=sys.executable):
        """Each node's finished process, as started with the four variables and no launcher."""
        started = []
        for rank in range(nodes) if ranks is None else ranks:
            job = {"RANK": str(rank), "WORLD_SIZE": str(nodes), "MASTER_ADDR": "n1", "MASTER_PORT": "29400"}
            started.append(
                self._start(self.network.names[rank], [self._script, f"--python={python}", *options], job)
            )
        outputs = [process.communicate(timeout=900) for process in started]
        return [
            subprocess.CompletedProcess(p.args, p.returncode, *o)
            for p, o in zip(started, outputs, strict=True)
        ]

    def _command(self, options):
        return [str(self._script), f"--python={sys.executable}", "--json", *options]

    def _start(self, name, argv, variables):
        return subprocess.Popen(
            [*self.network.enter(name), *argv],
            env={"PATH": os.environ["PATH"], "HOME": str(self._folder), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )


def verdicts(report):
    """Those that are not `passed`, by rank."""
    return {node["rank"]: node["verdict"] for node in report["nodes"] if node["verdict"] != "passed"}
