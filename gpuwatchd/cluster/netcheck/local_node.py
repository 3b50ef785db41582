"""This node as it joins: the job's GPUs, its ports, and whatever keeps it from taking part."""

import contextlib
import ipaddress
import os
import socket
from dataclasses import dataclass

import psutil

from gpuwatchd import __version__
from gpuwatchd.cluster.netcheck.launch import Launch
from gpuwatchd.cluster.netcheck.records import Arrival
from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.fabric.notices import memlock_notices
from gpuwatchd.doctor.daemon_status import ask_daemon
from gpuwatchd.doctor.machine import Machine
from gpuwatchd.host.fabric.memlock import process_limit
from gpuwatchd.host.monitor import HostMonitor
from gpuwatchd.model.environment import Environment
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.host import HostSample
from gpuwatchd.state.pauses import describe_pause, maintenance_pause


@dataclass(frozen=True)
class LocalNode:
    """What this node tells the others, and the GPUs that it will use."""

    arrival: Arrival
    gpus: tuple[Gpu, ...] = ()


def examine_node(configuration: Configuration, launch: Launch, environment: Environment) -> LocalNode:
    settings, address = configuration.settings, source_address(launch.master)
    status, _ = ask_daemon(configuration)
    # An admin who has paused the host may be unloading the driver.
    if pause := status and maintenance_pause(status.holds):
        return LocalNode(
            Arrival(host=launch.host, version=__version__, obstacle=f"it is {describe_pause(pause)}")
        )
    with contextlib.closing(
        HostMonitor(configuration.sysroot, settings.telemetry, settings.exclude)
    ) as monitor:
        sample = monitor.sample()
    machine = Machine(sample, status, settings, os.environ | environment.variables)
    vendors = machine.vendors_for(None)
    gpus = next(filter(None, (machine.gpus_at_stake([vendor]) for vendor in vendors)), [])
    if gpus and launch.shares_node:
        raise UsageError(
            "several were started on this node, and each would use all its GPUs; start one a node"
        )
    problems = [outcome.problem for gpu in gpus if (outcome := machine.outcome_of(gpu)) and outcome.problem]
    # A job that was given no GPU is tested with gloo. One whose GPUs are gone must not pass that way.
    problems += [each for each in machine.obstacles(vendors) if each.verdict != "setup"]
    ports = len(sample.working_ports)
    limit = process_limit("", "this job", "self") if gpus and ports else None
    arrival = Arrival(
        host=launch.host,
        version=__version__,
        address=address,
        gpus=tuple(gpu.id for gpu in gpus),
        cpus=len(os.sched_getaffinity(0)),
        ports_up=ports,
        obstacle=problems[0].finding.summary if problems else _other_users(gpus, sample),
        is_faulty=any(each.verdict == "machine" for each in problems),
        findings=(
            *dict.fromkeys(each.finding for each in problems),
            *memlock_notices([limit] if limit else []),
        ),
    )
    return LocalNode(arrival, tuple(gpus))


def source_address(host: str) -> str | None:
    """This node's address on the route to `host`. No packet is sent."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)
            return str(route.getsockname()[0])
    except (OSError, UnicodeError):
        return None


def interface_towards(partner: Arrival, launch: Launch) -> str | None:
    """For gloo, which would take the address of the host's name: on many hosts, a loopback one."""
    # Rank 0 may reach itself over loopback, and is then reached at the address that the launcher gave.
    is_usable = partner.address and not ipaddress.ip_address(partner.address).is_loopback
    own = source_address(partner.address if partner.address and is_usable else launch.master)
    interfaces = psutil.net_if_addrs().items()
    return next(
        (name for name, addresses in interfaces if any(each.address == own for each in addresses)), None
    )


def _other_users(gpus: list[Gpu], sample: HostSample) -> str | None:
    for gpu in gpus:
        for process in sample.processes.get(gpu.id, ()):
            # A daemon's probe gives way.
            if not (process.graphics or process.worker_tag):
                return f"GPU {gpu.id} is in use by {process.user or f'process {process.pid}'}"
    return None
