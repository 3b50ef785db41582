"""Every command is listed, has its own help, and is imported only when it is chosen."""

import pkgutil
import subprocess
import sys

import pytest

from gpuwatchd.cli import commands
from gpuwatchd.cli.parser import COMMANDS, parse_arguments

LIST_MODULES = """
import sys
from gpuwatchd.cli.main import main
try:
    main()
finally:
    print(*sys.modules, file=sys.stderr)
"""


def test_the_list_names_every_module():
    assert set(COMMANDS) == {module.name for module in pkgutil.iter_modules(commands.__path__)}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_with_the_general_options(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments([name, "--help"])
    text = capsys.readouterr().out
    assert f"gpuwatchd {name}" in text
    assert ("--state-dir" in text, "--json" in text) == (True, name not in ("run", "prestart"))


@pytest.mark.parametrize(("words", "imported"), [(["--help"], set()), (["status"], {"status"})])
def test_status_and_help_import_no_other_command_and_no_probing_code(lab, words, imported):
    lab.save()
    argv = [sys.executable, "-c", LIST_MODULES, *words, "--config", lab.config]
    modules = subprocess.run(argv, env=lab.variables, capture_output=True, text=True).stderr.split()
    assert "gpuwatchd.cli.parser" in modules
    assert {name for name in COMMANDS if f"gpuwatchd.cli.commands.{name}" in modules} == imported
    heavy = tuple(f"gpuwatchd.{package}" for package in ("rounds", "host", "diagnosis", "upgrade", "probing"))
    assert not [name for name in modules if name.startswith(heavy)]
