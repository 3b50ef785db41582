"""What the network ports, and the host's set-up for traffic between GPUs, do to the conditions."""

from msgspec.structs import replace

from gpuwatchd.diagnosis.fabric import notices, ports
from gpuwatchd.diagnosis.fabric.history import FabricHistory
from gpuwatchd.diagnosis.gpu_states import just_booted
from gpuwatchd.model.records import Condition
from gpuwatchd.state.conditions.evidence import Sampled
from gpuwatchd.state.conditions.step import Step
from gpuwatchd.state.cursors import FABRIC, read_cursor, write_cursor


def on_sample(step: Step, sampled: Sampled) -> None:
    sample, settings = sampled.sample, sampled.settings
    if sample.fabric_ports is None:
        return
    stored = history = _history(step)
    if history.boot_id != sample.boot_id:
        history = FabricHistory(boot_id=sample.boot_id, ports=history.without_counts().ports)
    setup, is_early = sample.peer_setup, just_booted(sample)
    history = replace(
        history,
        ports=ports.follow_ports(sample.fabric_ports, history.ports, sample.taken, settings),
        redirects=history.redirects | (setup.redirects if setup else {}),
    )
    # While the host starts, links are still training and services are still coming up.
    if is_early:
        history = history.without_counts()
    else:
        findings = ports.judge_ports(sample.fabric_ports, history.ports, settings)
        # A command whose settings expect no number of ports has not judged it, and so must not clear it.
        unjudged = ports.COUNT if settings.expect.fabric_ports is None else None
        step.follow_readings(
            "telemetry", findings, lambda each: each.cause == ports.CAUSE and each.subject != unjudged
        )
    if setup and not is_early:
        found = notices.setup_notices(sample, setup, history.redirects)
        step.follow_readings(
            "telemetry", found, lambda each: not each.gpu and each.subject in notices.SUBJECTS
        )
    if history != stored and (history.ports or history.redirects or FABRIC in step.state.bookmarks):
        write_cursor(step.state, FABRIC, history)


def accept_port(step: Step, condition: Condition) -> None:
    """If `condition` is about a port, make that port's present state its normal one."""
    if (condition.cause, condition.source) == (ports.CAUSE, "telemetry"):
        write_cursor(step.state, FABRIC, _history(step).accepting(condition.subject))


def restart_counts(step: Step) -> None:
    """Forget the outages and errors so far, as after cables have been worked on."""
    if FABRIC in step.state.bookmarks:
        write_cursor(step.state, FABRIC, _history(step).without_counts())


def _history(step: Step) -> FabricHistory:
    return read_cursor(step.state, FABRIC, FabricHistory) or FabricHistory()
