"""Describing a fleet minute by minute, and asking `promtool test rules` which alerts fire."""

import json
import subprocess

import yaml

from tests.support.monitoring_files import ALERTS, GROUPS, RULE_FILES

GPU = "0000:63:00.0"
HOUR, DAY = 60, 1440
FOR_EVER = 10**9
_FIRING = 'ALERTS{alertstate="firing"}'


def _braces(labels):
    return "{" + ",".join(f"{key}={json.dumps(text)}" for key, text in sorted(labels.items()) if text) + "}"


def _named(alerts):
    return [(f"Gpuwatchd{name}", *labels) for name, *labels in alerts]


class Host:
    """A healthy, idle host with one GPU, until told otherwise. Times are minutes."""

    def __init__(
        self, instance, *, job="gpuwatchd", name="MI210", driver="6.8.5", torch="2.6.0", runtime="rocm 6.2"
    ):
        self.labels = {"instance": instance, "job": job}
        self._series = {}
        self._outages = []
        self.set("up", 1)
        self.set("state_timestamp_seconds", lambda minute: 60 * minute)
        self.set("collector_success", 1, collector="sampler")
        self.set("config_reload_success", 1)
        self.set("store_success", 1)
        self.set("environment_info", 1, environment="lab", torch=torch, runtime=runtime)
        self.set("gpu_info", 1, gpu=GPU, name=name, driver=driver)
        self.set("gpu_memory_total_bytes", 2**36, gpu=GPU)
        for metric in ("gpu_paused", "gpu_waiting", "gpu_processes"):
            self.set(metric, 0, gpu=GPU)
        self.health("healthy").passed(lambda minute: 60 * (minute - minute % 10))

    def set(self, metric, value, start=0, end=FOR_EVER, /, **labels):
        """`value` is a number, a function of the minute, or None for no series."""
        name = metric if metric == "up" else f"gpuwatchd_{metric}"
        self._series.setdefault(name + _braces(self.labels | labels), []).append((start, end, value))
        return self

    def health(self, health, *span):
        for state in ("healthy", "unknown", "degraded", "failed"):
            self.set("gpu_health", int(state == health), *span, gpu=GPU, state=state)
        return self

    def passed(self, seconds):
        return self.set(
            "probe_last_success_timestamp_seconds", seconds, gpu=GPU, environment="lab", probe="gemm"
        )

    def condition(self, cause, severity, blame, start=5, end=FOR_EVER, *, gpu=GPU, environment=""):
        labels = {
            "gpu": gpu,
            "cause": cause,
            "severity": severity,
            "blame": blame,
            "environment": environment,
        }
        return self.set("condition", 1, start, end, **labels)

    def pause(self, *span):
        """Set the metrics of an operator's pause of the host. test_alerts.py checks that they are real."""
        self.set("gpu_paused", 1, *span, gpu=GPU).health("unknown", *span)
        self.set("collector_success", None, *span, collector="sampler")
        for metric in ("gpu_memory_total_bytes", "gpu_processes"):
            self.set(metric, None, *span, gpu=GPU)
        return self

    def speed(self, flops, *, shape="4096x4096x4096", case="throughput-fp16", gpu=GPU, environment="lab"):
        labels = {"gpu": gpu, "environment": environment, "probe": "gemm", "case": case, "shape": shape}
        return self.set("baseline_flops_per_second", flops, **labels)

    def vanish(self, start, end=FOR_EVER):
        """The target still answers, without gpuwatchd's series."""
        self._outages.append((start, end, None))
        return self

    def go_down(self, *span):
        return self.vanish(*span).set("up", 0, *span)

    def retire(self, start):
        return self.vanish(start).set("up", None, start)

    def input_series(self, minutes):
        for series, spans in self._series.items():
            layers = spans if series.startswith("up{") else spans + self._outages
            words, present = [], False
            for minute in range(minutes + 1):
                value = next((value for start, end, value in reversed(layers) if start <= minute < end), None)
                value = value(minute) if callable(value) else value
                words.append(str(value) if value is not None else "stale" if present else "_")
                present = value is not None
            yield {"series": series, "values": " ".join(words)}


class Scenario:
    def __init__(self, folder):
        self._folder = folder
        self._hosts = []
        self._alert_tests, self._queries = [], []
        self._minutes = 0

    def host(self, instance="a", **details):
        self._hosts.append(Host(instance, **details))
        return self._hosts[-1]

    def expect_text(self, minute, name, labels, summary, runbook):
        self._minutes = max(self._minutes, minute)
        rule = ALERTS[name]
        annotations = rule["annotations"] | {"summary": summary, "runbook_url": runbook}
        expected = {"exp_labels": labels, "exp_annotations": annotations}
        self._alert_tests.append({"eval_time": f"{minute}m", "alertname": name, "exp_alerts": [expected]})

    def expect(self, minute, *alerts, by=("instance",)):
        """Exactly these fire then, each once. An alert is its name without the prefix, then its labels."""
        self._count(minute, _FIRING, _named(alerts), ("alertname", *by))

    def expect_only_ever(self, minutes, *alerts, by=("instance",)):
        self._count(minutes, f"max_over_time({_FIRING}[{minutes + 1}m])", _named(alerts), ("alertname", *by))

    def expect_any_name(self, minute, *alerts, by):
        self._count(minute, _FIRING, alerts, by)

    def _count(self, minute, selector, rows, by):
        self._minutes = max(self._minutes, minute)
        samples = [{"labels": _braces(dict(zip(by, row, strict=True))), "value": 1} for row in rows]
        expression = f"count by ({', '.join(by)}) ({selector})"
        self._queries.append({"expr": expression, "eval_time": f"{minute}m", "exp_samples": samples})

    def run(self):
        assert self._queries, "the scenario expects nothing"
        test = {
            "interval": "1m",
            "input_series": [series for host in self._hosts for series in host.input_series(self._minutes)],
            "alert_rule_test": self._alert_tests,
            "promql_expr_test": self._queries,
        }
        suite = {
            "rule_files": list(map(str, RULE_FILES)),
            "evaluation_interval": "1m",
            "group_eval_order": [group["name"] for group in GROUPS],
            "tests": [test],
        }
        path = self._folder / "scenario.yml"
        path.write_text(yaml.safe_dump(suite, width=FOR_EVER))
        done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
