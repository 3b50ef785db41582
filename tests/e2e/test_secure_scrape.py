"""A real Prometheus scrapes with the TLS and token settings that docs/daemon.md gives."""

import json
import re
import socket
import subprocess
import urllib.request

import yaml

from tests.support.http_clients import TOKEN, Authority
from tests.support.lab import REPOSITORY, eventually


def test_only_the_job_with_certificate_and_token_gets_the_metrics(lab):
    folder, authority = lab.folder, Authority(lab.folder)
    authority.issue("prometheus", host="prometheus.example.org")
    authority.file.rename(folder / "ca.crt")
    (folder / "gpuwatchd.token").write_text(f"{TOKEN}\n")
    lab.configure(
        "serving",
        **authority.issue(),
        client_ca_file="ca.crt",
        client_names=["prometheus.example.org"],
        token_file="gpuwatchd.token",
    )
    lab.run("pause")
    daemon = lab.daemon()

    manual = (REPOSITORY / "docs/daemon.md").read_text()
    job = yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    job["static_configs"] = [{"targets": [f"127.0.0.1:{daemon.address[1]}"]}]
    jobs = [
        job | {"job_name": "both"},
        job | {"job_name": "no token", "authorization": None},
        job | {"job_name": "no certificate", "tls_config": {"ca_file": "ca.crt"}},
    ]
    settings = folder / "prometheus.yml"
    settings.write_text(yaml.safe_dump({"global": {"scrape_interval": "2s"}, "scrape_configs": jobs}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def outcomes():
        try:
            with opener.open(f"http://{address}/api/v1/targets", timeout=60) as response:
                targets = json.load(response)["data"]["activeTargets"]
        except OSError:
            return {}
        return {each["labels"]["job"]: each["lastError"] or each["health"] for each in targets}

    expected = {
        "both": "up",
        "no token": "server returned HTTP status 401 Unauthorized",
        "no certificate": "server returned HTTP status 403 Forbidden",
    }
    argv = ["prometheus", f"--config.file={settings}", f"--web.listen-address={address}"]
    with subprocess.Popen([*argv, f"--storage.tsdb.path={folder}/data"]) as prometheus:
        try:
            eventually(lambda: outcomes() == expected, "each job's answer")
        finally:
            prometheus.terminate()
