"""Which device files gres.conf gives a node as GPUs."""

import re
from pathlib import Path

_RANGE = re.compile(r"\[([^\]]*)\]")
_MAX_NAMES = 100_000


def gpu_files(gres_conf: Path, node: str) -> list[str] | None:
    """The base names of the node's GPU files, as listed: [] if Slurm detects them all, None if unknown."""
    try:
        text = gres_conf.read_text(errors="replace")
        return _gpu_files(re.sub("#.*", "", text).replace("\\\n", ""), node)
    except (OSError, ValueError):
        return None


def _gpu_files(text: str, node: str) -> list[str] | None:
    files: list[str] = []
    detected = False
    for line in text.splitlines():
        if re.match(r"\s*include\s", line, re.IGNORECASE):
            return None
        keys = {key.lower(): value.strip('"') for key, value in re.findall(r"(\w+)\s*=\s*(\S+)", line)}
        if "nodename" in keys and node not in expand(keys["nodename"]):
            continue
        detected |= keys.get("autodetect", "off").lower() != "off"
        if keys.get("name", "").lower() != "gpu":
            continue
        if "file" not in keys:
            return None
        files += (name.rpartition("/")[2] for name in expand(keys["file"]))
    return files if files or detected else None


def expand(hostlist: str) -> list[str]:
    """Expand Slurm's short form of a list, as in `n[01-03,7],login`. Raises ValueError."""
    names: list[str] = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        # Plain text and the insides of brackets, in turn.
        first, *rest = _RANGE.split(item)
        stems = [first]
        for ranges, text in zip(rest[::2], rest[1::2], strict=True):
            numbers = _numbers(ranges)
            if len(stems) * len(numbers) > _MAX_NAMES:
                raise ValueError(hostlist)
            stems = [stem + number + text for stem in stems for number in numbers]
        names += stems
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        low, _, high = span.partition("-")
        if not int(low) <= int(high or low) < int(low) + _MAX_NAMES:
            raise ValueError(span)
        numbers += (str(number).zfill(len(low)) for number in range(int(low), int(high or low) + 1))
    return numbers
