"""The textfile, through a real node_exporter that runs as another user."""

import signal
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.support.lab import eventually


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as made:
        Path(made).chmod(0o755)
        yield Path(made)


@pytest.fixture
def scrape(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    argv = [
        "prometheus-node-exporter",
        f"--web.listen-address={address}",
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={folder}",
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get():
        try:
            with opener.open(f"http://{address}/metrics", timeout=60) as response:
                return response.read().decode()
        except OSError:
            return ""

    with subprocess.Popen(argv, user="nobody") as exporter:
        try:
            eventually(get, "node_exporter to start")
            yield get
        finally:
            exporter.terminate()


def test_node_exporter_serves_the_verdict_while_the_daemon_lives_and_no_longer(lab, folder, scrape):
    card = lab.add_amd(name='Instinct "MI210"\\')
    lab.settings["listen"] = "none"
    lab.configure("telemetry", interval="50ms")
    lab.configure("serving", textfile=str(folder / "gpuwatchd.prom"), amd_rocm_names="rocm-smi")
    healthy = f'gpuwatchd_gpu_health{{gpu="{card.id}",state="healthy"}} 1\n'
    for number in (signal.SIGTERM, signal.SIGKILL):
        daemon = lab.daemon()
        eventually(lambda: healthy in scrape(), "the verdict to reach node_exporter")
        # The file is rewritten many times meanwhile.
        for _ in range(100):
            text = scrape()
            assert "node_textfile_scrape_error 0\n" in text
            assert 'amd_rocm_gpu_power_consumption_watts{card="card0"} 42\n' in text
            assert "\ngpuwatchd_state_timestamp_seconds " in text
        daemon.stop(number)
        eventually(lambda: (text := scrape()) and "gpuwatchd" not in text, "the series to go")
