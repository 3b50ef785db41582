"""The options of the slurm commands."""

import argparse
from collections.abc import Callable


def add_slurm_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    pass
