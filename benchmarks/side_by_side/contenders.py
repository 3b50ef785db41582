"""Starting gpuwatchd and the two peers on made-up hosts, each on a loopback port."""

import contextlib
import http.client
import shutil
import socket
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from tests.support.lab import REPOSITORY, Daemon, eventually
from tests.support.steady_host import SteadyHost

NODE_EXPORTER = shutil.which("prometheus-node-exporter")
NVITOP_EXPORTER = shutil.which(REPOSITORY / ".peers/nvitop-exporter/bin/nvitop-exporter")
NVITOP_INTERVAL_SECONDS = 1


@dataclass(frozen=True)
class Contender:
    name: str
    pid: int
    port: int

    def pids(self) -> list[int]:
        return [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)


def scrape(connection: http.client.HTTPConnection, headers: Mapping[str, str] | None = None) -> bytes:
    connection.request("GET", "/metrics", headers=dict(headers or {}))
    response = connection.getresponse()
    assert response.status == http.client.OK, response.status
    return response.read()


def ours(host: SteadyHost, daemon: Daemon) -> Contender:
    return Contender(
        f"gpuwatchd, {len(host.gpus)} {host.vendor}", daemon.process.pid, urlsplit(daemon.url).port
    )


def node_exporter(host: SteadyHost) -> contextlib.AbstractContextManager[Contender]:
    port = _free_port()
    argv = [
        NODE_EXPORTER,
        f"--web.listen-address=127.0.0.1:{port}",
        f"--path.sysfs={host.root.path / 'sys'}",
        "--collector.disable-defaults",
        "--collector.drm",
        "--collector.hwmon",
    ]
    proofs = (b"node_drm_gpu_busy_percent{", b"node_hwmon_fan_rpm{")
    return _peer("node_exporter", argv, port, host, proofs)


def nvitop_exporter(host: SteadyHost) -> contextlib.AbstractContextManager[Contender]:
    port = _free_port()
    argv = [NVITOP_EXPORTER, "--hostname=bench", "--bind-address=127.0.0.1", f"--port={port}"]
    return _peer("nvitop-exporter", argv, port, host, (b"gpu_temperature_C{",))


@contextlib.contextmanager
def _peer(
    name: str, argv: list[str], port: int, host: SteadyHost, proofs: tuple[bytes, ...]
) -> Iterator[Contender]:
    """Ready once it has a series of each of `proofs` for every GPU."""
    log = host.folder / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(argv, env=host.variables, stdout=output, stderr=output)
    peer = Contender(f"{name}, {len(host.gpus)} {host.vendor}", process.pid, port)

    def sees_every_gpu() -> bool:
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(ConnectionError), contextlib.closing(peer.connect()) as connection:
            text = scrape(connection)
            return all(text.count(proof) == len(host.gpus) for proof in proofs)
        return False

    try:
        eventually(sees_every_gpu, f"{name} to export every GPU")
        yield peer
    finally:
        process.kill()
        process.wait()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
