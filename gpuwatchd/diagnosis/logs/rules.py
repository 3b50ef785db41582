"""Rules as data: their form, and loading them from folders of TOML files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from gpuwatchd.config.mistakes import explain_mistake
from gpuwatchd.config.section import Section
from gpuwatchd.config.toml_file import read_toml
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.findings import Severity
from gpuwatchd.model.text import printable

BUILT_IN = Path(__file__).parent.parent / "rules"

# A "warning" is often survived, a "cosmetic" one always. An "aside" is never the root.
Weight = Literal["error", "warning", "cosmetic", "aside"]
WEIGHTS: tuple[Weight, ...] = get_args(Weight)
Origin = Literal["program", "kernel", "probe"]


class Rule(Section, frozen=True, kw_only=True):
    """A set of patterns that ties a log message to a cause. docs/explain.md describes each key."""

    id: str
    cause: str
    patterns: tuple[str, ...]
    sample: str
    unless: str | None = None
    after: str | None = None
    origin: Origin = "program"
    weight: Weight = "error"
    echo_of: tuple[str, ...] = ()
    severity: Severity | None = None
    summary: str | None = None
    detail: str | None = None
    advice: str | None = None
    record_only: bool = False
    user_fault: bool = False
    recovering: bool = False
    recovered: bool = False
    reset: bool = False
    needs_gpu_path: bool = False
    counts_before: str | None = None
    code_table: Literal["xid", "sxid"] | None = None


class _RuleFile(Section, frozen=True, kw_only=True):
    # Keys that every rule of the file has unless it sets them itself.
    defaults: dict[str, Any] = {}  # noqa: RUF012  # msgspec copies it
    rule: tuple[dict[str, Any], ...] = ()


def read_rules(folder: Path) -> Iterator[tuple[Path, Rule]]:
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".toml")
    except OSError as error:
        raise UsageError(
            f"cannot read the rules folder {folder}: {error.strerror}; name a folder of .toml files"
        ) from None
    for path in paths:
        # Editors leave hidden lock and swap files beside the real ones.
        if not path.name.startswith("."):
            yield from ((path, rule) for rule in _read_file(path))


def _read_file(path: Path) -> Iterator[Rule]:
    file = read_toml(path, _RuleFile)
    for number, table in enumerate(file.rule, 1):
        try:
            yield msgspec.convert(file.defaults | table, Rule)
        except msgspec.ValidationError as error:
            name = table["id"] if isinstance(table.get("id"), str) else number
            raise bad_rule(path, name, explain_mistake(str(error), Rule)) from None


def bad_rule(path: Path, name: object, fault: str) -> UsageError:
    return UsageError(printable(f"{path}, rule {name!r:.80}: {fault}"))
