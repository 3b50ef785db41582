"""Running the trial as the service would run: the same unit and drop-ins, with another command."""

import re
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpuwatchd.install.layout import COMMAND
from gpuwatchd.install.report import Report
from gpuwatchd.install.system import attempt, journal_since, run
from gpuwatchd.model.errors import UsageError

_UNIT = Path("/run/systemd/system/gpuwatchd-trial.service")


def run_trial(unit_parts: Iterable[bytes], command: Path, config: Path) -> Report:
    started = time.time()
    with tempfile.TemporaryDirectory(dir="/run", prefix="gpuwatchd-") as folder:
        answer = Path(folder, "report.json")
        _UNIT.write_text(trial_unit(unit_parts, command, config, answer))
        try:
            run("systemctl", "daemon-reload")
            attempt("systemctl", "start", _UNIT.name)
            return msgspec.json.decode(answer.read_bytes(), type=Report)
        except (FileNotFoundError, msgspec.DecodeError):
            raise UsageError(
                f"the service's user cannot run {sys.executable}, or its unit is wrong, so nothing was "
                f"changed; the journal says: {journal_since(_UNIT.name, started)}"
            ) from None
        finally:
            attempt("systemctl", "stop", _UNIT.name)
            attempt("systemctl", "reset-failed", _UNIT.name)
            _UNIT.unlink()
            attempt("systemctl", "daemon-reload")


def trial_unit(unit_parts: Iterable[bytes], command: Path, config: Path, answer: Path) -> str:
    # COMMAND is still the old version, if it is there at all.
    service = "\n".join(part.decode(errors="replace") for part in unit_parts)
    service = service.replace(f" {COMMAND} ", f" {_word(command)} ")
    return f"""{service}
[Unit]
Description=Trial of gpuwatchd's environments
[Service]
Type=oneshot
ExecStart=
ExecStart={_word(Path(sys.executable))} -I -m gpuwatchd.install.trial {_word(config)}
ExecStartPost=
ExecReload=
ExecStop=
ExecStopPost=
Restart=no
WatchdogSec=0
TimeoutStartSec=30min
StandardOutput=file:{answer}
StandardError=journal
"""


def _word(path: Path) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", str(path)).replace("%", "%%") + '"'
