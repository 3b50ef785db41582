"""Who asks for the summary, also beside a daemon of a release that has none."""

import json
import re

from gpuwatchd.cluster.daemon_status import daemon_status
from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.state.storage.status_socket import fetch_status
from gpuwatchd.state.storage.summary_socket import fetch_summary


def without_ages(done):
    return done.returncode, re.sub(r"\d+[sm] ago|for \d+[sm]\b", "", done.stdout).split()


def test_clients_tell_the_same_with_and_without_the_summary_socket(rig):
    rig.add_amd()
    daemon = rig.daemon()
    daemon.until_health("healthy")
    configuration = load_configuration(Overrides(config=str(rig.config)))
    for answer in (daemon.get("/api/v1/summary"), fetch_summary(rig.state)):
        summary = json.loads(answer)
        assert (summary["health"], "results" in summary) == ("healthy", False)
        assert any(probe["passes"] and probe["finished"] for probe in summary["runs"][0]["probes"])
    for status in (daemon.status(), json.loads(fetch_status(rig.state)), rig.json("status")):
        assert (bool(status["results"]), "runs" in status) == (True, False)
    told = without_ages(rig.run("status"))
    assert "pass" in told[1]
    assert daemon_status(configuration).health == "healthy"
    (rig.state / "summary.sock").unlink()
    assert without_ages(rig.run("status")) == told
    assert daemon_status(configuration).health == "healthy"
