"""The entry point: runs one command, and turns any error into exit status 3."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence

from gpuwatchd.cli.output import UNKNOWN, print_json
from gpuwatchd.cli.parser import parse_arguments
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        return _run(words)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print(f"gpuwatchd: {printable(str(error))}", file=sys.stderr)
        # Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("gpuwatchd: interrupted", file=sys.stderr)
    except Exception:
        # Python's own status for this is 1, which would read as a degraded machine.
        sys.excepthook(*sys.exc_info())
    return UNKNOWN


def _run(words: list[str]) -> int:
    try:
        arguments = parse_arguments(words)
        status: int = arguments.execute(arguments)
    except UsageError as error:
        message = printable(str(error))
        with contextlib.suppress(OSError):
            print(f"gpuwatchd: {message}", file=sys.stderr)
        if "--json" in words:
            print_json(error=message)
        status = UNKNOWN
    sys.stdout.flush()
    return status
