"""Which hosts need someone, and how the fleet is used."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.board import FLEET, HOST, Board
from grafana.panels import (
    HEALTH,
    SEVERITIES,
    Value,
    as_number,
    count,
    graph,
    link_hosts,
    listing,
    timeline,
    worst_first,
)

_HOSTS = 'instance=~"$hosts"'
# A card's figures include those of its partitions.
_CARDS = f'{_HOSTS}, gpu!~".*-.*"'
_PLACE = {"instance": "Host", "gpu": "GPU"}


def build() -> Dashboard:
    board = Board(
        FLEET, "Fleet", "Every GPU's health, and what is wrong where.", since="24h", changes_of=_HOSTS
    )
    board.variable("hosts", "Hosts", "gpuwatchd_build_info", "instance", many=True)
    _now(board)
    _history(board)
    _use(board)
    _stack(board)
    return board.build()


def _now(board: Board) -> None:
    meanings = {
        "failed": "GPUs with a critical fault of the hardware or the driver.",
        "degraded": "GPUs with a warning.",
        "unknown": "GPUs without the evidence for a verdict, those of paused hosts among them.",
        "healthy": "GPUs that have passed their probes since boot and since the stack changed.",
    }
    board.line(
        *(
            count(
                state.capitalize(),
                meaning,
                f'gpuwatchd_gpu_health{{{_HOSTS}, state="{state}"}} == 1',
                HEALTH[state],
            )
            for state, meaning in meanings.items()
        ),
        count(
            "Silent hosts",
            "Hosts that should report and do not.",
            f"instance:gpuwatchd_silent:info{{{_HOSTS}}}",
            "red",
        ),
        count(
            "Paused hosts",
            "Hosts that an operator has paused.",
            f"instance:gpuwatchd_paused:info{{{_HOSTS}}}",
            "blue",
        ),
        height=4,
    )
    place = "instance, gpu, environment, cause, blame"
    conditions = listing(
        "Conditions",
        "Findings that still hold. docs/runbook.md has the next step for each cause.",
        {**_PLACE, "environment": "Environment", "cause": "Cause", "blame": "Blame"},
        Value(
            "Severity",
            as_number("gpuwatchd_condition", "severity", SEVERITIES, _HOSTS, by=place),
            states=SEVERITIES,
        ),
        empty="None",
    )
    alerts = listing(
        "Firing alerts",
        "Prometheus's alerts, before Alertmanager groups, inhibits or silences them.",
        {**_PLACE, "alertname": "Alert", "severity": "Severity"},
        Value("", f'ALERTS{{{_HOSTS}, alertname=~"Gpuwatchd.*", alertstate="firing"}}'),
        empty="None",
    )
    board.line(
        worst_first(link_hosts(conditions, HOST), "Severity"), link_hosts(alerts, HOST), widths=(14, 10)
    )


def _history(board: Board) -> None:
    board.section("Health over time")
    health = as_number("gpuwatchd_gpu_health", "state", HEALTH, _HOSTS, by="instance")
    board.line(
        timeline(
            "Hosts",
            "Each host's worst GPU. A gap is a host that did not report.",
            "{{instance}}",
            health,
            HEALTH,
        ),
        height=12,
    )
    failures = f"increase(gpuwatchd_failures_total{{{_HOSTS}}}[$__rate_interval])"
    verified = listing(
        "Longest since a passed probe",
        "The twenty oldest verdicts. A busy GPU is probed when it falls idle.",
        _PLACE,
        Value("Age", f"topk(20, time() - gpu:gpuwatchd_last_pass:timestamp_seconds{{{_HOSTS}}})", "s"),
    )
    board.line(
        graph(
            "GPUs by health",
            "How many GPUs were in each state.",
            "none",
            {"{{state}}": f"sum by (state) (gpuwatchd_gpu_health{{{_HOSTS}}})"},
            HEALTH,
        ),
        graph(
            "Failures by blame",
            "From probes, the kernel and job logs. A GPU's first of a rare cause does not show.",
            "none",
            {"{{blame}}": f"sum by (blame) ({failures})"},
        ),
        worst_first(link_hosts(verified, HOST), "Age"),
    )


def _use(board: Board) -> None:
    board.section("Use")
    used, fitted = (f"sum(gpuwatchd_gpu_memory_{kind}_bytes{{{_CARDS}}})" for kind in ("used", "total"))
    hottest = f"max by (sensor) (gpuwatchd_gpu_temperature_celsius{{{_HOSTS}}})"
    by_user = f"sum by (user) (gpuwatchd_gpu_user_memory_bytes{{{_HOSTS}}})"
    board.line(
        graph(
            "Utilisation",
            "The mean over all cards, and the share of all memory in use.",
            "percentunit",
            {"compute": f"avg(gpuwatchd_gpu_utilization_ratio{{{_CARDS}}})", "memory": f"{used} / {fitted}"},
        ).max(1),
        graph(
            "Memory by user", "GPU memory that each user's processes hold.", "bytes", {"{{user}}": by_user}
        ),
        graph(
            "Power", "Drawn by all cards.", "watt", {"drawn": f"sum(gpuwatchd_gpu_power_watts{{{_CARDS}}})"}
        ),
        graph("Hottest sensor", "The highest reading of each kind.", "celsius", {"{{sensor}}": hottest}),
    )


def _stack(board: Board) -> None:
    board.section("Stack and speed")
    software = {
        "environment": "Environment",
        "torch": "torch",
        "runtime": "Runtime",
        "transformers": "transformers",
    }
    environments = f"count by ({', '.join(software)}) (gpuwatchd_environment_info{{{_HOSTS}}})"
    drivers = f"count by (name, driver, vbios) (gpuwatchd_gpu_info{{{_CARDS}}})"
    slowest = listing(
        "Slowest against their peers",
        "Speed over the median of identical cards with the same torch, where the GPU lags most.",
        {**_PLACE, "name": "Card"},
        Value(
            "Speed", f"bottomk(20, gpu:gpuwatchd_speed_against_peers:min_ratio{{{_HOSTS}}})", "percentunit"
        ),
        empty="Too few identical GPUs have a baseline",
    )
    board.line(
        listing(
            "Environments",
            "Two rows for one environment and vendor are drift.",
            software,
            Value("Hosts", environments),
        ),
        listing(
            "Drivers",
            "Two rows for one card are drift.",
            {"name": "Card", "driver": "Driver", "vbios": "VBIOS"},
            Value("Cards", drivers),
        ),
        worst_first(link_hosts(slowest, HOST), "Speed", descending=False),
    )
