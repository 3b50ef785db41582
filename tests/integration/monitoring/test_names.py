"""Whatever a rule, route or panel names must exist."""

import contextlib
import re
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpuwatchd.diagnosis.causes import catalogue
from gpuwatchd.upgrade.tables import shape_text
from gpuwatchd.worker.cases import ladder
from tests.support import promql
from tests.support.lab import REPOSITORY, Lab, eventually
from tests.support.monitored_hosts import healthy_amd_host, upgraded_nvidia_host
from tests.support.monitoring_files import ALERTS, DASHBOARDS, PROMETHEUS, RULES, panels

ALERTMANAGER = (PROMETHEUS / "alertmanager.yml").read_text()


def uses():
    """Each expression, with the labels that are read from its result."""
    for rule in RULES:
        yield rule["expr"], set(re.findall(r"\$labels\.(\w+)", str(rule.get("annotations"))))
    for dashboard in DASHBOARDS.values():
        for target in (target for panel in panels(dashboard) for target in panel["targets"]):
            yield target["expr"], set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
        for annotation in dashboard["annotations"]["list"]:
            yield annotation["target"]["expr"], set(annotation["tagKeys"].split(","))
        for variable in dashboard["templating"]["list"][1:]:
            yield variable["query"], set(re.findall(r", (\w+)\)$", variable["query"]))


def anchors(page):
    return {
        title.lower() for title in re.findall(r"^#+ (\w+)$", (REPOSITORY / page).read_text(), re.MULTILINE)
    }


def shared_host(lab):
    lab.add_nvidia()
    lab.script_workers()
    lab.script_workers("researcher")
    lab.settings["environment"][-1]["advisory"] = True
    # With no token, no request is made.
    lab.configure("kubernetes", condition=True, node="n1", token_file="missing")
    daemon = lab.daemon()
    daemon.until_health("healthy")
    eventually(lambda: daemon.series("kubernetes_success"), "the first update")
    return daemon


def exported_labels(folder):
    labels = defaultdict(set)
    for start in (upgraded_nvidia_host, healthy_amd_host, shared_host):
        with contextlib.closing(Lab(folder / start.__name__)) as lab:
            for family in text_string_to_metric_families(start(lab).get("/metrics")):
                for sample in family.samples:
                    labels[sample.name] |= {"job", "instance", *sample.labels}
    return labels


@pytest.mark.slow
def test_every_metric_and_label_is_exported(tmp_path):
    labels = exported_labels(tmp_path)

    def available(expression):
        return promql.added_labels(expression).union(*(labels[name] for name in promql.metrics(expression)))

    for rule in RULES:
        if "record" in rule:
            labels[rule["record"]] |= available(rule["expr"])
    for expression, read in uses():
        assert not [name for name in promql.metrics(expression) if not labels[name]], expression
        assert not [each for each in promql.matchers(expression) if each[1] not in labels[each[0]]], (
            expression
        )
        if "ALERTS" not in expression:
            # The summary that conditions' alerts share reads `environment` only where there is one.
            optional = {"environment"} if "failures_total" in expression else set()
            assert promql.grouping_labels(expression) | read - optional <= available(expression), expression


def test_every_cause_that_is_named_exists():
    patterns = [
        value for text, _ in uses() for _, label, _, value in promql.matchers(text) if label == "cause"
    ]
    patterns += re.findall(r'cause(?:=~|!=|=)"([^"]+)"', ALERTMANAGER)
    assert patterns
    for alternative in (each for pattern in patterns for each in pattern.split("|")):
        assert any(re.fullmatch(alternative, cause) for cause in catalogue()), alternative


def test_peers_are_compared_at_one_shape_of_each_ladder():
    (pattern,) = (
        value for text, _ in uses() for _, label, _, value in promql.matchers(text) if label == "shape"
    )
    for probe in ("gemm", "attention"):
        assert (
            sum(bool(re.fullmatch(pattern, shape_text(shape))) for shape in ladder(probe, small=False)) == 1
        )


def test_every_alert_that_alertmanager_names_exists():
    patterns = re.findall(r'alertname=~?"([^"]+)"', ALERTMANAGER)
    assert patterns
    for pattern in patterns:
        assert sum(bool(re.fullmatch(pattern, name)) for name in ALERTS) > pattern.count("|"), pattern


def test_every_recording_rule_is_used():
    for name in (rule["record"] for rule in RULES if "record" in rule):
        own = next(rule["expr"] for rule in RULES if rule.get("record") == name)
        assert any(name in promql.metrics(expression) for expression, _ in uses() if expression != own), name


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_is_documented_and_its_link_has_an_anchor(name):
    severity, link = ALERTS[name]["labels"]["severity"], ALERTS[name]["annotations"]["runbook_url"]
    assert re.search(
        rf"^\| \[?`{name}`\S* \| {severity} \|", (REPOSITORY / "docs/alerts.md").read_text(), re.MULTILINE
    )
    page, anchor = link.split("#")
    assert (set(catalogue()) if anchor == "{{ $labels.cause }}" else {anchor}) <= anchors(page)
