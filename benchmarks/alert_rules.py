"""How long a real Prometheus takes to evaluate every rule for 2,000 GPUs, beside a budget of one second.

The fleet is a real daemon's scrape of a made-up A100, repeated. It needs `prometheus` on the PATH.
"""

import contextlib
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.e2e.prometheus_stack import Prometheus
from tests.support.lab import Lab
from tests.support.monitored_hosts import NVIDIA, upgraded_nvidia_host

HOSTS, GPUS_PER_HOST = 250, 8
FAULTY_EVERY = 10
BUDGET_SECONDS = 1.0
# The shipped pace: at a quicker one, the rules would mostly be timed waiting for the scrapes.
INTERVAL_SECONDS = 30
WARM_UP_EVALUATIONS, EVALUATIONS = 7, 7
SLOWEST_SHOWN = 5
CLOCK = "gpuwatchd_state_timestamp_seconds"


def real_samples(folder: Path) -> dict[str, str]:
    """One GPU's series after an upgrade, with those that only real torch gives to each quick case."""
    with contextlib.closing(Lab(folder / "torch")) as lab:
        lab.add_nvidia()
        lab.settings["silence"] = []
        lab.configure("probes", timeout="5m")
        if (status := lab.check())["health"] != "healthy":
            raise SystemExit(f"the stand-in GPU did not pass: {status['findings']}")
        daemon = lab.daemon()
        lines = [line for line in daemon.get("/metrics").splitlines() if 'case="' in line]
    with contextlib.closing(Lab(folder / "upgrade")) as lab:
        lines += upgraded_nvidia_host(lab).get("/metrics").splitlines()
    pairs = (line.rpartition(" ") for line in lines if not line.startswith(("#", CLOCK)))
    return {series: value for series, _, value in pairs}


def host_page(samples: dict[str, str], *, faulty: bool) -> bytes:
    lines = []
    for series, value in samples.items():
        if not faulty and series.startswith("gpuwatchd_condition"):
            continue
        if not faulty and series.startswith("gpuwatchd_comparison_accepted"):
            value = "1"
        copies = {series.replace(NVIDIA, f"0000:{bus:02x}:00.0") for bus in range(GPUS_PER_HOST)}
        lines += (f"{copy} {value}" for copy in copies)
    return "\n".join(lines).encode()


@contextlib.contextmanager
def serve(pages: dict[str, bytes]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(pages[self.path] + f"\n{CLOCK} {time.time()}\n".encode())

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = HOSTS

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def measure(prometheus: Prometheus) -> None:
    def number(expression: str) -> float:
        return float(prometheus.query(expression)[0]["value"][1])

    time.sleep(WARM_UP_EVALUATIONS * INTERVAL_SECONDS)
    seconds = []
    for _ in range(EVALUATIONS):
        time.sleep(INTERVAL_SECONDS)
        groups = prometheus.api("rules")["groups"]
        seconds.append(sum(group["evaluationTime"] for group in groups))
    gpus = number("count(gpuwatchd_gpu_info)")
    compared = number("count(gpu:gpuwatchd_speed_against_peers:min_ratio)")
    if prometheus.rule_errors() or not gpus == compared == HOSTS * GPUS_PER_HOST:
        raise SystemExit(
            f"the rules saw {gpus:.0f} GPUs and compared {compared:.0f}. "
            f"Is the machine too busy to scrape them? Errors: {prometheus.rule_errors()}"
        )

    print(f"{gpus:.0f} GPUs on {HOSTS} hosts, {number('count(ALERTS)'):.0f} alerts")
    median, worst = statistics.median(seconds) / BUDGET_SECONDS, max(seconds) / BUDGET_SECONDS
    rules = sum(len(group["rules"]) for group in groups)
    print(f"all {rules} rules: median {median:.2f}, worst {worst:.2f} of a second")
    every_rule = [rule for group in groups for rule in group["rules"]]
    for rule in sorted(every_rule, key=lambda rule: -rule["evaluationTime"])[:SLOWEST_SHOWN]:
        print(f"  {rule['evaluationTime']:.3f} s {rule['name']}")
    served, kept = (number(f"sum(scrape_samples_{n})") / gpus for n in ("scraped", "post_metric_relabeling"))
    print(f"series per GPU: {served:.0f} served, {kept:.0f} kept by prometheus.yml")
    recorded = number('count({__name__=~".+:gpuwatchd_.+"})') / gpus
    print(f"the recording rules add {recorded:.1f} per GPU")


def main() -> None:
    if not shutil.which("prometheus"):
        print("not measured: install prometheus, as tests/e2e/install/prometheus.sh does")
        return
    with tempfile.TemporaryDirectory() as folder:
        samples = real_samples(Path(folder))
        pages = {"/faulty": host_page(samples, faulty=True), "/sound": host_page(samples, faulty=False)}
        with serve(pages) as address:
            paths = ("/sound" if n % FAULTY_EVERY else "/faulty" for n in range(HOSTS))
            targets = [
                {"targets": [address], "labels": {"instance": f"host{n}", "__metrics_path__": path}}
                for n, path in enumerate(paths)
            ]
            with contextlib.closing(Prometheus(Path(folder, "prometheus"), targets, hurry=1)) as prometheus:
                measure(prometheus)


if __name__ == "__main__":
    main()
