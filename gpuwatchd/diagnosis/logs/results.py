"""The types that the classifier returns."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from gpuwatchd.model.findings import Finding

# "independent" is a real problem of its own that ranks below the root.
Role = Literal["root", "independent", "echo", "bystander"]


class LogFinding(Finding, frozen=True, kw_only=True):
    """A finding from a log, with the rule that matched and its role in the failure."""

    role: Role
    rule: str
    # Where each line of evidence is, as "file:line".
    places: tuple[str, ...] = ()
    # The cause that an echo follows from.
    echo_of: str | None = None


class KernelFinding(Finding, frozen=True, kw_only=True):
    """A finding from one kernel log record or Xid event, with what it says about the driver's recovery."""

    rule: str
    xid: int | None = None
    pid: int | None = None
    # Its rule is record-only: it goes into the history, and has no other effect.
    record_only: bool = False
    # A program's own fault, which never changes a GPU's health.
    user_fault: bool = False
    # The driver is about to try a recovery, whose outcome a later message tells.
    recovering: bool = False
    # The driver got over an earlier failure of this cause.
    recovered: bool = False
    # It did so by resetting the whole GPU.
    reset: bool = False
    # It is a notice unless a critical message of this cause follows on the same GPU.
    counts_before: str | None = None


class Suspect(Struct, frozen=True, kw_only=True):
    """A process of a distributed job to look at first. The logs may not give its rank or its host."""

    rank: int | None
    host: str | None
    why: str


class LogStack(Struct, frozen=True, kw_only=True):
    """The GPU and software that logs came from, as far as they tell."""

    vendor: str | None = None
    arch: str | None = None
    # By component, such as "torch" or "nccl".
    versions: dict[str, str] = {}


class Diagnosis(Struct, frozen=True, kw_only=True):
    """The result of classifying logs: every finding, and the root cause if there is one."""

    root: LogFinding | None
    # The root comes first.
    findings: tuple[LogFinding, ...]
    suspects: tuple[Suspect, ...] = ()
    # The last error line, if a log ends in a failure that no rule knows.
    unrecognized: str | None = None
    stack: LogStack = field(default_factory=LogStack)

    def with_root(self, root: LogFinding) -> "Diagnosis":
        """This diagnosis with a reworded root."""
        return replace(self, root=root, findings=(root, *self.findings[1:]))
