"""Describes a wrong result: its first bad element, the pattern of the others, and how often it occurred."""

from gpuwatchd.model.results import Mismatch, Result
from gpuwatchd.model.text import printable

_PATTERNS = {
    "row": "in one row",
    "column": "in one column",
    "block": "in one block",
    "periodic": "at regular intervals",
    "scattered": "scattered",
    "everywhere": "all over it",
}
_METHODS = {
    "integer_sums": "an exact sum of integers",
    "one_term": "an exact product of one term",
    "rounded_term": "a correctly rounded product of one term",
    "sharp_scores": "identical heads on large scores",
    "equal_terms": "an exact average of equal values",
    "repeats": "a repeat of the same call",
    "tiles": "the same data in another place",
    "bound": "the float64 formula",
}
_BITS_NAMED = 6


def describe_mismatch(mismatch: Mismatch | None) -> str:
    if mismatch is None:
        return "wrong numbers"
    repeat = "" if mismatch.repeat is None else f" in repeat {mismatch.repeat}"
    place = f"{mismatch.tensor}{list(mismatch.index) or ''}"
    return printable(f"{place} is {mismatch.actual}{repeat}, and should be {mismatch.expected}")


def mismatch_evidence(result: Result) -> list[str]:
    mismatch, lines = result.mismatch, []
    if mismatch and mismatch.wrong_elements and mismatch.elements:
        clauses = [f"{mismatch.wrong_elements:,} of {mismatch.elements:,} elements"]
        clauses += [_pattern(mismatch)] if mismatch.pattern in _PATTERNS else []
        clauses += [_bits(mismatch.wrong_bits)] if mismatch.wrong_bits else []
        clauses += [f"against {_METHODS[mismatch.method]}"] if mismatch.method in _METHODS else []
        lines.append(printable(f"wrong: {'; '.join(clauses)}"))
    if result.wrong_calls and result.calls:
        lines.append(f"rate: {describe_rate(result.wrong_calls, result.calls)}")
    return lines


def describe_rate(wrong_calls: int, calls: int) -> str:
    odds = (
        f", about 1 in {float(f'{calls / wrong_calls:.2g}'):,.0f}" if calls >= 10 * wrong_calls > 10 else ""
    )
    return f"{wrong_calls:,} of {calls:,} calls{odds}"


def _pattern(mismatch: Mismatch) -> str:
    extent = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in mismatch.extent)
    period = f" of {mismatch.period}" if mismatch.period else ""
    return f"{_PATTERNS[mismatch.pattern or '']}{period}, within [{extent}]"


def _bits(bits: tuple[int, ...]) -> str:
    if len(bits) > _BITS_NAMED:
        return f"{len(bits)} bits from {bits[0]} to {bits[-1]}"
    return f"bit{'s' * (len(bits) > 1)} {', '.join(map(str, bits))}"
