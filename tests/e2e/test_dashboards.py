"""Every query of every dashboard, against a real Prometheus that scrapes the real daemon."""

import contextlib
import math
import re
import time

import pytest

from tests.e2e.prometheus_stack import Prometheus, free_address
from tests.support.lab import Lab, eventually
from tests.support.monitored_hosts import AMD, NVIDIA, healthy_amd_host, upgraded_nvidia_host
from tests.support.monitoring_files import DASHBOARDS, GRAFANA, load, panels

PANELS = {f"{name}: {panel['title']}": panel for name, board in DASHBOARDS.items() for panel in panels(board)}
# Five times one daemon, because speeds are compared among no fewer.
UPGRADED = [f"nvidia{number}:20835" for number in range(5)]
EVERYTHING = {"instance": UPGRADED[0], "hosts": ".*", "gpu": ".*", "environment": ".*"}
CHOICES = {
    "nvidia": EVERYTHING,
    # Grafana writes several choices as one group, with their dots escaped.
    "narrowed": EVERYTHING
    | {"hosts": f"({UPGRADED[0]}|amd|paused)", "gpu": r"(0000:1a:00\\.0|none)", "environment": "lab"},
    "amd": EVERYTHING | {"instance": "amd"},
}
# The NVIDIA host's workers check no numbers and copy nothing.
ONLY_ON_AMD = {"host: Bandwidth", "host: Numerical error"}
# The AMD host has had no fault, and its card has no link and no throttle bits.
NOT_ON_AMD = {
    *(f"host: {title}" for title in ("Conditions", "Conditions over time", "Failures so far")),
    *(f"host: {title}" for title in ("Throttling", "Links up")),
}
CASES = [
    *((name, choice) for name in PANELS if name not in ONLY_ON_AMD for choice in ("nvidia", "narrowed")),
    *((name, "amd") for name in PANELS if name.startswith("host") and name not in NOT_ON_AMD),
]


def paused_host(lab):
    lab.add_amd()
    assert lab.run("check", "--no-probes").returncode == 0
    assert lab.run("pause").returncode == 0
    return lab.daemon()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def address(start):
            lab = stack.enter_context(contextlib.closing(Lab(tmp_path_factory.mktemp("lab"))))
            return start(lab).url.removeprefix("http://")

        hosts = dict.fromkeys(UPGRADED, address(upgraded_nvidia_host))
        hosts |= {"amd": address(healthy_amd_host), "paused": address(paused_host)}
        targets = [
            {"targets": [target], "labels": {"instance": name}}
            for name, target in (hosts | {"silent": free_address()}).items()
        ]
        server = Prometheus(tmp_path_factory.mktemp("prometheus"), targets, hurry=10)
        stack.callback(server.close)
        server.until(f"count(instance:gpuwatchd_reporting:info) == {len(hosts)}")
        server.until("count(instance:gpuwatchd_silent:info) == 1")
        server.until('ALERTS{alertname="GpuwatchdUpgradeRegression", alertstate="firing"}')
        yield server


def expand(text, choices):
    values = choices | {"__rate_interval": "2m", "__from": str(int(1000 * (time.time() - 3600)))}
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], text)


def ask(prometheus, target, choices):
    expression = expand(target["expr"], choices)
    if target.get("instant"):
        return prometheus.query(expression)
    now = time.time()
    return prometheus.api("query_range", query=expression, start=now - 30, end=now, step=1)["result"]


def numbers(series):
    return [float(value) for _, value in series.get("values") or [series["value"]]]


@pytest.mark.parametrize(("name", "choice"), CASES)
def test_every_query_returns_data_that_its_panel_can_show(prometheus, name, choice):
    panel, choices = PANELS[name], CHOICES[choice]
    for target in panel["targets"]:
        found = ask(prometheus, target, choices)
        assert found, target["expr"]
        assert not any(math.isnan(number) for series in found for number in numbers(series))
        if legend := target.get("legendFormat"):
            names = [
                re.sub(r"\{\{(\w+)\}\}", lambda m, s=series: s["metric"].get(m[1], ""), legend)
                for series in found
            ]
            assert len(set(names)) == len(names), "two series have one name"
        for mapping in panel["fieldConfig"]["defaults"].get("mappings", ()):
            assert {number for series in found for number in numbers(series)} <= set(
                map(float, mapping["options"])
            )


def shown(prometheus, name, label=None, choice="nvidia"):
    found = ask(prometheus, PANELS[name]["targets"][0], CHOICES[choice])
    return {series["metric"].get(label): numbers(series)[-1] for series in found}


def test_the_panels_tell_what_happened(prometheus):
    def states(name, label, choice="nvidia"):
        (mapping,) = PANELS[name]["fieldConfig"]["defaults"]["mappings"]
        rows = shown(prometheus, name, label, choice)
        return {row: mapping["options"][f"{number:.0f}"]["text"] for row, number in rows.items()}

    counts = {"Failed": 0, "Degraded": 5, "Unknown": 1, "Healthy": 1, "Silent hosts": 1, "Paused hosts": 1}
    assert {title: shown(prometheus, f"fleet: {title}")[None] for title in counts} == counts
    assert shown(prometheus, "upgrade: Regressed") == {None: 5}
    assert states("fleet: Hosts", "instance", "narrowed") == {
        UPGRADED[0]: "degraded",
        "amd": "healthy",
        "paused": "unknown",
    }
    assert states("host: Health", "gpu", "amd") == {AMD: "healthy"}
    eventually(lambda: states("host: Probing", "gpu") == {NVIDIA: "waiting"})
    assert states("upgrade: Verdict", "gpu") == {NVIDIA: "regressed"}
    assert "570.10" in shown(prometheus, "upgrade: Stack", "after")
    speeds = shown(prometheus, "upgrade: Speed after over speed before", "case")
    assert speeds["throughput-bf16"] == pytest.approx(0.8, abs=0.02)
    assert prometheus.rule_errors() == {}


@pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)
def test_variables_have_choices_and_the_upgrade_is_marked(prometheus, dashboard):
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(
            r"label_values\((.*), (\w+)\)", expand(variable["query"], EVERYTHING)
        ).groups()
        assert prometheus.api(f"label/{label}/values", **{"match[]": series})
    (annotation,) = dashboard["annotations"]["list"]
    (milliseconds,) = {
        n for series in ask(prometheus, annotation["target"], EVERYTHING) for n in numbers(series)
    }
    assert 0 < time.time() - milliseconds / 1000 < 3600


def test_the_queries_of_grafanas_rules_find_the_same_faults(prometheus):
    groups = load(GRAFANA / "provisioning/alerting/gpuwatchd.yml")["groups"]
    expressions = {
        rule["title"]: rule["data"][0]["model"]["expr"] for group in groups for rule in group["rules"]
    }
    expected = {"GpuwatchdHsaException", "GpuwatchdUpgradeRegression", "GpuwatchdDown"}

    def with_results():
        return {name for name, expression in expressions.items() if prometheus.query(f"({expression}) > -1")}

    eventually(lambda: with_results() >= expected)
    eventually(lambda: with_results() == {each["metric"]["alertname"] for each in prometheus.query("ALERTS")})
