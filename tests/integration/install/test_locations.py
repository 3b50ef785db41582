import os

import pytest

from gpuwatchd.config import locations
from gpuwatchd.config.locations import default_config_file, default_state_dir
from gpuwatchd.state.storage.status_socket import status_listener


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The caller's own folders, on a machine whose system folders are beside them."""
    for name in ("SYSTEM_CONFIG", "SYSTEM_STATE", "SYSTEM_UNIT", "_PACKAGED_UNIT"):
        monkeypatch.setattr(locations, name, tmp_path / name)
    own = tmp_path / ("deep" * 30) / "gpuwatchd"
    own.mkdir(parents=True)
    monkeypatch.setenv("XDG_STATE_HOME", str(own.parent))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(own.parent))
    return own


def test_without_the_service_the_state_is_the_callers_own(home):
    assert default_state_dir() == home


def test_a_home_at_the_services_folder_counts_only_once_it_is_installed(home, monkeypatch):
    monkeypatch.setenv("HOME", str(locations.SYSTEM_STATE))
    assert default_state_dir(for_daemon=True) == home
    locations.SYSTEM_UNIT.touch()
    assert default_state_dir(for_daemon=True) == locations.SYSTEM_STATE


def test_a_dead_link_for_ones_own_state_is_no_daemon(home):
    locations.SYSTEM_UNIT.touch()
    home.rmdir()
    home.symlink_to("gone")
    assert default_state_dir() == locations.SYSTEM_STATE


def test_the_service_outranks_the_remains_of_an_earlier_run(home):
    locations.SYSTEM_UNIT.touch()
    (home / "state.db").touch()
    (home / "status.sock").touch()
    assert default_state_dir() == locations.SYSTEM_STATE


def test_a_daemon_of_ones_own_outranks_the_service(home):
    locations.SYSTEM_UNIT.touch()
    assert default_state_dir(for_daemon=True) == home
    with status_listener(home):
        assert default_state_dir() == home


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_ignores_the_daemon_and_configuration_of_the_user_behind_sudo(home):
    locations.SYSTEM_CONFIG.touch()
    (home / "config.toml").touch()
    for path in (home, home / "config.toml"):
        os.chown(path, 65534, -1)
    assert default_config_file() == home / "config.toml"
    locations.SYSTEM_UNIT.touch()
    with status_listener(home):
        assert (default_state_dir(), default_config_file()) == (
            locations.SYSTEM_STATE,
            locations.SYSTEM_CONFIG,
        )
