"""InfiniBand and RoCE ports in sysfs. A read may wait for the adapter's firmware, so the sampler does it."""

import os
import re

from gpuwatchd.host.attributes import label, list_folder, present, read_int, read_label, read_text
from gpuwatchd.host.fabric.routes import management_interfaces
from gpuwatchd.host.pci import ADDRESS
from gpuwatchd.model.fabric import FabricPort, PortRole

# Not the counts of failed requests, which rise whenever a job is killed.
_ERROR_FILES = (
    "counters/link_downed",
    "counters/symbol_error",
    "counters/link_error_recovery",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/roce_slow_restart",
)
_STATE = re.compile(r"[0-9]+: *(\w{1,40})", re.ASCII)
_RATE = re.compile(r"([0-9]{1,5}(?:\.[0-9])?) Gb/sec")


def list_adapters(sysroot: str) -> list[str]:
    return list_folder(f"{sysroot}/sys/class/infiniband")


def read_ports(sysroot: str) -> tuple[FabricPort, ...]:
    management = management_interfaces(sysroot)
    ports = [port for device in list_adapters(sysroot) for port in _read_adapter(sysroot, device, management)]
    # mlx5_10 comes after mlx5_9.
    return tuple(sorted(ports, key=lambda port: (len(port.device), port.device, port.port)))


def _read_adapter(sysroot: str, device: str, management: set[str]) -> list[FabricPort]:
    adapter = f"{sysroot}/sys/class/infiniband/{device}"
    address = os.path.basename(os.path.realpath(f"{adapter}/device"))
    # A sub-function's device is an auxiliary one, with `sfnum`.
    is_virtual = any(os.path.lexists(f"{adapter}/device/{name}") for name in ("physfn", "sfnum"))
    board = read_label(f"{adapter}/board_id") or read_label(f"{adapter}/hca_type")
    firmware = read_label(f"{adapter}/fw_ver")
    ports = []
    for number in list_folder(f"{adapter}/ports"):
        if not re.fullmatch(r"[0-9]{1,4}", number):
            continue
        folder = f"{adapter}/ports/{number}"
        link_layer, state = read_label(f"{folder}/link_layer"), _state(f"{folder}/state")
        interface = _interface(adapter, int(number)) if link_layer == "Ethernet" else None
        role: PortRole = "virtual" if is_virtual else "management" if interface in management else "compute"
        # Each counter is a command to the firmware, and a host may have hundreds of virtual functions.
        files = () if is_virtual else _ERROR_FILES
        errors = present({os.path.basename(name): read_int(f"{folder}/{name}") for name in files})
        if (
            interface
            and (downs := read_int(f"{adapter}/device/net/{interface}/carrier_down_count")) is not None
        ):
            errors["link_downed"] = downs
        rate = _RATE.match(read_text(f"{folder}/rate") or "") if (state or "").startswith("active") else None
        ports.append(
            FabricPort(
                device=label(device) or "?",
                port=int(number),
                role=role,
                state=state,
                physical_state=_state(f"{folder}/phys_state"),
                link_layer=link_layer,
                rate_bytes_per_second=(float(rate[1]) * 1e9 / 8 or None) if rate else None,
                errors=errors,
                board=board,
                firmware=firmware,
                pci_address=address if ADDRESS.fullmatch(address) else None,
            )
        )
    return ports


def _state(path: str) -> str | None:
    match = _STATE.match(read_text(path) or "")
    return match[1].lower() if match else None


def _interface(adapter: str, port: int) -> str | None:
    """The network interface of an Ethernet port. `dev_port` counts from 0."""
    names = list_folder(f"{adapter}/device/net")
    own = [name for name in names if read_int(f"{adapter}/device/net/{name}/dev_port") == port - 1]
    return next(iter(own or (names if len(names) == 1 else ())), None)
