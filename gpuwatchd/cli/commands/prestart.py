"""`gpuwatchd prestart`: create NVIDIA's device nodes before the service starts."""

import argparse
import os
import sys

from gpuwatchd.cli.options import general_options, refuse_options
from gpuwatchd.cli.output import DEGRADED, OK
from gpuwatchd.install.device_nodes import create_device_nodes
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.text import printable


def add_options(parser: argparse.ArgumentParser) -> None:
    general_options(parser, json=False)


def execute(arguments: argparse.Namespace) -> int:
    refuse_options(arguments, "config", "state_dir")
    sysroot = os.path.abspath(arguments.sysroot or "/")
    if not os.path.isdir(sysroot):
        raise UsageError(f"sysroot {sysroot} is not a folder; name the one that holds sys and proc")
    problems = create_device_nodes(sysroot.rstrip("/"))
    for problem in problems:
        print(printable(f"NVIDIA's device nodes may be missing: {problem}"), file=sys.stderr)
    return DEGRADED if problems else OK
