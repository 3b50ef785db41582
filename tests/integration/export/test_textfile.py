"""The file for node_exporter, and a daemon that opens no port."""

import os
import signal
import stat

import psutil
from prometheus_client.parser import text_string_to_metric_families

from gpuwatchd.export.metrics.textfile import Textfile
from tests.support.lab import eventually


def values(file):
    families = text_string_to_metric_families(file.read_text())
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_with_no_port_the_file_is_kept_current_moves_on_reload_and_goes_on_stop(resting_lab):
    lab, folder = resting_lab, resting_lab.folder / "node"
    folder.mkdir()
    lab.settings["listen"] = " None "
    lab.configure("serving", textfile="node/a.prom")
    daemon = lab.daemon()
    eventually((folder / "a.prom").exists)
    first = values(folder / "a.prom")["gpuwatchd_state_timestamp_seconds"]
    eventually(lambda: values(folder / "a.prom")["gpuwatchd_state_timestamp_seconds"] > first)
    assert psutil.Process(daemon.process.pid).net_connections("inet") == []
    assert lab.json("status")["holds"]

    lab.configure("serving", textfile="node/b.prom")
    lab.settings["listen"] = "127.0.0.1:0"
    daemon.reload()
    eventually((folder / "b.prom").exists)
    assert not (folder / "a.prom").exists()
    assert daemon.total("textfile_success") == 1
    lab.settings["listen"] = "none"
    daemon.reload()
    assert psutil.Process(daemon.process.pid).net_connections("inet") == []
    assert daemon.stop() == 0
    assert (list(folder.iterdir()), lab.processes()) == ([], [])


def test_a_folder_that_cannot_be_written_shows_and_mends_and_a_killed_daemon_leaves_no_file(resting_lab):
    lab, folder = resting_lab, resting_lab.folder / "node"
    lab.configure("serving", textfile="node/a.prom")
    daemon = lab.daemon()
    daemon.until(lambda status: f"cannot write {folder}/a.prom: No such file" in status["notes"][-1])
    assert [sample.value for sample in daemon.series("textfile_success")] == [0]
    folder.mkdir()
    daemon.until(lambda status: not any("cannot write" in note for note in status["notes"]))
    eventually(lambda: values(folder / "a.prom")["gpuwatchd_textfile_success"])
    daemon.stop(signal.SIGKILL)
    eventually(lambda: not lab.processes(), "the orphans to go")
    assert list(folder.iterdir()) == []


def test_a_reader_sees_only_whole_files_whatever_the_umask(tmp_path):
    file, texts = tmp_path / "a.prom", [letter * 300_000 for letter in (b"a", b"b")]
    umask = os.umask(0o077)
    textfile = Textfile(str(file))
    try:
        textfile.offer(texts[0])
        eventually(file.exists)
        for turn in range(300):
            textfile.offer(texts[turn % 2])
            assert file.read_bytes() in texts
            assert [each.name for each in tmp_path.glob("*.prom")] == ["a.prom"]
        assert stat.S_IMODE(file.stat().st_mode) == 0o644
    finally:
        os.umask(umask)
        textfile.close()


def test_a_link_is_not_written_through_and_a_failed_write_withdraws_the_old_file(tmp_path):
    file, draft, precious = tmp_path / "a.prom", tmp_path / ".a.prom.tmp", tmp_path / "precious"
    precious.write_text("kept")
    file.symlink_to(precious)
    draft.symlink_to(precious)
    textfile = Textfile(str(file))
    try:
        textfile.offer(b"first")
        eventually(lambda: file.read_bytes() == b"first")
        assert precious.read_text() == "kept"
        draft.mkdir()
        textfile.offer(b"second")
        eventually(lambda: textfile.error)
        assert not file.exists()
    finally:
        textfile.close()
