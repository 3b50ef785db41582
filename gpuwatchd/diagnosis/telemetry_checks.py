"""The checks on one GPU's readings. A check whose reading is absent neither raises nor clears anything."""

from gpuwatchd.config.telemetry import Thresholds
from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.diagnosis.telemetry_trend import GpuTrend, advance_counter, advance_period
from gpuwatchd.host.vendors import vendor_named
from gpuwatchd.model.findings import Finding, Severity
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample

PCIE_WIDTH = ("pcie_error", "link width")
# Not the power cap or software thermal control, which are normal on a busy GPU.
_HARDWARE_SLOWDOWNS = ("hardware_slowdown", "hardware_thermal", "power_brake")
# Keeps a sensor that hovers at its limit from raising and clearing a condition over and over.
_HYSTERESIS_CELSIUS = 3
_BUSY_RATIO = 0.5


class GpuChecks:
    """One pass of the checks over a GPU's readings, against its trend so far and the thresholds."""

    def __init__(self, gpu: Gpu, sample: HostSample, before: GpuTrend, thresholds: Thresholds) -> None:
        self._gpu, self._sample, self._before, self._thresholds = gpu, sample, before, thresholds
        self._readings = sample.readings[gpu.id]
        self._counters = dict(before.counters)
        self._slowdown = before.slowdown
        self._links = set(before.links)
        # By cause and subject: a finding, or None for a good reading.
        self.outcomes: dict[tuple[str, str], Finding | None] = {}

    def run(self) -> GpuTrend:
        self._check_ecc()
        self._check_retirement()
        self._check_recovery()
        self._check_temperatures()
        self._check_slowdown()
        self._check_pcie_width()
        self._check_pcie_errors()
        self._check_links()
        self._check_link_errors()
        unread = {key for key in self._before.raised if key not in self.outcomes}
        raised = unread | {key for key, outcome in self.outcomes.items() if outcome}
        return GpuTrend(
            uuid=self._gpu.uuid or self._before.uuid,
            counters=self._counters,
            slowdown=self._slowdown,
            links=tuple(sorted(self._links)),
            raised=tuple(sorted(raised)),
        )

    def _check_ecc(self) -> None:
        readings = self._readings
        blocks = {block: counts["uncorrectable"] for block, counts in readings.ras_errors.items()}
        total = readings.ecc_errors.get("uncorrectable")
        # One block's errors count even while another block does not answer.
        count = total or sum(blocks.values())
        if count or total is not None:
            evidence = [f"{count} uncorrectable errors since the driver loaded"]
            evidence += (f"{errors} in block {block}" for block, errors in blocks.items() if errors)
            self._judge("ecc_uncorrectable", "count", bool(count), None, evidence)
        correctable, limit = readings.ecc_errors.get("correctable"), self._thresholds.correctable_ecc_errors
        self._judge_growth("ecc_correctable", "corrected memory errors", correctable, limit)

    def _check_retirement(self) -> None:
        readings, cause = self._readings, "memory_retirement"
        evidence = [
            f"{rows} rows remapped after {kind} errors" for kind, rows in readings.remapped_rows.items()
        ]
        if readings.retired_pages is not None:
            evidence.append(f"{readings.retired_pages} pages retired")
            limit = self._thresholds.retired_pages
            summary = f"The GPU has retired {limit} or more memory pages"
            self._judge(cause, "count", readings.retired_pages >= limit, summary, evidence)
        if readings.retirement_pending is not None:
            summary = "Faulty memory stays in use until the GPU is reset"
            self._judge(
                cause, "pending", readings.retirement_pending, summary, ["retirement pending", *evidence]
            )
        if readings.retirement_failed is not None:
            summary = "The GPU could not retire faulty memory"
            evidence = ["retirement failed", *evidence]
            self._judge(cause, "failed", readings.retirement_failed, summary, evidence, "critical")

    def _check_recovery(self) -> None:
        action = self._readings.recovery_action
        if action is not None:
            need = {"reboot": "the machine to be rebooted", "drain": "a reset once its jobs have ended"}
            summary = f"The driver says that the GPU needs {need.get(action, 'a reset')}"
            severity: Severity = "warning" if action == "drain" else "critical"
            self._judge(
                "gpu_hang", "recovery", action != "none", summary, [f"recovery action: {action}"], severity
            )

    def _check_temperatures(self) -> None:
        for each in self._readings.temperatures:
            limit = each.slowdown_celsius or each.shutdown_celsius
            if limit is None:
                continue
            subject = f"{each.sensor} temperature"
            threshold = limit - self._thresholds.temperature_margin_celsius
            if ("thermal_power", subject) in self._before.raised:
                threshold -= _HYSTERESIS_CELSIUS
            evidence = [f"{each.sensor} is at {each.celsius:g} °C; its limit is {limit:g} °C"]
            summary = f"The GPU's {subject} is at its limit"
            self._judge("thermal_power", subject, each.celsius >= threshold, summary, evidence)

    def _check_slowdown(self) -> None:
        reasons, now = self._readings.throttle_reasons, self._sample.taken
        if reasons.keys().isdisjoint(_HARDWARE_SLOWDOWNS):
            return
        active = [reason for reason in _HARDWARE_SLOWDOWNS if reasons.get(reason)]
        self._slowdown = advance_period(self._slowdown, now) if active else None
        if self._slowdown is None or now - self._slowdown.since >= self._thresholds.slowdown_for:
            summary = (
                f"The hardware has been slowing the GPU down for {self._thresholds.slowdown_for} or more"
            )
            self._judge("thermal_power", "slowdown", bool(active), summary, [f"reasons: {', '.join(active)}"])

    def _check_pcie_width(self) -> None:
        link = self._readings.pcie
        if link.width is None or link.max_width is None:
            return
        narrow = link.width < min(link.max_width, self._thresholds.pcie_width)
        # An idle GPU may give up lanes along with speed, which says nothing about the link either way.
        slowed = (link.transfers_per_second or float("inf")) < (link.max_transfers_per_second or 0)
        if narrow and slowed and (self._readings.utilization_ratio or 0) < _BUSY_RATIO:
            return
        evidence = [f"the link has {link.width} lanes; card and slot allow {link.max_width}"]
        advice = (
            "Reseat the card and its riser, and compare LnkSta with LnkCap in "
            f"`sudo lspci -vv -s {self._gpu.id}` and for the bridges above it. If the board shares this "
            f"slot's lanes by design, set pcie_width = {link.width} under [thresholds]."
        )
        self._judge(*PCIE_WIDTH, narrow, "The GPU's PCIe link has lost lanes", evidence, advice=advice)

    def _check_pcie_errors(self) -> None:
        aer, limits = self._readings.aer_errors, self._thresholds
        cause = "pcie_error"
        self._judge_growth(
            cause, "corrected PCIe errors", aer.get("correctable"), limits.correctable_pcie_errors
        )
        self._judge_growth(cause, "non-fatal PCIe errors", aer.get("nonfatal"), 1)
        self._judge_growth(cause, "fatal PCIe errors", aer.get("fatal"), 1)
        self._judge_growth(cause, "PCIe replays", self._readings.pcie_replays, limits.pcie_replays, few=None)

    def _check_links(self) -> None:
        links = self._readings.links
        if self._gpu.state == "partitioned" and vendor_named(self._gpu.vendor).partitioning_disables_links:
            self._links, links = set(), ()
        if links is None:
            return
        up = {link.name for link in links if link.up}
        down = {link.name for link in links if not link.up}
        if not any(link.name.isdigit() for link in links):
            # KFD lists only the links that are up. If the other end is gone, that GPU has the finding.
            down |= (self._links - up) & self._sample.readings.keys()
        lost = down & self._links
        self._links |= up
        # No bridge fitted leaves every link down, and some boards wire only a few.
        faulty = bool(lost) or (bool(up) and len(up) < self._most_links_up_on_same_model())
        evidence = [f"down: {', '.join(sorted(down))}; up: {len(up)}"]
        if lost:
            evidence.append(f"up earlier in this boot: {', '.join(sorted(lost))}")
        severity: Severity = "warning" if faulty else "notice"
        summary = (
            "A link to another GPU is down" if faulty else "Some of the GPU's links are down or not wired"
        )
        self._judge(
            "interconnect_error", "link state", bool(lost or (down and up)), summary, evidence, severity
        )

    def _most_links_up_on_same_model(self) -> int:
        alike = (
            self._sample.readings.get(gpu.id) for gpu in self._sample.gpus if gpu.is_same_model(self._gpu)
        )
        return max(sum(link.up for link in each.links or ()) for each in alike if each)

    def _check_link_errors(self) -> None:
        links = [link for link in self._readings.links or () if link.errors]
        if links:
            # One counter for each link, since a link that comes back up would add its whole history to a sum.
            growth = sum(self._growth(f"link {link.name}", sum(link.errors.values())) for link in links)
            self._judge_rise("interconnect_error", "link errors", growth, self._thresholds.link_errors, None)

    def _judge_growth(
        self, cause: str, what: str, value: int | None, limit: int, few: Severity | None = "notice"
    ) -> None:
        if value is not None:
            self._judge_rise(cause, what, self._growth(what, value), limit, few)

    def _judge_rise(self, cause: str, what: str, growth: int, limit: int, few: Severity | None) -> None:
        severity = "warning" if growth >= limit else few
        summary = f"The GPU has had {'many ' * (growth >= limit > 1)}{what}"
        evidence = [f"{growth} {what} within {self._thresholds.window}; the limit is {limit}"]
        self._judge(cause, what, bool(growth and severity), summary, evidence, severity)

    def _growth(self, name: str, value: int) -> int:
        counter = advance_counter(
            self._counters.get(name), value, self._sample.taken, self._thresholds.window
        )
        self._counters[name] = counter
        return counter.growth

    def _judge(
        self,
        cause: str,
        subject: str,
        bad: bool,
        summary: str | None,
        evidence: list[str],
        severity: Severity | None = None,
        advice: str | None = None,
    ) -> None:
        self.outcomes[cause, subject] = None
        if bad:
            self.outcomes[cause, subject] = finding(
                cause,
                gpu=self._gpu.id,
                subject=subject,
                summary=summary,
                evidence=evidence,
                severity=severity,
                advice=advice,
            )
