"""One machine's life under a real systemd, in order: install, run, reload, freeze, upgrade, remove."""

import json
import re

import pytest

from tests.e2e.container import CLONE, CONFIG, LAB_PYTHON, STATE, Container
from tests.support.lab import eventually

INSTALL = f"{CLONE}/scripts/install-service"
CAP_SYSLOG = 1 << 34
# The built-in probes have run under the sandbox by the time that this is in use.
QUICK = """
[probes]
full = false
[[silence]]
case = "gemm"
reason = "slow"
[[silence]]
case = "attention"
reason = "slow"
"""
# Run as a worker is, before it: notes what the sandbox allows.
WITNESS = """\
import json, mmap, os, resource, shutil, socket, subprocess, sys, tempfile

def works(action):
    try:
        action()
    except (OSError, subprocess.CalledProcessError):
        return False
    return True

def write_in(folder):
    os.makedirs(folder, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()

def run_from(folder):
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        subprocess.run([shutil.copy("/bin/true", scratch)], check=True)

caches = [value for name, value in os.environ.items() if "CACHE" in name or name == "HF_HOME"]
miopen = os.path.expanduser("~/.cache/miopen")
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
facts = {
    "uid": os.getuid(),
    "capabilities": int(status["CapPrm"], 16) | int(status["CapAmb"], 16),
    "core": resource.getrlimit(resource.RLIMIT_CORE)[1],
    "caches": caches,
    "compiled code": all(works(lambda: run_from(f)) for f in [*caches, miopen, "/tmp"]),
    "jit memory": works(lambda: mmap.mmap(-1, 4096, prot=mmap.PROT_WRITE | mmap.PROT_EXEC)),
    "memfd": works(lambda: os.memfd_create("cuda")),
    "shared memory": works(lambda: write_in("/dev/shm")),
    "interfaces": works(lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)),
    "other processes": works(lambda: open("/proc/1/cgroup").read()),
    "gpu": works(lambda: open("/dev/dri/renderD128", "r+b", buffering=0)),
    "write home": works(lambda: write_in("/home/alice/open-to-all")),
    "write system": works(lambda: write_in("/srv/open-to-all")),
    "namespaces": works(lambda: subprocess.run("unshare -Urm mount -t tmpfs x /mnt".split(), check=True)),
}
with open(os.path.expanduser(f"~/{os.getpid()}.json"), "w") as file:
    json.dump(facts, file)
os.replace(file.name, os.path.expanduser("~/witness.json"))
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="module")
def machine():
    container = Container()
    try:
        container.boot()
        # Stand-ins with the real ones' names and modes. The account database has no group render yet.
        container.sh("! getent group render && touch /dev/kmsg && mkdir /dev/dri")
        container.sh("mknod -m 660 /dev/dri/renderD128 c 1 3 && chgrp video /dev/dri/renderD128")
        container.sh("mkdir -m 777 /home/alice/open-to-all /srv/open-to-all")
        yield container
    finally:
        container.close()


def make(machine, target, arguments=""):
    return machine.run(f"umask 077; make -C {CLONE} {target} ARGS='{arguments}'")


def witnessed(machine):
    return json.loads(machine.path(f"{STATE}/witness.json").read_text())


def change_source(machine, file, old, new):
    path = machine.path(f"{CLONE}/gpuwatchd/{file}")
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def test_a_closed_home_is_named_with_its_remedy_and_nothing_is_installed(machine):
    machine.sh("chmod 750 /home/alice")
    done = make(machine, "install", f"--python {LAB_PYTHON} --python /srv/none/bin/python")
    assert done.returncode != 0
    assert "gpuwatchd may not enter /home/alice" in done.stdout, done.stdout + done.stderr
    assert "/srv/none/bin/python does not exist" in done.stdout
    assert machine.service("LoadState") == "not-found"
    assert not machine.path(CONFIG).exists()
    machine.sh(re.search(r"`(sudo setfacl[^`]*)`", done.stdout)[1])


def test_one_command_installs_a_service_that_completes_a_round(machine):
    done = make(machine, "install", f"--python {LAB_PYTHON}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"lab: Python 3\S+, torch \d", done.stdout)
    assert (machine.service("ActiveState"), machine.service("UnitFileState")) == ("active", "enabled")
    status = machine.until_status(lambda status: status["health"] != "unknown")
    assert status["health"] == "healthy", status["findings"]
    passed = {result["probe"] for result in status["results"] if result["outcome"] == "pass"}
    assert passed >= {"gemm", "attention", "cross_entropy"}


def test_the_unit_is_valid_and_its_exposure_is_under_four(machine):
    machine.sh("systemd-analyze verify --recursive-errors=no /etc/systemd/system/gpuwatchd.service")
    machine.sh("systemd-analyze security --threshold=39 gpuwatchd.service")


def test_the_daemon_is_unprivileged_but_reads_the_kernel_log(machine):
    process = f"/proc/{machine.service('MainPID')}"
    status = dict(line.split(":", 1) for line in machine.sh(f"cat {process}/status").splitlines())
    assert status["Uid"].split()[0] == machine.sh("id -u gpuwatchd")
    assert int(status["CapEff"], 16) == int(status["CapBnd"], 16) == CAP_SYSLOG
    groups = machine.sh(f"getent group {status['Groups']} | cut -d: -f1").split()
    assert sorted(groups) == ["gpuwatchd", "render", "video"]
    assert "/dev/kmsg" in machine.sh(f"readlink {process}/fd/* || true").split()


def test_a_reload_takes_a_new_configuration_and_refuses_a_wrong_one(machine):
    before = machine.service("MainPID")
    machine.write(CONFIG, "[probes]\nintervall = 1\n")
    assert machine.run("systemctl reload gpuwatchd").returncode != 0
    eventually(lambda: "reload refused" in machine.journal())
    machine.write("/srv/witness.py", WITNESS)
    command = json.dumps(["/usr/bin/python3", "/srv/witness.py", LAB_PYTHON])
    machine.write(CONFIG, f'{QUICK}[[environment]]\nname = "watched"\ncommand = {command}\n')
    eventually(lambda: machine.service("ActiveState") == "active")
    machine.sh("systemctl reload gpuwatchd")
    machine.until_status(lambda s: s["environments"][0]["name"] == "watched" and s["health"] == "healthy")
    assert machine.service("MainPID") == before


def test_workers_have_what_gpu_work_needs_and_no_more(machine):
    facts = witnessed(machine)
    needed = ("compiled code", "jit memory", "memfd", "shared memory", "interfaces", "other processes", "gpu")
    assert [name for name in needed if not facts[name]] == []
    refused = ("write home", "write system", "namespaces", "capabilities", "core")
    assert [name for name in refused if facts[name]] == []
    assert facts["caches"]
    assert all(cache.startswith(f"{STATE}/") for cache in facts["caches"])


def test_anyone_sees_the_status_and_is_sent_to_sudo_for_the_rest(machine):
    assert machine.json("gpuwatchd status", user="alice")["health"] == "healthy"
    for command in ("pause", "check", "events"):
        refused = machine.json(f"gpuwatchd {command}", user="alice")
        assert refused["exit"] == 3
        assert "sudo" in refused["error"]
    assert "Permission denied" in machine.run(f"exec 3<{STATE}", user="alice").stderr


def test_root_finds_the_service_whatever_sudo_kept(machine):
    machine.sh(
        "mkdir -p .config/gpuwatchd && echo wrong > .config/gpuwatchd/config.toml".replace(
            ".config", "~/.config"
        ),
        user="alice",
    )
    sudo = "HOME=/home/alice XDG_STATE_HOME=/home/alice/.local/state SUDO_USER=alice gpuwatchd"
    assert machine.json(f"{sudo} pause")["daemon"]
    machine.until_status(lambda status: [hold["by"] for hold in status["holds"]] == ["alice"])
    machine.sh(f"{sudo} resume")
    assert "paused" in machine.sh(f"{sudo} events")
    machine.sh("test ! -e /home/alice/.local && rm -r /home/alice/.config")


def test_a_user_can_still_run_a_daemon_of_their_own(machine):
    own = "gpuwatchd run --config /dev/null --listen 127.0.0.1:0"
    machine.sh(f"systemd-run --unit=own --uid=alice --service-type=notify {own}")
    try:
        assert machine.json("gpuwatchd pause", user="alice")["daemon"]
        assert machine.json("gpuwatchd status")["holds"] == []
    finally:
        machine.sh("systemctl stop own")
    assert machine.json("gpuwatchd status", user="alice")["environments"][0]["name"] == "watched"


def test_root_leaves_nothing_that_the_service_cannot_open(machine):
    machine.sh(f"systemctl stop gpuwatchd && rm -f {STATE}/state.* {STATE}/*.lock {STATE}/witness.json")
    machine.sh("umask 777 && gpuwatchd pause && gpuwatchd resume")
    assert machine.json("umask 077 && gpuwatchd check")["health"] == "healthy"
    assert witnessed(machine)["uid"] == int(machine.sh("id -u gpuwatchd"))
    assert machine.sh(f"find {STATE} ! -user gpuwatchd -o ! -perm -600") == ""
    machine.sh("systemctl start gpuwatchd")
    machine.until_status(lambda status: status["health"] == "healthy")


def test_a_frozen_daemon_is_restarted(machine):
    machine.write(
        "/etc/systemd/system/gpuwatchd.service.d/site.conf", "[Service]\nWatchdogSec=8\nRestartSec=0\n"
    )
    machine.sh("systemctl daemon-reload && systemctl restart gpuwatchd")
    frozen = machine.service("MainPID")
    machine.sh(f"kill -STOP {frozen}")
    eventually(
        lambda: machine.service("MainPID") not in (frozen, "0") and machine.service("SubState") == "running"
    )
    assert "Watchdog timeout" in machine.journal()
    machine.sh("rm -r /etc/systemd/system/gpuwatchd.service.d && systemctl daemon-reload")
    machine.sh("systemctl restart gpuwatchd")


def test_installing_again_changes_nothing_and_keeps_the_configuration(machine):
    before = machine.service("MainPID"), machine.path(CONFIG).read_text()
    again = machine.json(f"{INSTALL} --python /usr/bin/python3")
    assert (again["exit"], again["changed"]) == (0, False), again
    assert "does not name /usr/bin/python3" in again["notes"][0]
    assert (machine.service("MainPID"), machine.path(CONFIG).read_text()) == before


def test_installing_again_during_a_pause_leaves_the_driver_alone(machine):
    drop_in = "/etc/systemd/system/gpuwatchd.service.d/site.conf"
    machine.write(drop_in, "[Service]\nExecStartPre=+/bin/touch /srv/prestarted\n")
    machine.sh("gpuwatchd pause")
    machine.until_status(lambda status: status["holds"])
    assert machine.json(INSTALL)["changed"] is False
    assert not machine.path("/srv/prestarted").exists()
    machine.sh(f"gpuwatchd resume && rm {drop_in} && systemctl daemon-reload")
    machine.until_status(lambda status: not status["holds"])


def test_what_the_service_could_not_read_or_write_is_named(machine):
    config = machine.path(CONFIG).read_text()
    machine.sh("umask 077 && head -c 30 /dev/urandom | base64 >/etc/gpuwatchd/token")
    machine.write("/srv/new.toml", f'{config}[serving]\ntoken_file = "token"\n')
    refused = machine.json(f"{INSTALL} --config /srv/new.toml --replace-config")
    assert (refused["exit"], machine.path(CONFIG).read_text()) == (3, config)
    assert "/etc/gpuwatchd/token" in refused["problems"][0]["summary"]
    machine.write(CONFIG, f'{config}[serving]\ntextfile = "/srv/open-to-all/gpu.prom"\n')
    warned = machine.json(INSTALL)
    machine.write(CONFIG, config)
    assert warned["exit"] == 1
    assert "ReadWritePaths=/srv/open-to-all" in warned["problems"][-1]["advice"]


def test_container_runtimes_are_opt_ins(machine):
    assert "no group named docker" in machine.json(f"{INSTALL} --docker")["error"]
    machine.sh("groupadd --system docker")
    assert machine.json(f"{INSTALL} --docker --apptainer")["changed"]
    groups = machine.sh(f"grep Groups: /proc/{machine.service('MainPID')}/status").split()
    assert machine.sh("getent group docker | cut -d: -f3") in groups
    assert witnessed(machine)["namespaces"]


def test_an_upgrade_that_dies_after_migrating_leaves_the_old_service_working(machine):
    version = machine.json("gpuwatchd status")["version"]
    change_source(machine, "__init__.py", version, "99.0")
    change_source(
        machine, "state/storage/schema.py", "\n)\nSCHEMA_VERSION", '\n("SELECT 1",),\n)\nSCHEMA_VERSION'
    )
    broken = "raise UsageError('this release is broken'); daemon = _Daemon("
    change_source(machine, "daemon/main.py", "daemon = _Daemon(", broken)
    failed = machine.json(INSTALL)
    assert failed["exit"] == 3
    assert "the previous one is running again, with the database as it was" in failed["error"]
    assert "this release is broken" in failed["error"]
    assert machine.sh("gpuwatchd --version") == f"gpuwatchd {version}"
    assert machine.until_status(lambda status: status["health"] == "healthy")["version"] == version
    change_source(machine, "daemon/main.py", broken, "daemon = _Daemon(")


def test_an_upgrade_keeps_the_history_and_the_opt_ins(machine):
    machine.sh("gpuwatchd pause --reason 'from before'")
    upgraded = machine.json(f"{INSTALL} --no-docker")
    assert (upgraded["exit"], upgraded["changed"]) == (0, True), upgraded
    status = machine.json("gpuwatchd status")
    assert (status["version"], status["holds"][0]["reason"]) == ("99.0", "from before")
    assert "user" in machine.service("RestrictNamespaces").split()
    assert "docker" not in machine.sh("id gpuwatchd") + machine.service("SupplementaryGroups")
    assert len(list(machine.path("/opt/gpuwatchd/releases").iterdir())) == 2


def test_a_virtual_environment_of_ones_own_serves_if_only_root_can_change_it(machine):
    machine.sh("cp -a $(dirname $(readlink /usr/local/bin/gpuwatchd))/.. /srv/own")
    machine.sh("sed -i '1c #!/srv/own/bin/python' /srv/own/bin/gpuwatchd && chown alice /srv/own")
    assert "/srv/own is owned by alice" in machine.json("/srv/own/bin/gpuwatchd install")["error"]
    machine.sh("chown root /srv/own && /srv/own/bin/gpuwatchd install")
    # As pip does, in place.
    machine.sh("cd /srv/own/lib/*/*/gpuwatchd && sed -i s/99.0/100.0/ __init__.py && touch */*.py")
    assert machine.json("gpuwatchd install")["changed"]
    assert machine.json("gpuwatchd status")["version"] == "100.0"


def test_one_command_removes_it_and_keeps_the_data_unless_purged(machine):
    assert make(machine, "uninstall").returncode == 0
    assert machine.service("LoadState") == "not-found"
    assert machine.run("pgrep -u gpuwatchd").stdout == ""
    assert machine.sh("find /opt /usr/local/bin /etc/systemd /run/systemd/system -name '*gpuwatchd*'") == ""
    assert machine.path(CONFIG).exists()
    assert machine.path(f"{STATE}/state.db").exists()
    assert make(machine, "uninstall", "--purge").returncode == 0
    assert machine.sh("find /opt /etc /var/lib -name '*gpuwatchd*'") == ""
    assert machine.run("getent passwd gpuwatchd || getent group gpuwatchd").stdout == ""
