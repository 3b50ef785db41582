"""What a trial of the service found."""

from typing import Literal

from msgspec import Struct

from gpuwatchd.model.status import EnvironmentStatus


class Problem(Struct, frozen=True, kw_only=True):
    """One problem that the trial found, with its evidence and advice."""

    # An error keeps the service from starting.
    severity: Literal["notice", "warning", "error"]
    environment: str | None = None
    summary: str
    evidence: tuple[str, ...] = ()
    advice: str = ""


class Report(Struct, frozen=True, kw_only=True):
    """The result of the trial: the status of each environment, and the problems found."""

    environments: tuple[EnvironmentStatus, ...] = ()
    problems: tuple[Problem, ...] = ()

    def has(self, severity: str) -> bool:
        return any(problem.severity == severity for problem in self.problems)
