"""The options of the service commands."""

import argparse
from collections.abc import Callable


def add_service_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    pass
