"""The Prometheus and Grafana files, as committed."""

import json

import yaml

from tests.support.lab import REPOSITORY

PROMETHEUS = REPOSITORY / "deploy/prometheus"
GRAFANA = REPOSITORY / "grafana"
RULE_FILES = [PROMETHEUS / "rules/recording.yml", PROMETHEUS / "rules/alerts.yml"]


def load(path):
    return yaml.safe_load(path.read_text())


GROUPS = [group for path in RULE_FILES for group in load(path)["groups"]]
RULES = [rule for group in GROUPS for rule in group["rules"]]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(GRAFANA.glob("dashboards/*.json"))}


def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]
