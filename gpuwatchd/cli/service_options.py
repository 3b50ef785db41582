"""The options of the service commands."""

import argparse
from collections.abc import Callable

from gpuwatchd.model.errors import UsageError

_INSTALL_EPILOG = (
    "--config or --python gives the first configuration; an existing one is kept. "
    "Exit status: 0 running, 1 running with warnings, 3 left as it was."
)


def add_service_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    _install_options(command("install", "install or upgrade the systemd service, as root", _INSTALL_EPILOG))
    command("uninstall", "remove the systemd service, as root").add_argument(
        "--purge", action="store_true", help="also remove its configuration, history, snapshots and user"
    )
    command("prestart", "create NVIDIA's device nodes, as root; the service runs this itself", json=False)


def refuse_options(arguments: argparse.Namespace, *names: str) -> None:
    """For the general options that a command would otherwise ignore."""
    for name in names:
        if getattr(arguments, name) is not None:
            raise UsageError(f"{arguments.command} takes no --{name.replace('_', '-')}; leave it out")


def _install_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python", metavar="PATH", action="append", default=[], help="an interpreter to probe (repeatable)"
    )
    parser.add_argument(
        "--replace-config", action="store_true", help="replace the configuration, once the new one is tried"
    )
    parser.add_argument(
        "--docker",
        action=argparse.BooleanOptionalAction,
        help="let the service use Docker, which is root-equivalent; kept across upgrades",
    )
    parser.add_argument(
        "--apptainer",
        action=argparse.BooleanOptionalAction,
        help="let the service start containers in user namespaces; kept across upgrades",
    )
