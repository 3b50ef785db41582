"""One host's GPUs: verdicts, probes, sensors and errors."""

from grafana_foundation_sdk.builders.timeseries import Panel
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.board import HOST, Board
from grafana.panels import HEALTH, SEVERITIES, Value, as_number, graph, listing, timeline, worst_first

_HOST = 'instance="$instance"'
_GPUS = f'{_HOST}, gpu=~"$gpu"'
_PROBES = f'{_GPUS}, environment=~"$environment"'
# The empty alternatives keep what holds for the whole host, or for every environment.
_CONDITIONS = f'{_HOST}, gpu=~"$gpu|", environment=~"$environment|"'
_SUCCESS = {"failed": "red", "ok": "green"}


def build() -> Dashboard:
    board = Board(
        HOST, "Host and GPU", "One host's verdicts, probes and sensors.", since="6h", changes_of=_PROBES
    )
    board.host_variables()
    _verdicts(board)
    _probes(board)
    _sensors(board)
    _errors(board)
    _fabric(board)
    _daemon(board)
    return board.build()


def _each_gpu(title: str, description: str, unit: str, metric: str, label: str = "") -> Panel:
    legend = "{{gpu}} {{" + label + "}}" if label else "{{gpu}}"
    return graph(title, description, unit, {legend: f"gpuwatchd_gpu_{metric}{{{_GPUS}}}"})


def _verdicts(board: Board) -> None:
    health = as_number("gpuwatchd_gpu_health", "state", HEALTH, _GPUS, by="gpu")
    info = f"topk by (gpu) (1, gpuwatchd_gpu_info{{{_GPUS}}})"
    identity = {
        "gpu": "GPU",
        "index": "Index",
        "name": "Card",
        "arch": "Architecture",
        "driver": "Driver",
        "uuid": "UUID",
    }
    age = f"time() - max by (gpu) (gpu:gpuwatchd_last_pass:timestamp_seconds{{{_GPUS}}})"
    board.line(
        listing(
            "GPUs",
            "Each managed GPU and its verdict.",
            identity,
            Value("Health", f"{info} * on (gpu) group_left () {health}", states=HEALTH),
            Value("Since a passed probe", f"{info} * on (gpu) group_left () ({age})", "s"),
        )
    )
    place = "gpu, environment, cause, blame"
    severity = as_number("gpuwatchd_condition", "severity", SEVERITIES, _CONDITIONS, by=place)
    conditions = listing(
        "Conditions",
        "Findings that still hold. `gpuwatchd status` on the host gives the evidence and the next step.",
        {"gpu": "GPU", "environment": "Environment", "cause": "Cause", "blame": "Blame"},
        Value("Severity", severity, states=SEVERITIES),
        empty="None",
    )
    board.line(
        timeline("Health", "A gap is a time without a report.", "{{gpu}}", health, HEALTH),
        worst_first(conditions, "Severity"),
    )
    # A held GPU is usually waiting too.
    availability = (
        f"max by (gpu) (gpuwatchd_gpu_paused{{{_GPUS}}} * 2 > 0 or gpuwatchd_gpu_waiting{{{_GPUS}}})"
    )
    board.line(
        timeline(
            "Probing",
            "A round waits while a job uses the GPU, and a hold pauses it.",
            "{{gpu}}",
            availability,
            {"on schedule": "green", "waiting": "yellow", "paused": "blue"},
        ),
        timeline(
            "Conditions over time",
            "When each held.",
            "{{cause}} {{gpu}} {{environment}}",
            severity,
            SEVERITIES,
        ).no_value("None"),
    )


def _probes(board: Board) -> None:
    board.section("Probes")
    success = f"min by (gpu, environment, probe) (gpuwatchd_probe_success{{{_PROBES}}})"
    worst = f"max by (gpu, environment, probe) (gpuwatchd_probe_error_ratio{{{_PROBES}}})"
    probe = "{{gpu}} {{environment}} {{probe}}"
    failures = listing(
        "Failures so far",
        "All that this host has counted, users' bugs too.",
        {"gpu": "GPU", "cause": "Cause", "blame": "Blame", "source": "Source"},
        Value("Count", f'gpuwatchd_failures_total{{{_HOST}, gpu=~"$gpu|"}} > 0'),
        empty="None",
    )
    board.line(
        timeline("Last result", "Whether each probe's last run passed.", probe, success, _SUCCESS),
        worst_first(failures, "Count"),
        height=12,
    )
    case = probe + " {{case}}"
    board.line(
        graph(
            "Throughput",
            "One process's timing in each round. The upgrade dashboard has the careful figures.",
            "flops",
            {case: f'gpuwatchd_probe_flops_per_second{{{_PROBES}, case=~".*throughput-.*"}}'},
        ),
        graph(
            "Bandwidth",
            "The full level's memory and copy cases.",
            "Bps",
            {case: f"gpuwatchd_probe_bytes_per_second{{{_PROBES}}}"},
        ),
        graph(
            "Numerical error",
            "The worst error over its bound, among the cases that are scraped.",
            "percentunit",
            {probe: worst},
        ),
    )


def _sensors(board: Board) -> None:
    board.section("Sensors")
    memory = f"gpuwatchd_gpu_memory_used_bytes{{{_GPUS}}} / gpuwatchd_gpu_memory_total_bytes{{{_GPUS}}}"
    power = {
        "{{gpu}}": f"gpuwatchd_gpu_power_watts{{{_GPUS}}}",
        "lowest cap": f"min(gpuwatchd_gpu_power_cap_watts{{{_GPUS}}})",
    }
    board.line(
        _each_gpu("Utilisation", "Share of time the GPU was busy.", "percentunit", "utilization_ratio").max(
            1
        ),
        graph("Memory", "Share of its memory in use.", "percentunit", {"{{gpu}}": memory}).max(1),
        _each_gpu("Memory by user", "What each user's processes hold.", "bytes", "user_memory_bytes", "user"),
    )
    board.line(
        _each_gpu("Temperature", "Each sensor.", "celsius", "temperature_celsius", "sensor"),
        graph("Power", "Drawn, and the limit in force.", "watt", power, {"lowest cap": "red"}),
        _each_gpu("Clocks", "Core and memory.", "hertz", "clock_hertz", "clock"),
    )
    throttled = f'max by (reason) (gpuwatchd_gpu_throttled{{{_GPUS}, reason!="idle"}})'
    board.line(
        timeline(
            "Throttling",
            "What holds down the clocks of any chosen GPU. A power cap is no fault.",
            "{{reason}}",
            throttled,
            {"no": "green", "throttled": "orange"},
        ),
        _each_gpu(
            "Fan",
            "Its setting as a share of the maximum, where the card has one.",
            "percentunit",
            "fan_ratio",
        ).max(1),
        widths=(16, 8),
    )


def _errors(board: Board) -> None:
    board.section("Errors and links")
    pcie = {
        "{{gpu}} {{kind}}": f"increase(gpuwatchd_gpu_pcie_errors_total{{{_GPUS}}}[$__rate_interval])",
        "{{gpu}} replays": f"increase(gpuwatchd_gpu_pcie_replays_total{{{_GPUS}}}[$__rate_interval])",
    }
    links = {"{{gpu}} {{kind}}": f"sum by (gpu, kind) (gpuwatchd_gpu_link_up{{{_GPUS}}})"}
    board.line(
        _each_gpu("ECC errors", "Since the driver loaded.", "none", "ecc_errors_total", "kind"),
        graph("New PCIe errors", "Errors reported through AER, and packets sent again.", "none", pcie),
        _each_gpu("PCIe lanes", "An idle card may narrow its link.", "none", "pcie_lanes"),
        graph("Links up", "NVLink and XGMI.", "none", links),
    )


def _fabric(board: Board) -> None:
    board.section("InfiniBand and RoCE")
    port = "{{device}}:{{port}}"
    errors = f"increase(gpuwatchd_fabric_port_errors_total{{{_HOST}}}[$__rate_interval])"
    board.line(
        timeline(
            "Ports",
            "A port that was never cabled is down too, and raises nothing.",
            port,
            f"min by (device, port) (gpuwatchd_fabric_port_up{{{_HOST}}})",
            {"down": "orange", "up": "green"},
        ).no_value("No ports"),
        graph(
            "Port rates",
            "What each link has negotiated, and not its traffic.",
            "bps",
            {port: f"8 * gpuwatchd_fabric_port_rate_bytes_per_second{{{_HOST}}}"},
        ),
        graph("New port errors", "`gpuwatchd status` on the host has each counter.", "none", {port: errors}),
    )


def _daemon(board: Board) -> None:
    board.section("gpuwatchd")
    software = {
        "environment": "Environment",
        "python": "Python",
        "torch": "torch",
        "runtime": "Runtime",
        "transformers": "transformers",
    }
    collectors = f"min by (collector) (gpuwatchd_collector_success{{{_HOST}}})"
    board.line(
        timeline(
            "Collectors",
            "Whether each source answered. None runs while the host is paused.",
            "{{collector}}",
            collectors,
            _SUCCESS,
        ),
        listing(
            "Environments",
            "The software in each.",
            software,
            Value("", f"gpuwatchd_environment_info{{{_HOST}}}"),
        ),
        height=6,
    )
