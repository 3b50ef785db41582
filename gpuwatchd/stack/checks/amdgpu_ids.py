"""Checks amdgpu.ids, libdrm's table of card names.

Its findings are always notices: people chase libdrm's message when something else is wrong.
"""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from shlex import quote

from gpuwatchd.diagnosis.causes import finding
from gpuwatchd.model.findings import Finding
from gpuwatchd.model.stack import AmdCard, HostStack, IdsTable, Libdrm
from gpuwatchd.stack.checks.context import StackContext

GENERIC_NAME = "AMD Radeon Graphics"
_HARMLESS = (
    "This is cosmetic and does not cause crashes or wrong results: if a job fails, the cause is elsewhere."
)
_INSTALL = "`apt install --reinstall libdrm-common` (or `dnf reinstall libdrm`)"
_SYSTEM_TABLE = "/usr/share/libdrm/amdgpu.ids"


def host_table_findings(host: HostStack) -> Iterator[Finding]:
    tables, cards = host.ids_tables, host.amd_cards
    if tables and all(table.state == "missing" for table in tables):
        yield finding(
            "amdgpu_ids_missing",
            summary=f'The host has no amdgpu.ids, so libdrm calls the {_names(cards)} "{GENERIC_NAME}"',
            evidence=map(_state, tables),
            advice=f"{_HARMLESS} To silence it, run {_INSTALL}, and for torch's own libdrm "
            f"{_link(_SYSTEM_TABLE, tables[0].path)}.",
        )
    readable = [table for table in tables if table.state == "readable"]
    for table in tables:
        if table.state in ("dangling", "unreadable"):
            yield finding(
                "amdgpu_ids_missing",
                subject=table.path,
                summary=f"{table.path} is {table.state}, so libdrm cannot name the {_names(cards)} from it",
                evidence=[_state(table)],
                advice=f"{_HARMLESS} To silence it, {_repair(table, _complete(readable, cards))}.",
            )
        # A distribution's old table does no harm behind a newer one that ROCm reads first.
        elif table in readable[:1] or table.faults:
            yield from _content_findings(table, cards, readable, None)


def environment_table_findings(context: StackContext) -> Iterator[Finding]:
    libdrm, cards = context.inspection.libdrm, context.host.amd_cards
    explained: set[str] = set()
    if libdrm and libdrm.tables:
        table = libdrm.tables[-1]
        if table.state != "readable":
            yield from _not_found(context, libdrm)
            return
        yield from _content_findings(table, cards, libdrm.spares, context.environment.name)
        explained = {card.gpu for card in cards if card.key not in table.names}
    yield from _generic_names(context, explained)


def _not_found(context: StackContext, libdrm: Libdrm) -> list[Finding]:
    cards = context.host.amd_cards
    evidence = [f"{libdrm.library} looks for the table"] if libdrm.library else []
    evidence += map(_state, libdrm.tables)
    summary = f'libdrm cannot find amdgpu.ids, so torch may call the {_names(cards)} "{GENERIC_NAME}"'
    if libdrm.walked and libdrm.walk_finished:
        evidence.append(f"it then searches {libdrm.walked}, around the real interpreter, in vain")
    elif libdrm.walked:
        summary = f"libdrm searches all of {libdrm.walked} for amdgpu.ids, to name the {_names(cards)}"
        evidence.append("that tree is large, so the search slows every start, and it may find nothing")
    if libdrm.complaint:
        evidence.append(f'when it finds no table, jobs print "{libdrm.complaint}"')
    spare = _complete(libdrm.spares, cards) or next(iter(libdrm.spares), None)
    target = next((table for table in libdrm.tables if table.path in libdrm.built_in), libdrm.tables[-1])
    fix = _repair(target, spare)
    if spare and libdrm.reads_variable:
        fix += f", or set AMDGPU_ASIC_ID_TABLE_PATHS={quote(posixpath.dirname(spare.path))}"
    where = " (for a container, in its image)" if context.environment.kind == "command" else ""
    advice = f"{_HARMLESS} To silence it{where}, {fix}."
    return context.report("amdgpu_ids_missing", "notice", summary, evidence=evidence, advice=advice)


def _content_findings(
    table: IdsTable, cards: Sequence[AmdCard], others: Iterable[IdsTable], environment: str | None
) -> Iterator[Finding]:
    better = _complete(others, cards)
    for key in dict.fromkeys(card.key for card in cards if card.key not in table.names):
        alike = [card for card in cards if card.key == key]
        device, revision = key.split(":")
        name, fault = alike[0].name, table.faults.get(key)
        if better:
            fix = f"run {_link(better.path, table.path)}"
        elif fault:
            fix = f"restore the file from its package, such as with {_INSTALL}"
        else:
            entry, path = quote(f"{device}, {revision}, {name}"), quote(table.path)
            fix = f"install a newer libdrm, or run `printf '\\n%s\\n' {entry} | sudo tee -a {path}`"
        problem = "is malformed, so libdrm cannot name" if fault else "does not list"
        yield finding(
            "amdgpu_ids_stale",
            gpu=alike[0].gpu if len(alike) == 1 else None,
            environment=environment,
            subject=f"{table.path} {key}",
            summary=f"{table.path} {problem} the {name}",
            evidence=[
                fault or f"it has no entry for device {device}, revision {revision}",
                *(f"{card.gpu} is the {name}" for card in alike),
            ],
            advice=f"{_HARMLESS} To restore the name, {fix}.",
        )


def _generic_names(context: StackContext, explained: set[str]) -> list[Finding]:
    """Report GPUs that torch gave the generic name in a probe, even if libdrm's table seemed in order."""
    names = {card.gpu: card.name for card in context.host.amd_cards}
    misnamed = {
        gpu: names.get(gpu.pci_address, gpu.name)
        for gpu in context.driven_gpus
        if gpu.id in context.opened and context.opened[gpu.id].name == GENERIC_NAME
        if gpu.pci_address not in explained
    }
    # That is the real name of most integrated GPUs.
    misnamed = {gpu: name for gpu, name in misnamed.items() if name != GENERIC_NAME}
    if not misnamed:
        return []
    return context.report(
        "amdgpu_ids_stale",
        "notice",
        f'torch calls the {" and ".join(dict.fromkeys(misnamed.values()))} "{GENERIC_NAME}"',
        subject="name",
        gpus=list(misnamed),
        evidence=[f"{gpu.id} is the {name}" for gpu, name in misnamed.items()],
        advice=f"{_HARMLESS} Its libdrm read no amdgpu.ids that lists the card. Put a current one at "
        "/opt/amdgpu/share/libdrm/amdgpu.ids in this environment; the name changes with the next probe.",
    )


def _complete(tables: Iterable[IdsTable], cards: Sequence[AmdCard]) -> IdsTable | None:
    return next((table for table in tables if all(card.key in table.names for card in cards)), None)


def _repair(table: IdsTable, spare: IdsTable | None) -> str:
    path = quote(table.path)
    if table.state == "unreadable":
        return f"make it a regular file that all may read: `sudo chmod a+r {path}`"
    if spare:
        return f"run {_link(spare.path, table.path)}"
    if table.path == _SYSTEM_TABLE:
        return f"run {_INSTALL}"
    return f"run {_INSTALL} and {_link(_SYSTEM_TABLE, table.path)}"


def _link(source: str, path: str) -> str:
    return f"`sudo mkdir -p {quote(posixpath.dirname(path))} && sudo ln -sf {quote(source)} {quote(path)}`"


def _state(table: IdsTable) -> str:
    return f"{table.path} is {table.state}" + (f": {table.detail}" if table.detail else "")


def _names(cards: Iterable[AmdCard]) -> str:
    return " and ".join(dict.fromkeys(card.name for card in cards)) or "GPU"
