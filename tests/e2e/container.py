"""A Debian machine with a real systemd, booted by systemd-nspawn, with a clone and a user's torch in it."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.lab import REPOSITORY, eventually

TOOLS = REPOSITORY / ".e2e/systemd"
CLONE = "/root/gpuwatchd"
LAB_PYTHON = "/home/alice/lab/bin/python"
DOUBLES = "/srv/doubles"
STATE = "/var/lib/gpuwatchd"
CONFIG = "/etc/gpuwatchd/config.toml"
_SOURCE = ("gpuwatchd", "scripts", "systemd", "LICENSE", "Makefile", "README.md", "pyproject.toml")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CGROUPS = ("/sys/fs/cgroup", "/sys/fs/cgroup/systemd", "/sys/fs/cgroup/unified")
# nspawn ends with 133 when the machine asks to be rebooted.
_BOOT = """
for group in $CGROUPS; do echo $$ >"$group/cgroup.procs"; done
mount -t tmpfs tmpfs /run
while LD_LIBRARY_PATH=$LIBRARIES "$@"; [ $? = 133 ]; do :; done
"""
_SSH = """#!/bin/bash
echo "${{@: -2:1}}" >>{folder}/visited
init=$(pgrep --parent "$(pgrep --parent {supervisor})" --exact systemd 2>/dev/null)
[[ -S /proc/${{init:-none}}/root/run/systemd/private ]] || exit 255
{enter} "${{@: -1}}"
status=$?
# Killed by the shutdown, which to ssh is a lost connection.
exit $((status > 128 ? 255 : status))
"""


def copy_source(target):
    target.mkdir(parents=True)
    for name in _SOURCE:
        if (REPOSITORY / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(REPOSITORY / name, target / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(REPOSITORY / name, target)


class Container:
    def __init__(self):
        assert (TOOLS / "root.done").exists(), "run tests/e2e/install/systemd.sh first"
        self.folder = Path(tempfile.mkdtemp(prefix="gpuwatchd-container-"))
        self.root = self.folder / "root"
        self._cgroups = []
        self._process = None

    def boot(self):
        self._mount("tmpfs", self.folder, "mode=755")
        for name in ("root", "upper", "work"):
            (self.folder / name).mkdir()
        layers = f"lowerdir={TOOLS / 'root'},upperdir={self.folder}/upper,workdir={self.folder}/work"
        self._mount("overlay", self.root, layers)
        copy_source(self.path(CLONE))
        shutil.copytree(REPOSITORY / "tests/support/doubles/interpreter", self.path(DOUBLES))
        self.write("/etc/pip.conf", "[global]\nno-index = true\nfind-links = /srv/wheels\n")
        self.write("/etc/hosts", "127.0.0.1 localhost node\n")
        self.write("/etc/hostname", "node\n")
        self.path("/home/alice").mkdir()
        self.path("/usr/sbin/shutdown").symlink_to("../bin/systemctl")
        binds = [f"{TOOLS / 'wheels'}:/srv/wheels", f"{sys.prefix}:{Path(LAB_PYTHON).parents[1]}"]
        # The environment's interpreter is a link into this.
        binds += [sys.base_prefix] if sys.base_prefix != "/usr" else []
        self.path("/root").chmod(0o755)
        for parent in filter(lambda path: os.path.exists(f"{path}/cgroup.procs"), _CGROUPS):
            self._cgroups.append(Path(parent, self.folder.name))
            self._cgroups[-1].mkdir()
        libraries = next(self.root.glob("usr/lib/*/systemd/libsystemd-shared-*.so")).parent
        nspawn = [
            *(
                TOOLS / "nspawn/usr/bin/systemd-nspawn",
                "--directory",
                self.root,
                "--boot",
                "--private-network",
            ),
            *("--register=no", "--keep-unit", "--link-journal=no", "--resolv-conf=off", "--console=pipe"),
            *("--machine=node", "--capability=CAP_SYSLOG", *(f"--bind-ro={bind}" for bind in binds)),
        ]
        variables = {"PATH": _PATH, "CGROUPS": " ".join(map(str, self._cgroups)), "LIBRARIES": str(libraries)}
        with (self.folder / "console").open("w") as console:
            self._process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", _BOOT, "sh", *nspawn],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        eventually(self._has_booted, "the container to boot")
        self.sh("useradd --no-create-home alice && chown alice: /home/alice && chmod 755 /home/alice")
        return self

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def write(self, inside, text):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)

    def run(self, script, *, user=None):
        script = f"runuser {user} -c {shlex.quote(script)}" if user else script
        argv = [*_nsenter(str(_init(self._process.pid))), script]
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)

    def sh(self, script, *, user=None):
        done = self.run(script, user=user)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def json(self, script, *, user=None):
        done = self.run(f"{script} --json", user=user)
        assert done.stdout.startswith("{"), done.stdout + done.stderr
        return {**json.loads(done.stdout), "exit": done.returncode}

    def service(self, name):
        return self.sh(f"systemctl show --value --property={name} gpuwatchd")

    def journal(self):
        return self.sh("journalctl --sync; journalctl --unit=gpuwatchd --output=cat")

    def until_status(self, test):
        latest = {}

        def look():
            latest.clear()
            latest.update(self.json("sleep 1; gpuwatchd status"))
            return "error" not in latest and test(latest)

        try:
            eventually(look)
        except AssertionError:
            raise AssertionError(f"{latest}\n{self.journal()}") from None
        return latest

    def write_ssh(self):
        """A stand-in for ssh that runs the command in here, and notes the host that it was asked for."""
        program = self.folder / "ssh"
        enter = shlex.join(_nsenter("INIT")).replace("INIT", '"$init"')
        program.write_text(_SSH.format(folder=self.folder, supervisor=self._process.pid, enter=enter))
        program.chmod(0o755)
        return program

    def close(self):
        if self._process:
            with contextlib.suppress(psutil.NoSuchProcess):
                # The end of its first process ends all others in the container.
                os.kill(_init(self._process.pid) or self._process.pid, signal.SIGKILL)
            self._process.wait(120)
        for group in self._cgroups:
            eventually(lambda group=group: _remove_cgroup(group), "the container's processes to end")
        subprocess.run(["umount", "--lazy", self.folder], check=False)
        self.folder.rmdir()

    def _mount(self, kind, target, options):
        subprocess.run(["mount", "-t", kind, "-o", options, kind, target], check=True)

    def _has_booted(self):
        assert self._process.poll() is None, (self.folder / "console").read_text()
        state = _init(self._process.pid) and self.run("systemctl is-system-running --wait").stdout
        return state in ("running\n", "degraded\n")


def _nsenter(init):
    namespaces = ("--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "--root", "--wd")
    return ["nsenter", "--target", init, *namespaces, "env", "-i", f"PATH={_PATH}", "HOME=/root", "sh", "-c"]


def _init(supervisor):
    for nspawn in psutil.Process(supervisor).children():
        with contextlib.suppress(psutil.Error):
            return next((child.pid for child in nspawn.children() if child.name() == "systemd"), None)
    return None


def _remove_cgroup(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not group.exists()
