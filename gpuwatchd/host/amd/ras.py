"""amdgpu's error counters and its list of bad pages."""

from msgspec.structs import replace

from gpuwatchd.host.attributes import label, list_folder, parse_int, present, read_pairs
from gpuwatchd.model.telemetry import Readings

_KINDS = {"correctable": "ce", "uncorrectable": "ue", "deferred": "de"}
_SUFFIX = "_err_count"
_MEMORY_BLOCK = "umc"


class RasReader:
    """Reads one card's error counts and bad pages, and remembers which blocks have answered."""

    def __init__(self) -> None:
        # Some blocks never answer. A total that lacks one of the others would look like a counter reset.
        self._expected = {_MEMORY_BLOCK}

    def add_to(self, readings: Readings, device: str) -> Readings:
        names = list_folder(f"{device}/ras")
        blocks = {
            label(name.removesuffix(_SUFFIX)) or "unnamed": _read_counts(f"{device}/ras/{name}")
            for name in names
            if name.endswith(_SUFFIX)
        }
        answered = {block: counts for block, counts in blocks.items() if counts}
        self._expected |= answered.keys()
        totals = {}
        if answered and self._expected & blocks.keys() <= answered.keys():
            for kind in ("correctable", "uncorrectable"):
                totals[kind] = sum(counts[kind] for counts in answered.values())
        readings = replace(readings, ras_errors=answered, ecc_errors=totals)
        flags = _read_page_flags(f"{device}/ras/gpu_vram_bad_pages") if names else None
        if flags is None:
            return readings
        return replace(
            readings,
            retired_pages=flags.count("R"),
            retirement_pending="P" in flags,
            retirement_failed="F" in flags,
        )


def _read_counts(path: str) -> dict[str, int]:
    lines = read_pairs(path, ":")
    counts = present({kind: parse_int(lines.get(key)) for kind, key in _KINDS.items()})
    return counts if "correctable" in counts and "uncorrectable" in counts else {}


def _read_page_flags(path: str) -> list[str] | None:
    try:
        # The kernel hands this file out a page at a time.
        with open(path, "rb") as file:
            lines = file.read(1 << 20).decode(errors="replace").strip("\0\n ").splitlines()
    except OSError:
        return None
    flags = [line.rpartition(":")[2].strip() for line in lines]
    return flags if set(flags) <= {"R", "P", "F"} else None
