"""What running processes cost. Contenders are measured at once or in turns, so that drift hits them alike."""

import contextlib
import random
import resource
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.side_by_side.contenders import Contender, scrape

_SCRAPES = 300
_LAUNCHES = 15
_AS_PROMETHEUS = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}


class Scrape(NamedTuple):
    seconds: float
    series: int


class Memory(NamedTuple):
    pss_mib: float
    # Its PSS if no other program shared Python and its libraries with it.
    alone_mib: float


class Launch(NamedTuple):
    seconds: float
    cpu_seconds: float


def median_scrapes(contenders: Sequence[Contender]) -> dict[Contender, Scrape]:
    """Over kept connections, as Prometheus scrapes, until the body's last byte."""
    times = defaultdict(list)
    with contextlib.ExitStack() as stack:
        connections = {each: stack.enter_context(contextlib.closing(each.connect())) for each in contenders}
        series = {each: _count_series(scrape(connections[each])) for each in contenders}
        for _ in range(_SCRAPES):
            for each in random.sample(contenders, len(contenders)):
                start = time.perf_counter()
                scrape(connections[each], _AS_PROMETHEUS)
                times[each].append(time.perf_counter() - start)
    return {each: Scrape(statistics.median(times[each]), series[each]) for each in contenders}


def idle_cores(
    contenders: Sequence[Contender], seconds: int, each_second: Callable[[], None]
) -> dict[Contender, float]:
    """The share of a core that each uses while nobody asks it anything."""
    pids = {each: each.pids() for each in contenders}
    start = time.monotonic()
    before = {each: _cpu_seconds(pids[each]) for each in contenders}
    for second in range(1, seconds + 1):
        each_second()
        time.sleep(max(0.0, start + second - time.monotonic()))
    elapsed = time.monotonic() - start
    cores = {each: (_cpu_seconds(pids[each]) - before[each]) / elapsed for each in contenders}
    assert pids == {each: each.pids() for each in contenders}, "a round began, or a sampler was replaced"
    return cores


def memory(contender: Contender) -> Memory:
    pss = anonymous = 0
    # By the file and offset of a mapping: the most that any of the processes has resident.
    mapped: dict[tuple[str, ...], int] = defaultdict(int)
    for pid in contender.pids():
        for words in map(str.split, Path(f"/proc/{pid}/smaps").read_text().splitlines()):
            if not words[0].endswith(":"):
                place = tuple(words[2:5])
            elif words[0] == "Rss:":
                resident = int(words[1])
            elif words[0] == "Pss:":
                pss += int(words[1])
            elif words[0] == "Anonymous:":
                anonymous += int(words[1])
                mapped[place] = max(mapped[place], resident - int(words[1]))
    return Memory(pss / 1024, (anonymous + sum(mapped.values())) / 1024)


def median_launches(commands: Mapping[Hashable, Sequence[str]]) -> dict[Hashable, Launch]:
    """From start to exit, into a pipe. Each must exit with 0."""
    launches = defaultdict(list)
    for _ in range(_LAUNCHES):
        for key in random.sample(list(commands), len(commands)):
            start, used = time.perf_counter(), _children_cpu_seconds()
            subprocess.run(commands[key], check=True, stdout=subprocess.PIPE)
            launches[key].append((time.perf_counter() - start, _children_cpu_seconds() - used))
    return {key: Launch(*map(statistics.median, zip(*each, strict=True))) for key, each in launches.items()}


def _count_series(text: bytes) -> int:
    return sum(not line.startswith(b"#") for line in text.splitlines())


def _cpu_seconds(pids: Sequence[int]) -> float:
    # What clock_getcpuclockid(3) gives. /proc counts in steps of 10 ms, too coarse for an idle process.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
