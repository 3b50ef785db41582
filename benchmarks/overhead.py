"""What the daemon costs between rounds, beside node_exporter and nvitop-exporter on the same made-up GPUs.

scripts/install-bench-peers installs those two. The exit status is 1 if a target is missed.
"""

import argparse
import compileall
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gpuwatchd
from benchmarks.side_by_side import contenders, costs
from benchmarks.side_by_side.contenders import Contender
from gpuwatchd.config.telemetry import TelemetrySettings
from tests.support.lab import GPUWATCHD
from tests.support.steady_host import SteadyHost

VENDORS = ("amd", "nvidia")
FEW = 8
SCRAPE_SHARE = 0.5
MOST_MIB = 70
STATUS_FORMS = ("status", "status --json")


class Figures(NamedTuple):
    scrapes: dict[Contender, costs.Scrape]
    memory: dict[Contender, costs.Memory]
    cores: dict[Contender, float]
    # By contender and form of `status`. Bare Python is under None.
    launches: dict[tuple[Contender, str] | None, costs.Launch]

    def costs_of(self, ours: Contender) -> dict[str, float]:
        return {
            "scrape": self.scrapes[ours].seconds,
            "memory": self.memory[ours].alone_mib,
            "CPU": self.cores[ours],
            **{form: self.launches[ours, form].seconds for form in STATUS_FORMS},
        }


def measure(hosts: dict[Contender, SteadyHost], peers: list[Contender], seconds: int) -> Figures:
    def stir() -> None:
        for host in hosts.values():
            host.stir()

    everyone = [*hosts, *peers]
    scrapes = costs.median_scrapes(everyone)
    commands = {
        (ours, form): [GPUWATCHD, *form.split(), "--config", str(host.config)]
        for ours, host in hosts.items()
        for form in STATUS_FORMS
    }
    launches = costs.median_launches({None: [sys.executable, "-c", "pass"], **commands})
    cores = costs.idle_cores(everyone, seconds, stir)
    # Last, so that it includes whatever serving has left behind.
    return Figures(scrapes, {each: costs.memory(each) for each in everyone}, cores, launches)


def print_figures(figures: Figures) -> None:
    print(f"{'':26}{'series':>7}{'scrape ms':>11}{'PSS MiB':>9}{'alone':>7}{'CPU %':>7}", end="")
    print(f"{'status ms (CPU)':>17}{'--json ms (CPU)':>17}")
    for each, scrape in figures.scrapes.items():
        memory = figures.memory[each]
        launches = (figures.launches.get((each, form)) for form in STATUS_FORMS)
        print(
            f"{each.name:26}{scrape.series:7}{scrape.seconds * 1e3:11.2f}{memory.pss_mib:9.1f}"
            f"{memory.alone_mib:7.1f}{figures.cores[each] * 100:7.2f}"
            + "".join(f"{_milliseconds(launch):>17}" for launch in launches if launch)
        )
    print(f"{'bare Python':67}{_milliseconds(figures.launches[None]):>17}")
    print("alone: the PSS if no other program shared Python and its libraries")
    print(
        f"gpuwatchd reads the GPUs every {TelemetrySettings().interval:g} s, nvitop-exporter every "
        f"{contenders.NVITOP_INTERVAL_SECONDS} s, and node_exporter only when scraped"
    )


def _milliseconds(launch: costs.Launch) -> str:
    return f"{launch.seconds * 1e3:.0f} ({launch.cpu_seconds * 1e3:.0f})"


def targets(
    figures: Figures, daemons: dict[tuple[str, int], Contender], node: Contender, nvitop: Contender
) -> list[tuple[str, list[float], float]]:
    """Each is a measure, its value for each vendor, and the most that it may be."""
    few = [figures.costs_of(daemons[vendor, FEW]) for vendor in VENDORS]

    def over(cost: str, divisor: float) -> list[float]:
        return [each[cost] / divisor for each in few]

    rows = [
        ("scrape over node_exporter's", over("scrape", figures.scrapes[node].seconds), SCRAPE_SHARE),
        ("memory alone, MiB", over("memory", 1), MOST_MIB),
        ("CPU over nvitop-exporter's", over("CPU", figures.cores[nvitop]), 1),
    ]
    for count in {count for _, count in daemons} - {FEW}:
        many = [figures.costs_of(daemons[vendor, count]) for vendor in VENDORS]
        for cost in few[0]:
            growth = [large[cost] / small[cost] for small, large in zip(few, many, strict=True)]
            rows.append((f"{cost}, {count} GPUs over {FEW}", growth, count / FEW))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--many", type=int, default=64, choices=(FEW, 16, 32, 64), help="8 skips that part")
    parser.add_argument("--idle", type=int, default=60, metavar="SECONDS", help="how long CPU is counted")
    options = parser.parse_args()
    if not (contenders.NODE_EXPORTER and contenders.NVITOP_EXPORTER):
        parser.error("the peers are missing; run scripts/install-bench-peers")
    # As pip does when it installs. Compiling at each start costs both time and memory.
    compileall.compile_dir(Path(gpuwatchd.__file__).parent, quiet=2)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sizes = [(vendor, count) for count in sorted({FEW, options.many}) for vendor in VENDORS]
        hosts = {size: SteadyHost(folder / "{}{}".format(*size), *size) for size in sizes}
        for host in hosts.values():
            stack.callback(host.close)
            # A large host runs its own quick round, and is given copies of the rest.
            host.configure("probes", full=len(host.gpus) == FEW)
        running = {size: host.daemon() for size, host in hosts.items()}
        node = stack.enter_context(contenders.node_exporter(hosts["amd", FEW]))
        nvitop = stack.enter_context(contenders.nvitop_exporter(hosts["nvidia", FEW]))
        print("waiting for the full level and a baseline on every GPU", file=sys.stderr)
        for (vendor, count), host in hosts.items():
            if count > FEW:
                host.copy_days_work(running[vendor, count], hosts[vendor, FEW])
            host.settle(running[vendor, count])
        daemons = {size: contenders.ours(hosts[size], running[size]) for size in sizes}
        figures = measure({daemons[size]: hosts[size] for size in sizes}, [node, nvitop], options.idle)
    print_figures(figures)
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores\n")
    print(f"{'':34}" + "".join(f"{heading:>9}" for heading in (*VENDORS, "at most")))
    rows = targets(figures, daemons, node, nvitop)
    for name, values, most in rows:
        verdict = "met" if max(values) <= most else "MISSED"
        print(f"{name:34}" + "".join(f"{value:9.2f}" for value in values) + f"{most:9g}  {verdict}")
    return int(any(max(values) > most for _, values, most in rows))


if __name__ == "__main__":
    sys.exit(main())
