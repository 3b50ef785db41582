"""Noticing that an environment's files have changed, as they do while pip or conda is at work."""

import contextlib

from gpuwatchd.model.environment import Environment, Software
from gpuwatchd.probing.environment_files import EnvironmentFiles, FilesError

CHANGED = "the environment's files changed meanwhile"
MISSING = "missing"


def installation_stamp(environment: Environment) -> str:
    """A digest that changes when the environment is reinstalled. It is empty if the files do not answer."""
    with contextlib.closing(EnvironmentFiles(environment)) as files:
        try:
            return files.stamp()
        except FilesError as error:
            return MISSING if error.kind == "missing" else ""
        except OSError:
            return ""


def versions_of(software: Software | None) -> tuple[str | None, ...] | None:
    """The main versions, which are all that tells one container image from the next."""
    return (software.python, software.torch, software.runtime, software.transformers) if software else None
