"""A real Slurm controller in a folder, with one node, n1, or with several in network namespaces."""

import os
import re
import socket
import stat
import subprocess

from tests.e2e.nodes import SWITCH
from tests.support.lab import eventually

_COMMON = """\
ClusterName=test
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
BatchStartTimeout=120
MpiDefault=none
MailProg=/bin/true
RebootProgram=/bin/true
ReturnToService=0
"""
_ONE_NODE = """\
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
{health_check}
Prolog={hooks}/prolog
Epilog={hooks}/epilog
GresTypes=gpu,shard
NodeName=n1 NodeAddr=127.0.0.1 NodeHostname={host} CPUs=4 Gres=gpu:{count},shard:{shards}
PartitionName=all Nodes=n1 Default=YES
"""


class Cluster:
    def __init__(self, folder, hooks, device_names, *, health_checks):
        self.folder = folder
        self._servers = []
        conf = folder / "slurm.conf"
        self._variables = {"PATH": "/usr/sbin:/usr/bin:/bin", "SLURM_CONF": str(conf)}
        hooks.configure(SLURM_CONF=conf)
        for name in ("state", "spool/n1", "dev"):
            (folder / name).mkdir(parents=True)
        # Slurm tells a prolog only of GPUs that are devices. These are /dev/null and /dev/zero.
        for name, minor in zip(device_names, (3, 5), strict=False):
            os.mknod(folder / "dev" / name, stat.S_IFCHR | 0o600, os.makedev(1, minor))
        count = len(device_names)
        lines = [f"Name=gpu File={folder}/dev/{name}\n" for name in device_names]
        (folder / "gres.conf").write_text("".join(lines) + f"Name=shard Count={2 * count}\n")
        health_check = f"HealthCheckProgram={hooks.folder}/health-check\nHealthCheckInterval=3"
        conf.write_text(
            (_COMMON + _ONE_NODE).format(
                host=socket.gethostname().partition(".")[0],
                folder=folder,
                hooks=hooks.folder,
                health_check=health_check if health_checks else "",
                count=count,
                shards=2 * count,
            )
        )

    def start(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through scripts/e2e"
        # With only 127.0.0.1, getaddrinfo concludes that there is no IPv4.
        self.run("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")
        self._start_controller()
        self._serve("slurmd", "-D", "-N", "n1")
        self.until("IDLE")

    def _start_controller(self):
        self.run("mungekey", "--create", f"--keyfile={self.folder}/munge.key")
        files = (f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        self._serve("munged", "--foreground", "--force", f"--socket={self.folder}/munge.sock", *files)
        eventually((self.folder / "munge.sock").exists, "munged")
        self._serve("slurmctld", "-D", "-c")
        eventually(lambda: "is UP" in self.run("scontrol", "ping", check=False), "slurmctld")

    def stop(self):
        if self._servers:
            self.run("scancel", "--partition=all", check=False)
            eventually(lambda: not self.run("squeue", "--noheader", check=False), "the jobs to end")
        for server in reversed(self._servers):
            server.kill()
            server.wait()

    def attempt(self, *argv):
        return subprocess.run(
            [*self._enter(SWITCH), *argv],
            env=self._variables,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=600,
        )

    def run(self, *argv, check=True):
        done = self.attempt(*argv)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def update(self, *words):
        self.run("scontrol", "update", "nodename=n1", *words)

    def node(self, name="n1"):
        """Its state and its reason."""
        text = self.run("scontrol", "show", "node", name)
        reason = re.search(r"Reason=(.*) \[", text)
        return re.search(r"State=(\S+)", text)[1], reason and reason[1]

    def until(self, state):
        eventually(lambda: self.node()[0] == state, f"the node to be {state}")
        return self.node()[1]

    def start_job(self, *options):
        """Return the number of a job that runs until `end_job`."""
        script = "touch started-$SLURM_JOB_ID; until [ -e end-$SLURM_JOB_ID ]; do sleep 0.2; done"
        job = self.run("sbatch", "--parsable", *options, "--wrap", script)
        eventually((self.folder / f"started-{job}").exists, "the job to start")
        return job

    def end_job(self, job):
        """Return once its epilog has ended."""
        (self.folder / f"end-{job}").touch()
        eventually(lambda: "JobState=COMPLETED" in self.run("scontrol", "show", "job", job), "the job's end")

    def _enter(self, place):
        return []

    def _serve(self, *argv, place=SWITCH):
        with (self.folder / f"{argv[0]}-{place}.log").open("w") as log:
            self._servers.append(
                subprocess.Popen(
                    [*self._enter(place), *argv], env=self._variables, cwd=self.folder, stdout=log, stderr=log
                )
            )


class Nodes(Cluster):
    """A slurmd on each node of `network`, and no hooks. `lines` describe the nodes and partitions."""

    def __init__(self, folder, network, *lines):
        self.folder, self._network, self._servers = folder, network, []
        self._variables = {"PATH": "/usr/sbin:/usr/bin:/bin", "SLURM_CONF": str(folder / "slurm.conf")}
        for name in ("state", *(f"spool/{node}" for node in network.names)):
            (folder / name).mkdir(parents=True)
        own = (f"SlurmctldHost={SWITCH}", "GresTypes=gpu", *lines)
        (folder / "slurm.conf").write_text(
            _COMMON.format(folder=folder) + "".join(f"{line}\n" for line in own)
        )

    def start(self):
        self._start_controller()
        for name in self._network.names:
            self._serve("slurmd", "-D", "-N", name, place=name)
        for name in self._network.names:
            eventually(lambda name=name: self.node(name)[0] == "IDLE", f"{name} to be idle")

    def _enter(self, place):
        return self._network.enter(place)
