"""Checks that there is room for shared memory, models and compiled kernels, and that caches are writable."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from shlex import quote

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.host import HostSample
from gpuwatchd.model.stack import Cache, Space
from gpuwatchd.stack.checks.context import StackContext, managed_gpus

_MIB, _GIB = 1 << 20, 1 << 30
# With less, not one batch or compiled kernel is sure to fit.
_FULL_BYTES = 4 * _MIB
_SMALL_BYTES = _GIB


def host_shared_memory_findings(space: Space | None, sample: HostSample) -> Iterator[Finding]:
    grow = (
        "Run `sudo mount -o remount,size=50% /dev/shm`, and correct its line in /etc/fstab. "
        "If gpuwatchd itself is in a container, this is that container's: start it with `--ipc=host`."
    )
    return _shared_memory_findings(space, sample, None, grow)


def shared_memory_findings(context: StackContext) -> Iterator[Finding]:
    space, hosts = context.inspection.shared_memory, context.host.shared_memory
    # The host's /dev/shm is reported once, for the host.
    if space and not (hosts and hosts.device == space.device):
        grow = (
            "Start a container with `--shm-size=16g` or `--ipc=host`; in Kubernetes, mount an emptyDir with "
            "`medium: Memory` at /dev/shm."
        )
        yield from _shared_memory_findings(space, context.sample, context.environment.name, grow)


def _shared_memory_findings(
    space: Space | None, sample: HostSample, environment: str | None, grow: str
) -> Iterator[Finding]:
    if space is None:
        return
    full, small = _is_full(space), space.total_bytes < _SMALL_BYTES
    if full or small:
        clean = "Remove what dead jobs left behind: `ls -lS /dev/shm` shows it. " if full else ""
        yield finding(
            "shared_memory_exhausted",
            environment=environment,
            severity="warning" if full and managed_gpus(sample) else "notice",
            subject="/dev/shm",
            summary="/dev/shm is full" if full else f"/dev/shm holds only {_size(space.total_bytes)}",
            evidence=[_describe("/dev/shm", space), "DataLoader workers, NCCL and RCCL pass data through it"],
            advice=clean + grow,
        )


def cache_findings(context: StackContext) -> Iterator[Finding]:
    short: defaultdict[object, list[Cache]] = defaultdict(list)
    closed: defaultdict[str, list[Cache]] = defaultdict(list)
    for cache in context.inspection.caches:
        # A read-only image also has no free space, so a refusal is looked at first.
        if cache.error and not cache.refused_as_full:
            closed[cache.existing].append(cache)
        elif _has_no_room(cache) or _is_running_low(cache):
            short[cache.space.device if cache.space else cache.existing].append(cache)
    for caches in short.values():
        yield from _report_short(context, caches)
    for folder, caches in closed.items():
        yield from _report_closed(context, folder, caches)


def _report_short(context: StackContext, caches: Sequence[Cache]) -> list[Finding]:
    full, first = any(map(_has_no_room, caches)), caches[0]
    folder = quote(first.existing)
    return context.report(
        "disk_full",
        "warning" if full else "notice",
        f"There is {'no' if full else 'little'} room left for the {_names(caches)}",
        subject=first.path,
        evidence=[
            *([_describe(first.existing, first.space)] if first.space else []),
            *map(_whereabouts, caches),
        ],
        advice=f"Free space or quota (`df -h {folder}`, `df -i {folder}`, `quota -s`), or {_move(caches)}.",
    )


def _report_closed(context: StackContext, folder: str, caches: Sequence[Cache]) -> list[Finding]:
    account = context.inspection.account
    user = (account.name or str(account.uid)) if account else "USER"
    advice = f"Give that user the folder (`sudo install -d -o {quote(user)} {quote(caches[0].path)}`)"
    return context.report(
        "kernel_cache_unusable",
        "warning" if any(_must_be_writable(context, cache) for cache in caches) else "notice",
        f"User {user} cannot write the {_names(caches)}",
        subject=folder,
        evidence=map(_whereabouts, caches),
        advice=f"{advice}, or {_move(caches)}.",
    )


def _must_be_writable(context: StackContext, cache: Cache) -> bool:
    """A service account's home says nothing about users' homes, and models are often shared read-only."""
    variables = context.inspection.variables
    offline = any(
        variables.get(name, "").lower() in ("1", "true", "yes", "on")
        for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
    )
    return cache.configured and (cache.holds == "kernels" or not (cache.populated or offline))


def _is_full(space: Space) -> bool:
    return space.free_bytes < _FULL_BYTES or space.out_of_inodes


def _has_no_room(cache: Cache) -> bool:
    return cache.refused_as_full or (cache.space is not None and _is_full(cache.space))


def _is_running_low(cache: Cache) -> bool:
    return cache.holds == "models" and cache.space is not None and cache.space.free_bytes < _SMALL_BYTES


def _names(caches: Sequence[Cache]) -> str:
    return ", ".join(cache.name for cache in caches) + (" caches" if len(caches) > 1 else " cache")


def _move(caches: Sequence[Cache]) -> str:
    return f"point {', '.join(cache.variable for cache in caches)} at a writable local folder with room"


def _whereabouts(cache: Cache) -> str:
    origin = f"set by {cache.variable}" if cache.configured else "the default"
    refusal = f"; writing in {cache.existing} fails: {cache.error}" if cache.error else ""
    return f"the {cache.name} cache is {cache.path} ({origin}){refusal}"


def _describe(folder: str, space: Space) -> str:
    inodes = ", and no inodes" if space.out_of_inodes else ""
    return f"{folder} has {_size(space.free_bytes)} free of {_size(space.total_bytes)}{inodes}"


def _size(count: int) -> str:
    return f"{count // _GIB} GiB" if count >= 10 * _GIB else f"{count // _MIB} MiB"
