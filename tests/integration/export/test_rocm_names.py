"""The names of Wikimedia's exporter."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.doubles.sysfs import GIB
from tests.support.lab import eventually
from tests.unit.host.test_rocm_smi import rocm_smi  # noqa: F401

# The keys of rocm-smi's JSON from which that exporter takes each series.
SOURCES = {
    ("usage_percent",): "GPU use (%)",
    ("power_consumption_watts",): "Average Graphics Package Power (W)",
    ("fan_usage_percent",): "Fan speed (%)",
    ("temperature_celsius", "edge"): "Temperature (Sensor edge) (C)",
    ("temperature_celsius", "junction"): "Temperature (Sensor junction) (C)",
    ("temperature_celsius", "mem"): "Temperature (Sensor memory) (C)",
    ("memory_total_bytes", "vram"): "VRAM Total Memory (B)",
    ("memory_used_bytes", "vram"): "VRAM Total Used Memory (B)",
}


@pytest.fixture
def root(lab):
    # Every card then counts as busy, so no probe starts.
    lab.configure("probes", max_utilization=0)
    return lab.root


def by_card(text):
    cards = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples if family.name.startswith("amd_rocm_gpu_") else ():
            key = (
                sample.name.removeprefix("amd_rocm_gpu_"),
                *(v for k, v in sample.labels.items() if k != "card"),
            )
            cards.setdefault(sample.labels["card"], {})[key] = sample.value
    return cards


def test_cards_and_values_are_those_of_rocm_smi(lab, scripted, root, rocm_smi):  # noqa: F811
    # KFD lists them in another order than the bus does.
    for address in ("0000:c1:00.0", "0000:43:00.0", "0000:83:00.0"):
        lab.add_amd(address=address)
    lab.configure("serving", amd_rocm_names="rocm-smi", textfile="a.prom")
    daemon = lab.daemon()
    ours = eventually(lambda: by_card(daemon.get("/metrics")))
    theirs = json.loads(rocm_smi("--json --showuse --showpower --showtemp --showfan --showmeminfo vram"))
    assert len(ours) == 3
    assert ours == {
        card: {series: float(figures[key]) for series, key in SOURCES.items()}
        for card, figures in theirs.items()
    }
    eventually(lambda: by_card((lab.folder / "a.prom").read_text()) == ours)


def test_partitions_and_excluded_cards_keep_their_numbers_and_other_vendors_have_none(lab, scripted, root):
    lab.add_nvidia()
    excluded, split, plain = lab.add_amd(), lab.add_amd(partitions=2), lab.add_amd()
    split.start_job(root.add_process(4242), 3 * GIB, partition=1)
    lab.settings["exclude"] = [excluded.id]
    daemon = lab.daemon()
    eventually(lambda: daemon.series("gpu_power_watts", gpu=plain.id))
    assert by_card(daemon.get("/metrics")) == {}
    lab.configure("serving", amd_rocm_names="amd-smi")
    daemon.reload()
    cards = eventually(lambda: by_card(daemon.get("/metrics")))
    assert {card: each.get(("power_consumption_watts",)) for card, each in cards.items()} == {
        "1": 43,
        "2": None,
        "3": 44,
    }
    assert cards["2"] == {("memory_used_bytes", kind): 3 * GIB for kind in ("vram", "vis")}
    assert cards["3"]["memory_total_bytes", "vis"] == 64 * GIB
