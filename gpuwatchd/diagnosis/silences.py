"""Matching the configuration's silences."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from gpuwatchd.config.settings import Silence
from gpuwatchd.diagnosis.causes import catalogue
from gpuwatchd.model.errors import UsageError
from gpuwatchd.model.gpu import Gpu
from gpuwatchd.model.gpu_names import answers_to
from gpuwatchd.model.records import Condition
from gpuwatchd.model.results import STARTUP
from gpuwatchd.model.text import printable


def check_silences(silences: Sequence[Silence], case_keys: Sequence[str]) -> None:
    """Refuse a silence that can never match, which is a misspelt one."""
    for silence in silences:
        if silence.cause and silence.cause not in catalogue():
            raise UsageError(f"a silence names the unknown cause {silence.cause!r:.60}; see docs/runbook.md")
        if silence.case and not any(_covers_case(silence, key) for key in case_keys):
            raise UsageError(
                f"the silence for case {silence.case!r:.60} matches none; write it like 'attention/flash-*'"
            )


def reason_to_skip(silences: Iterable[Silence], gpu: Gpu, environment: str, case_key: str) -> str | None:
    """A silence that names a case and no cause keeps that case from running."""
    for silence in silences:
        if not silence.cause and _covers(silence, gpu, environment) and _covers_case(silence, case_key):
            return f"silenced: {printable(silence.reason)}"
    return None


def apply_silences(silences: Iterable[Silence], condition: Condition, gpu: Gpu | None) -> Condition:
    """The condition as it is shown: if silenced, a notice that carries the reason."""
    relevant = [
        silence
        for silence in silences
        if silence.cause in (None, condition.cause) and _covers(silence, gpu, condition.environment)
    ]
    # A condition without cases gets the key "", which only a silence without a case covers.
    matches = [
        next((silence for silence in relevant if _covers_case(silence, key)), None)
        for key in condition.cases or ("",)
    ]
    if matches[0] is None or None in matches:
        return condition
    return replace(condition, severity="notice", silenced=printable(matches[0].reason))


def is_silenced(silences: Iterable[Silence], cause: str, gpu: Gpu) -> bool:
    """Whether a silence covers every condition of this cause on this GPU."""
    return any(each.cause == cause and not each.case and _covers(each, gpu, None) for each in silences)


def _covers(silence: Silence, gpu: Gpu | None, environment: str | None) -> bool:
    on_gpu = silence.gpu is None or (gpu is not None and answers_to(gpu, silence.gpu))
    return on_gpu and silence.environment in (None, environment)


def _covers_case(silence: Silence, key: str) -> bool:
    if not silence.case:
        return True
    probe, _, name = key.partition("/")
    pattern = silence.case.strip().lower()
    return bool(key) and name != STARTUP and any(fnmatchcase(text, pattern) for text in (key, name, probe))
