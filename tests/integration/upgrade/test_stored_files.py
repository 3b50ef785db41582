"""What a release stored must open in every later one, and what is no snapshot is named for what it is."""

import contextlib
import json
import sqlite3
from pathlib import Path

import msgspec
import pytest

from gpuwatchd.upgrade.documents import read_snapshot
from tests.support.upgrade import scripted_stack

HERE = Path(__file__).parent
VERSION_1 = HERE / "snapshot-version-1.json"


def holds_all_of(new, old):
    if isinstance(old, dict):
        return all(key in new and holds_all_of(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds_all_of, new, old))
    return new == old


def test_a_version_1_snapshot_opens_whole():
    assert holds_all_of(
        json.loads(msgspec.json.encode(read_snapshot(VERSION_1))), json.loads(VERSION_1.read_text())
    )


def test_a_version_1_snapshot_is_compared_with_a_fresh_run(lab):
    lab.add_nvidia()
    scripted_stack(lab, "lab")
    comparison = lab.json("compare", VERSION_1)
    assert [(each["kind"], each["case"]) for each in comparison["changes"]] == [
        ("fixed", "vocab16-fp16"),
        ("finding_gone", None),
    ]
    assert [(each["shape"]["m"], each["pace"]) for each in comparison["speeds"]] == [(1024, "same")] * 3


def test_a_version_2_database_keeps_its_baseline_and_its_comparison(lab):
    (lab.folder / "state/baselines").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(lab.folder / "state/state.db")) as connection:
        connection.executescript((HERE / "state-version-2.sql").read_text())
        name = json.loads(connection.execute("SELECT body FROM baselines").fetchone()[0])["comparison_file"]
    (lab.folder / "state/baselines" / name).write_bytes((HERE / "comparison-version-1.json").read_bytes())
    [baseline] = lab.json("baseline")["baselines"]
    assert (baseline["comparison"]["verdict"], baseline["comparison"]["changes"]) == (
        "regressed",
        {"slower": 1},
    )
    assert lab.json("baseline", "--show")["changes"][0]["case"] == "throughput-bf16"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: data[:500] + bytes(4000), "is truncated"),
        (lambda data: b"", "is empty"),
        (lambda data: b'{"schema": 1, "health": "healthy"}', "not a gpuwatchd snapshot"),
        (lambda data: b"[1, 2]", "not a gpuwatchd snapshot"),
        (lambda data: b"\x89PNG\r\n\x1a\n\xff", "not a gpuwatchd snapshot"),
        (lambda data: data.replace(b'"version":1', b'"version":2,"runs":7', 1), "newer format, version 2"),
        (lambda data: data.replace(b'"seconds":[', b'"seconds":[-1,', 1), "damaged snapshot"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(lab, spoil, message):
    bad = lab.folder / "bad.json"
    bad.write_bytes(spoil(VERSION_1.read_bytes()))
    done = lab.run("compare", VERSION_1, bad)
    assert (done.returncode, done.stdout, message in done.stderr, "bad.json" in done.stderr) == (
        3,
        "",
        True,
        True,
    ), done.stderr
