"""The configuration files that the installer and the Ansible role write."""

import os
import runpy
from pathlib import Path

import pytest
import tomli
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuwatchd.config.loader import Overrides, load_configuration
from gpuwatchd.config.settings import Settings
from gpuwatchd.config.toml_file import read_toml
from gpuwatchd.install.changes import Changes, File, Link, entry_at, put
from gpuwatchd.install.first_config import choose_config, first_config
from gpuwatchd.model.errors import UsageError
from tests.support.lab import REPOSITORY

ANSIBLE = REPOSITORY / "deploy/ansible"
to_toml = runpy.run_path(ANSIBLE / "roles/gpuwatchd/filter_plugins/gpuwatchd_toml.py")["to_toml"]
VALUES = st.recursive(
    st.text()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def environments(file):
    return {each.name: each.argv[0] for each in load_configuration(Overrides(config=str(file))).environments}


def test_the_first_configuration_names_each_environment_after_its_folder(tmp_path):
    wanted = {
        "lab": "/srv/lab/bin/python",
        "lab-2": "/home/a/lab/.venv/bin/python",
        'a "b"': '/srv/a "b"/bin/python',
        "system": "/usr/bin/python3",
    }
    (tmp_path / "config.toml").write_bytes(first_config(list(wanted.values())))
    assert environments(tmp_path / "config.toml") == wanted


def test_only_the_unedited_example_gives_way_without_being_told_to(tmp_path):
    target, python = tmp_path / "config.toml", ["/srv/lab/bin/python"]
    target.write_bytes(first_config([]))
    assert choose_config(target, python, None, replace=False) == (first_config(python), [])
    target.write_bytes(first_config([]) + b"# ours\n")
    data, notes = choose_config(target, python, None, replace=False)
    assert data is None
    assert "does not name /srv/lab/bin/python" in notes[0]
    assert choose_config(target, python, None, replace=True) == (first_config(python), [])


@pytest.mark.parametrize(
    ("pythons", "text", "replace", "message"),
    [
        ([], None, True, "needs --config or --python"),
        (["python3"], None, False, "is no path"),
        (["/usr/bin/python3"], "", False, "drop one"),
        ([], "lisen = 1", False, "lisen"),
    ],
)
def test_a_wrong_request_is_refused(tmp_path, pythons, text, replace, message):
    source = None if text is None else tmp_path / "given.toml"
    if source:
        source.write_text(text)
    with pytest.raises(UsageError, match=message):
        choose_config(tmp_path / "config.toml", pythons, source, replace=replace)


def test_a_configuration_from_a_pipe_is_refused_and_not_installed_empty(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b'listen = ":1"')
    os.close(writer)
    with open(reader), pytest.raises(UsageError, match="is not a file"):
        choose_config(tmp_path / "config.toml", [], Path(f"/dev/fd/{reader}"), replace=True)


def test_changes_are_taken_back_exactly(tmp_path):
    put(tmp_path / "file", File(b"old", 0o600))
    put(tmp_path / "link", Link("old"))
    put(tmp_path / "gone", File(b"old"))
    before = {path: entry_at(path) for path in tmp_path.iterdir()}
    wanted = {"file": File(b"new"), "link": Link("new"), "gone": None, "added": File(b"new")}
    changes = Changes({tmp_path / name: entry for name, entry in wanted.items()})
    changes.apply()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["added", "file", "link"]
    assert (tmp_path / "file").read_bytes() == b"new"
    changes.undo()
    assert {path: entry_at(path) for path in tmp_path.iterdir()} == before


@settings(deadline=None, suppress_health_check=list(HealthCheck), max_examples=60)
@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_the_role_writes_any_variables_as_the_same_toml(variables):
    assert tomli.loads(to_toml(variables)) == variables


def test_the_example_inventory_is_a_valid_configuration(tmp_path):
    example = yaml.safe_load((ANSIBLE / "inventory.example.yml").read_text())["gpu"]["vars"][
        "gpuwatchd_config"
    ]
    (tmp_path / "config.toml").write_text(to_toml(example | {"exclude": None}))
    assert environments(tmp_path / "config.toml") == {"lab": "/srv/venvs/lab/bin/python"}


@pytest.mark.parametrize(("under_slurm", "beside_idle"), [(False, True), (True, False)])
def test_a_new_installation_says_how_busy_gpus_get_probed(tmp_path, under_slurm, beside_idle):
    target = tmp_path / "config.toml"
    data, _ = choose_config(target, ["/srv/lab/bin/python"], None, replace=False, under_slurm=under_slurm)
    target.write_bytes(data)
    assert read_toml(target, Settings).probes.when_held_idle == beside_idle
    assert (b"VERIFY_AFTER" in data) == under_slurm


def test_an_example_from_before_that_setting_gains_an_environment_and_nothing_else(tmp_path):
    target = tmp_path / "config.toml"
    target.write_bytes(first_config([], policies=""))
    data, _ = choose_config(target, ["/srv/lab/bin/python"], None, replace=False)
    assert (b"/srv/lab/bin/python" in data, b"when_held_idle" in data) == (True, False)
    assert b"drain_on" not in data


def test_only_a_new_installation_drains_on_hardware(tmp_path):
    target = tmp_path / "config.toml"
    for pythons in ([], ["/srv/lab/bin/python"]):
        target.write_bytes(choose_config(target, pythons, None, replace=False)[0])
        assert read_toml(target, Settings).policy.drain_on == "hardware"
    target.write_text('listen = ":20835"')
    assert choose_config(target, [], None, replace=False)[0] is None
    assert read_toml(target, Settings).policy.drain_on == "failed"
