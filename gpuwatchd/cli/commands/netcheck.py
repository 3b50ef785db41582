"""`gpuwatchd netcheck`: find the bad node of a job. A launcher starts it once on each node."""

import argparse
import contextlib
import importlib.util
import os
import sys
from collections import Counter
from functools import partial

from msgspec.structs import asdict, replace

from gpuwatchd.cli.options import DURATIONS_HELP, duration, general_options, overrides_of, positive
from gpuwatchd.cli.output import DEGRADED, FAILED, OK, print_json
from gpuwatchd.cli.terminal import Terminal, cell
from gpuwatchd.cluster.netcheck.launch import read_launch
from gpuwatchd.cluster.netcheck.local_node import examine_node
from gpuwatchd.cluster.netcheck.records import Report
from gpuwatchd.cluster.netcheck.rounds import follow, lead
from gpuwatchd.cluster.netcheck.side import Participant
from gpuwatchd.cluster.netcheck.store import CutOff, Store
from gpuwatchd.config.durations import Duration
from gpuwatchd.config.loader import Configuration, load_configuration
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.doctor.shell import activated_prefix, shell_python
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.text import printable
from gpuwatchd.probing.interpreter import check_startable

_EXIT_STATUS = {"passed": OK, "slow": DEGRADED, "undetermined": DEGRADED, "failed": FAILED}
_STYLES = {"passed": "healthy", "slow": "degraded", "undetermined": "unknown", "failed": "failed"}
_MOST_MIB = 4096
# In a larger job, the tables leave out what passed.
_ROWS = 32


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Rank 0 prints the report. Exit status, on every node: 0 all passed, 1 slow or undetermined, "
        f"2 failed, 3 could not run. {DURATIONS_HELP}"
    )
    general_options(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--python", metavar="PATH", nargs=1, help="instead of the activated environment's")
    which.add_argument("--environment", metavar="NAME", nargs=1, help="use this configured environment")
    parser.add_argument("--user", metavar="NAME", help="whom root runs that Python as")
    parser.add_argument(
        "--timeout",
        metavar="DURATION",
        dest="pair_timeout",
        type=duration,
        default=Duration(60),
        help="one pair's deadline, once its processes have met; default 60s",
    )
    parser.add_argument(
        "--wait",
        metavar="DURATION",
        type=duration,
        default=Duration(60),
        help="for a node or a process to start; default 60s",
    )
    parser.add_argument(
        "--size", metavar="MIB", type=positive, help="of each all-reduce; default 256, or 8 with gloo"
    )


def execute(arguments: argparse.Namespace) -> int:
    if (arguments.size or 0) > _MOST_MIB:
        raise UsageError(f"--size is in MiB, and at most {_MOST_MIB}; lower it")
    launch, configuration = read_launch(os.environ), _configuration(arguments)
    environment = _environment(configuration)
    check_startable(environment)
    classifier = Classifier(configuration.rules_dir)
    with contextlib.closing(Store(launch, environment, 2 * arguments.wait)) as store:
        me = Participant(
            launch=launch,
            node=examine_node(configuration, launch, environment),
            environment=environment,
            classifier=classifier,
            wait=arguments.wait,
            timeout=arguments.pair_timeout,
        )
        try:
            store.connect()
            if launch.rank:
                return follow(me, store)
            size_bytes = arguments.size and arguments.size << 20
            return lead(me, store, size_bytes, partial(_present, as_json=arguments.json))
        except CutOff as error:
            root = classifier.classify(error.output, source="probe").root
            told = f"{launch.host} (rank {launch.rank}): {error}" + (f". {root.advice}" if root else "")
            if launch.rank == 0:
                raise UsageError(told) from None
            # Not 3, which srun would give as the job's status in place of rank 0's.
            print(f"gpuwatchd: {printable(told)}", file=sys.stderr)
            return FAILED


def _configuration(arguments: argparse.Namespace) -> Configuration:
    """The Python is the one that is named, or activated, or configured first, or else the shell's."""
    overrides = overrides_of(arguments)
    try:
        configuration = load_configuration(overrides)
    except UsageError as error:
        if overrides.config or overrides.environment:
            raise
        # The admin's file may be private, and a researcher can do without it.
        overrides = replace(overrides, defaults_only=True)
        configuration = load_configuration(overrides)
        print(f"gpuwatchd: the configuration was ignored: {printable(str(error))}", file=sys.stderr)
    is_configured = configuration.environments[0].kind != "default" and not activated_prefix(os.environ)
    if overrides.python or overrides.environment or is_configured:
        return configuration
    has_own = importlib.util.find_spec("torch") and not activated_prefix(os.environ)
    python = None if has_own else shell_python(os.environ)
    return load_configuration(replace(overrides, python=(python or sys.executable,)))


def _environment(configuration: Configuration) -> Environment:
    environment = configuration.environments[0]
    # A researcher's job runs as the researcher, whoever the daemon's workers run as.
    return environment if os.geteuid() == 0 else replace(environment, user=None)


def _present(report: Report, *, as_json: bool) -> int:
    if as_json:
        print_json(**asdict(report))
    else:
        _print(report)
    sys.stdout.flush()
    return _EXIT_STATUS[report.verdict]


def _print(report: Report) -> None:
    terminal, is_small = Terminal(), len(report.nodes) <= _ROWS
    names = {node.rank: node.host or f"rank {node.rank}" for node in report.nodes}
    counts = Counter[str](node.verdict for node in report.nodes)
    headline = ", ".join(f"{counts[each]} {each}" for each in reversed(_EXIT_STATUS) if counts[each])
    terminal.line(
        cell(f"{report.verdict.upper()}:", _STYLES[report.verdict]), f"{len(names)} nodes, {headline}"
    )
    if median := report.median_bus_bytes_per_second:
        transports = sorted({name for pair in report.pairs for name in pair.transports})
        over = f", over {' and '.join(transports)}" if transports else ""
        terminal.line(f"The median pair has a bus bandwidth of {_rate(median)}{over}.")
    for note in report.notes:
        terminal.line(note)
    terminal.table(
        ("RANK", "HOST", "VERDICT", "BEST", "WHY"),
        (
            (n.rank, n.host, cell(n.verdict, _STYLES[n.verdict]), _rate(n.bus_bytes_per_second), n.reason)
            for n in report.nodes
            if is_small or n.verdict != "passed"
        ),
    )
    terminal.table(
        ("ROUND", "PAIR", "OUTCOME", "BUS BANDWIDTH", "TRANSPORT"),
        (
            (
                pair.round,
                " + ".join(names[rank] for rank in pair.ranks),
                pair.outcome.replace("_", " "),
                _rate(pair.bus_bytes_per_second),
                ", ".join(pair.transports),
            )
            for pair in report.pairs
            if is_small or pair.outcome != "passed"
        ),
    )
    alike: dict[tuple[str, str], tuple[Finding, list[str]]] = {}
    for node in report.nodes:
        for found in node.findings:
            alike.setdefault((found.cause, found.summary), (found, []))[1].append(names[node.rank])
    for found, hosts in alike.values():
        more = f" and {len(hosts) - _ROWS} more" if len(hosts) > _ROWS else ""
        terminal.finding(found, found.severity.upper(), [", ".join(hosts[:_ROWS]) + more])


def _rate(bytes_per_second: float | None) -> str:
    return f"{bytes_per_second / 1e9:.3g} GB/s" if bytes_per_second else ""
