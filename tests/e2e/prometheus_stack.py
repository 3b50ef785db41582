"""Real Prometheus and Alertmanager on the files of deploy/prometheus, with their ports moved."""

import json
import re
import socket
import subprocess
import threading
import urllib.error
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from tests.support.lab import eventually
from tests.support.monitoring_files import PROMETHEUS, RULE_FILES

_DURATION = re.compile(r"(\[|offset |for: |_interval: |_wait: )(\d+)([smhd])\b")
_MILLISECONDS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def hurried(text, factor):
    """Every duration shortened alike, so that their order stays as shipped."""
    return _DURATION.sub(lambda m: f"{m[1]}{int(m[2]) * _MILLISECONDS[m[3]] // factor}ms", text)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Server:
    def __init__(self, folder, program, *options, ready="/-/ready"):
        self.address = free_address()
        self._log = folder / f"{program}.log"
        with self._log.open("w") as log:
            command = [program, f"--web.listen-address={self.address}", *options]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            eventually(lambda: self._answers(ready), program)
        except BaseException:
            self.close()
            raise

    def _answers(self, path):
        assert self._process.poll() is None, self._log.read_text()
        try:
            self.get(path)
        except OSError:
            return False
        return True

    def get(self, path, **parameters):
        url = f"http://{self.address}{path}?{urllib.parse.urlencode(parameters)}"
        with _LOOPBACK.open(url, timeout=60) as response:
            return response.read().decode()

    def close(self):
        self._process.kill()
        self._process.wait()


class Prometheus(Server):
    def __init__(self, folder, targets, *, hurry, alertmanager=None, job="gpuwatchd", every_case=False):
        """`targets` are addresses, or whole entries of `static_configs`."""
        (folder / "rules").mkdir(parents=True)
        for path in RULE_FILES:
            (folder / "rules" / path.name).write_text(hurried(path.read_text(), hurry))
        config = yaml.safe_load(hurried((PROMETHEUS / "prometheus.yml").read_text(), hurry))
        (scrape,) = config["scrape_configs"]
        scrape["job_name"] = job
        scrape["static_configs"] = [
            each if isinstance(each, dict) else {"targets": [each]} for each in targets
        ]
        if every_case:
            del scrape["metric_relabel_configs"]
        config["alerting"]["alertmanagers"][0]["static_configs"] = (
            [{"targets": [alertmanager.address]}] if alertmanager else []
        )
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        # An alert lapses in Alertmanager after four of these, so it is not shortened with the rest.
        options = (
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            "--rules.alert.resend-delay=15s",
        )
        super().__init__(folder, "prometheus", *options)

    def api(self, path, **parameters):
        try:
            return json.loads(self.get(f"/api/v1/{path}", **parameters))["data"]
        except urllib.error.HTTPError as refusal:
            raise AssertionError(f"{parameters}: {refusal.read().decode()}") from None

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def until(self, expression):
        return eventually(lambda: self.query(expression), expression)

    def ever_fired(self):
        """But for info alerts, which depend on whether this machine has an amdgpu.ids."""
        found = self.query('max_over_time(ALERTS{alertstate="firing", severity!="info"}[1h])')
        return {each["metric"]["alertname"] for each in found}

    def rule_errors(self):
        rules = [rule for group in self.api("rules")["groups"] for rule in group["rules"]]
        return {rule["name"]: rule["lastError"] for rule in rules if rule["health"] == "err"}


class Webhook:
    """Keeps what Alertmanager posts."""

    def __init__(self):
        notifications = self.notifications = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                notifications.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def first(self, status):
        return eventually(
            lambda: next((each for each in self.notifications if each["status"] == status), None),
            f"a {status} notification",
        )

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Alertmanager(Server):
    def __init__(self, folder, webhook, *, hurry):
        text = hurried((PROMETHEUS / "alertmanager.yml").read_text(), hurry)
        (folder / "alertmanager.yml").write_text(text.replace("127.0.0.1:5001", webhook.address))
        options = ("--config.file=alertmanager.yml", "--storage.path=alerts", "--cluster.listen-address=")
        super().__init__(folder, "prometheus-alertmanager", *options)

    def add(self, *alerts):
        body = json.dumps([{"labels": labels} for labels in alerts]).encode()
        url = f"http://{self.address}/api/v2/alerts"
        _LOOPBACK.open(
            urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=60
        ).close()

    def alerts(self):
        return json.loads(self.get("/api/v2/alerts"))

    def inhibited(self):
        return [alert["labels"] for alert in self.alerts() if alert["status"]["inhibitedBy"]]
