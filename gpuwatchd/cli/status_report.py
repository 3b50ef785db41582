"""What `status` and `check` print: the verdict, then the GPUs, then each cause and what to do."""

from msgspec.structs import asdict, replace

from gpuwatchd.cli.output import EXIT_STATUS, print_json
from gpuwatchd.cli.terminal import Cell, Terminal, cell
from gpuwatchd.export.phrases import IN_USE, affected_text, health_counts, held_by, port_rows, ways_to_verify
from gpuwatchd.export.summary import fault_counts, finding_groups, reporters, summarize
from gpuwatchd.model.ages import terse_age
from gpuwatchd.model.status import GpuStatus, Status
from gpuwatchd.model.summary import RunSummary, StatusSummary
from gpuwatchd.worker.cases import DTYPE_NAMES

_GIB = 1 << 30
_PROBES_A_TABLE = 4


def present_status(status: Status, *, as_json: bool) -> int:
    """Print a status, and return its exit status."""
    if not as_json:
        return present_summary(summarize(status))
    print_json(**asdict(status))
    return EXIT_STATUS[status.health]


def present_summary(status: StatusSummary) -> int:
    """Print a summary for people, and return its exit status."""
    terminal = Terminal()
    terminal.line(cell(f"{status.health.upper()}:", status.health), _headline(status))
    for note in status.notes:
        terminal.line(note)
    terminal.table(
        ("#", "GPU", "NAME", "HEALTH", "VERIFIED", "LOAD", "HELD BY", "NOTE"),
        [
            *(_gpu_row(gpu, status.time) for gpu in status.gpus),
            *((g.index, g.id, g.name, "unmanaged", "", "", "", g.state_reason) for g in status.unmanaged),
        ],
    )
    for sentence in ways_to_verify(status.gpus):
        terminal.line(sentence)
    terminal.table(("PORT", "KIND", "LINK", "FIRMWARE", "ERRORS SO FAR"), port_rows(status.fabric_ports))
    _print_faults(terminal, status)
    _print_probes(terminal, status)
    _print_unverified(terminal, status)
    terminal.table(
        ("GPU", "PID", "USER", "SLURM JOB", "MEMORY"),
        (
            (
                gpu.id,
                p.pid,
                p.user,
                p.slurm_job,
                None if p.memory_bytes is None else f"{p.memory_bytes / _GIB:.1f} GiB",
            )
            for gpu in status.gpus
            for p in gpu.processes or ()
            if not p.worker_tag
        ),
    )
    terminal.table(
        ("HOLD", "GPU", "BY", "ENDS", "REASON"),
        (
            (h.name, h.gpu or "all", h.by, _hold_end(h.until, h.for_job, status.time), h.reason)
            for h in status.holds
        ),
    )
    terminal.table(
        ("SILENCED", "GPU", "ENVIRONMENT", "REASON"),
        (
            (" in ".join(filter(None, (s.cause, s.case))), s.gpu, s.environment, s.reason)
            for s in status.silences
        ),
    )
    _print_comparisons(terminal, status)
    _print_findings(terminal, status)
    return EXIT_STATUS[status.health]


def _print_comparisons(terminal: Terminal, status: StatusSummary) -> None:
    unsettled = [each for each in status.comparisons if each.is_open]
    terminal.table(
        ("GPU", "ENVIRONMENT", "SINCE THE STACK CHANGED", "DETAIL"),
        ((each.gpu, each.environment, each.verdict, each.summary) for each in unsettled),
    )
    if unsettled:
        terminal.line("See `gpuwatchd baseline --show`; then roll back, or `gpuwatchd baseline --accept`.")


def _headline(status: StatusSummary) -> str:
    counter = health_counts(status.gpus)
    causes = dict.fromkeys(found.cause for found in status.findings if found.severity != "notice")
    return f"{status.host}, {counter or 'no managed GPU'}" + (f" ({', '.join(causes)})" if causes else "")


def _gpu_row(gpu: GpuStatus, now: float) -> tuple[object, ...]:
    return (
        gpu.index,
        gpu.id,
        gpu.name,
        gpu.health,
        _verified(gpu, now),
        _load(gpu),
        held_by(gpu, now),
        _note(gpu),
    )


def _verified(gpu: GpuStatus, now: float) -> str:
    return "" if gpu.last_passed is None else f"{terse_age(now - gpu.last_passed)} ago"


def _load(gpu: GpuStatus) -> str:
    readings = gpu.readings
    if readings is None:
        return "asleep" if gpu.state == "suspended" else ""
    parts = [] if readings.utilization_ratio is None else [f"{readings.utilization_ratio:.0%}"]
    if readings.memory_used_bytes is not None and readings.memory_total_bytes:
        parts.append(f"{readings.memory_used_bytes / _GIB:.0f}/{readings.memory_total_bytes / _GIB:.0f} GiB")
    if readings.temperatures:
        parts.append(f"{max(each.celsius for each in readings.temperatures):.0f} C")
    return " ".join(parts)


def _note(gpu: GpuStatus) -> str:
    notes = [gpu.missing_evidence if gpu.health == "unknown" else None, gpu.waiting]
    if gpu.in_use:
        # That a process is there, the column before has said.
        notes = [IN_USE, *(note for note in notes if not (note or "").startswith("busy: in use"))]
    if gpu.identity_confirmed is False:
        notes.append("this torch cannot confirm which GPU it opened")
    return "; ".join(dict.fromkeys(filter(None, notes)))


def _hold_end(until: float | None, for_job: bool, now: float) -> str:
    if until is not None:
        return f"in {terse_age(until - now)}"
    return "with its job" if for_job else "on resume"


def _print_faults(terminal: Terminal, status: StatusSummary) -> None:
    terminal.table(
        ("GPU", "FAULTS IN 30 DAYS", "LATEST"),
        (
            (gpu.id, fault_counts(faults), f"{terse_age(status.time - faults[-1].since)} ago")
            for gpu in status.gpus
            if (faults := gpu.recent_faults)
        ),
    )


def _print_probes(terminal: Terminal, status: StatusSummary) -> None:
    probes = list(dict.fromkeys(each.probe for run in status.runs for each in run.probes))
    torch = {environment.name: environment.torch for environment in status.environments}
    # A few probes to a table, so that it fits a terminal.
    for start in range(0, len(probes), _PROBES_A_TABLE):
        shown = probes[start : start + _PROBES_A_TABLE]
        terminal.table(
            (
                "GPU",
                "ENVIRONMENT",
                "TORCH",
                *(probe.upper() for probe in shown),
                "TFLOP/S " + "/".join(DTYPE_NAMES),
            ),
            (
                (
                    run.gpu,
                    run.environment,
                    None if start else torch.get(run.environment),
                    *(_probe_cell(run, probe) for probe in shown),
                    _throughput(run) if "gemm" in shown else None,
                )
                for run in status.runs
            ),
        )


def _print_unverified(terminal: Terminal, status: StatusSummary) -> None:
    """Name the cases that could not be checked bit for bit, because their kernel is not deterministic."""
    for run in status.runs:
        if run.unverified:
            others = f" and {run.unverified - 1} more cases" if run.unverified > 1 else ""
            terminal.line(
                f"On {run.gpu} in {run.environment}, {run.first_unverified}{others} summed in a changing "
                "order, and could only be checked within a bound."
            )


def _probe_cell(run: RunSummary, name: str) -> Cell:
    probe = next((each for each in run.probes if each.probe == name), None)
    if probe is None or probe.outcome == "skipped":
        return cell("skipped" if probe else "")
    outcome, passes, failures = probe.outcome, probe.passes, probe.failures
    if outcome == "pass":
        return cell(f"{passes} pass", "green")
    return cell(f"{failures} {outcome}, {passes} pass" if passes or failures > 1 else outcome, "red")


def _throughput(run: RunSummary) -> str:
    rates = run.flops_per_second
    figures = [f"{rate / 1e12:.3g}" if (rate := rates.get(dtype)) else "-" for dtype in DTYPE_NAMES]
    return " / ".join(figures) if rates else ""


def _print_findings(terminal: Terminal, status: StatusSummary) -> None:
    """Print the findings. One that is the same on several GPUs or in several probes is printed once."""
    for group in finding_groups(status.findings):
        first = group[0]
        remarks = [", ".join(dict.fromkeys(found.gpu or "host" for found in group))]
        remarks += [f"environment {first.environment}"] if first.environment else []
        remarks += ["advisory"] if first.advisory else []
        remarks.append(f"for {terse_age(status.time - min(found.since for found in group))}")
        remarks += ["back after a reboot"] if any(found.repeat for found in group) else []
        remarks += filter(None, [reporters(group)])
        remarks += [f"silenced: {first.silenced}"] if first.silenced else []
        isolation = [f"isolate: {first.isolation}"] if first.isolation else []
        terminal.finding(
            replace(first, evidence=(*first.evidence, *isolation)),
            first.severity.upper(),
            remarks,
            affected=affected_text(who for found in group for who in found.affected),
        )
