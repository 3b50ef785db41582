"""Nodes on one machine: each a network namespace with a host name, joined by a switch in another."""

import subprocess
from pathlib import Path

from tests.support.lab import eventually

SWITCH = "switch"


class Network:
    def __init__(self, count):
        self.names = [f"n{number}" for number in range(1, count + 1)]
        self._holders = {}

    def start(self):
        self._add(SWITCH)
        self._ip(SWITCH, "link add name br0 type bridge", *self._bring_up(SWITCH, "br0"))
        for name in self.names:
            self._add(name)
            self._ip(
                SWITCH,
                f"link add name {name} type veth peer name eth0 netns {self._holders[name].pid}",
                f"link set dev {name} master br0 up",
            )
            self._ip(name, *self._bring_up(name, "eth0"))

    def stop(self):
        for holder in self._holders.values():
            holder.kill()
            holder.wait()

    def address(self, name):
        return "10.77.0.254" if name == SWITCH else f"10.77.0.{name[1:]}"

    def enter(self, name):
        """What goes before a command that is to run there."""
        return ["nsenter", f"--target={self._holders[name].pid}", "--net", "--uts", "--mount", "--wd=/"]

    def limit(self, name, rate):
        """Slow down the node's link in both directions, as in "40mbit"."""
        for place, device in ((name, "eth0"), (SWITCH, name)):
            shaping = f"tc qdisc replace dev {device} root tbf rate {rate} burst 256kb latency 200ms"
            subprocess.run([*self.enter(place), *shaping.split()], check=True)

    def unplug(self, name):
        self._ip(SWITCH, f"link set dev {name} down")

    def _add(self, name):
        # With no name server to reach, names that are not in /etc/hosts would take long to fail.
        hosts = "127.0.0.1 localhost\n" + "".join(f"{self.address(n)} {n}\n" for n in (SWITCH, *self.names))
        script = (
            'hostname "$1" && file=$(mktemp) && printf %s "$2" >"$file" && chmod 644 "$file" '
            '&& mount --bind "$file" /etc/hosts && rm "$file" && exec sleep infinity'
        )
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, "sh", name, hosts]
        )
        self._holders[name] = holder
        eventually(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n", "the namespace")

    def _bring_up(self, name, device):
        return (
            f"address add {self.address(name)}/24 dev {device}",
            f"link set dev {device} up",
            "link set dev lo up",
        )

    def _ip(self, name, *commands):
        subprocess.run(
            [*self.enter(name), "ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True
        )
