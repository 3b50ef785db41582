"""Prometheus's alerts as Grafana-managed rules."""

import re
from typing import Any

DATASOURCE_UID = "gpuwatchd-prometheus"
# Not the dashboards' folder: two provisioners that share one can make it twice, or refuse to start.
_FOLDER = "gpuwatchd alerts"
_RULE_KEYS = {"alert", "expr", "for", "labels", "annotations"}

Document = dict[str, Any]


def managed_rules(prometheus: Document) -> Document:
    groups = [
        {
            "orgId": 1,
            "name": group["name"],
            "folder": _FOLDER,
            "interval": "1m",
            "rules": list(map(_rule, group["rules"])),
        }
        for group in prometheus["groups"]
    ]
    return {"apiVersion": 1, "groups": groups}


def _rule(rule: Document) -> Document:
    name = rule["alert"]
    if unknown := set(rule) - _RULE_KEYS:
        raise ValueError(f"{name}: {', '.join(sorted(unknown))} would be lost in Grafana's copy of the rule")
    return {
        "uid": name,
        "title": name,
        "condition": "B",
        "data": [_query(rule["expr"]), _any_result()],
        "for": rule.get("for", "0s"),
        # An empty result is how a Prometheus rule says that all is well.
        "noDataState": "OK",
        "execErrState": "Error",
        "labels": {key: _template(name, text) for key, text in rule["labels"].items()},
        "annotations": {key: _template(name, text) for key, text in rule["annotations"].items()},
    }


def _query(expression: str) -> Document:
    return {
        "refId": "A",
        "datasourceUid": DATASOURCE_UID,
        "relativeTimeRange": {"from": 600, "to": 0},
        "model": {"refId": "A", "expr": " ".join(expression.split()), "instant": True, "range": False},
    }


def _any_result() -> Document:
    """Prometheus fires on any result, and Grafana only on one that is not 0. No rule's result is negative."""
    return {
        "refId": "B",
        "datasourceUid": "__expr__",
        "relativeTimeRange": {"from": 0, "to": 0},
        "model": {
            "refId": "B",
            "datasource": {"type": "__expr__", "uid": "__expr__"},
            "type": "threshold",
            "expression": "A",
            "conditions": [{"evaluator": {"type": "gt", "params": [-1]}}],
        },
    }


def _template(alert: str, text: str) -> str:
    """Without `$`, which only some releases of Grafana take for an environment variable."""
    text = re.sub(r"\$value\b", ".Values.A.Value", re.sub(r"\$labels\b", ".Labels", text))
    if "$" in text:
        raise ValueError(f"{alert}: only $labels and $value can be carried over to Grafana, in {text!r}")
    return text
