"""Confirming that a GPU which torch sees is the one that the worker was sent to."""

from __future__ import annotations

import contextlib
from typing import Any

from .errors import DeviceError


def confirm_identity(properties: Any, target: dict[str, Any], uuid_is_ascii: bool) -> bool:
    """Return whether torch can prove the identity (from 2.5 on); raise if it proves another GPU."""
    comparisons = []
    if getattr(properties, "pci_bus_id", None) is not None:
        domain, device = getattr(properties, "pci_domain_id", 0), getattr(properties, "pci_device_id", 0)
        # torch does not tell the function, so only the slot is compared.
        slot = f"{domain:04x}:{properties.pci_bus_id:02x}:{device:02x}"
        comparisons.append((slot, [target["pci_address"].rpartition(".")[0]]))
    uuid = _reported_uuid(properties, uuid_is_ascii)
    if uuid and target["uuids"]:
        comparisons.append((uuid, [_bare(expected) for expected in target["uuids"]]))
    for found, expected in comparisons:
        if found not in expected:
            message = f"the worker was pinned to GPU {expected[0]}, but torch opened GPU {found}"
            raise DeviceError("no_visible_device", message)
    return bool(comparisons)


def _reported_uuid(properties: Any, is_ascii: bool) -> str | None:
    uuid = _bare(str(getattr(properties, "uuid", None) or ""))
    if not is_ascii:
        return uuid if uuid.strip("0") else None
    # ROCm fills the 16 bytes with the ASCII hex digits of unique_id, or with other text if the card has none.
    with contextlib.suppress(ValueError):
        digits = bytes.fromhex(uuid).decode("ascii").lower()
        if int(digits, 16):
            return digits
    return None


def _bare(uuid: str) -> str:
    return uuid.lower().replace("gpu-", "").replace("mig-", "").replace("-", "")
