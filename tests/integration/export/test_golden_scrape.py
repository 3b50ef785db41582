"""A whole scrape of the real daemon, line for line. UPDATE_GOLDEN=1 writes the files anew."""

import contextlib
import os
import re
from pathlib import Path

import pytest

from gpuwatchd import __version__
from tests.support.steady_host import SteadyHost

# Families whose values are times, speeds, or counts of what repeats on a schedule.
VARYING = re.compile(r"\w+_(seconds|(flops|bytes)_per_second|error_ratio|runs_total)\b")
# Every case has the same families, so one speaks for all.
OTHER_CASE = re.compile(r'case="(?!throughput-bf16")|probe="(?!gemm")')


def steady_lines(scrape):
    for line in scrape.replace(f'version="{__version__}"', 'version="VERSION"').splitlines(keepends=True):
        if not OTHER_CASE.search(line):
            yield line.rpartition(" ")[0] + " VARIES\n" if VARYING.match(line) else line


@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
def test_a_scrape_after_a_round(tmp_path, vendor):
    with contextlib.closing(SteadyHost(tmp_path, vendor, 1)) as host:
        host.configure("serving", amd_rocm_names="rocm-smi", textfile="metrics.prom")
        host.configure("probes", full=False)
        daemon = host.daemon()
        daemon.until_health("healthy")
        scrape = "".join(steady_lines(daemon.get("/metrics")))
    golden = Path(__file__).with_name("golden") / f"{vendor}.prom"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(scrape)
    assert scrape == golden.read_text()
