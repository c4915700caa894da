"""Finds out about this rank's host, its GPU and NCCL's settings, as NCCL itself would see them."""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import shutil
import socket
import struct
from pathlib import Path
from typing import Any, NamedTuple

import ifaddr

from meshkit.process import interrupts

_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40
_INTERFACE_REQUEST = struct.Struct("16sH22x")


class RankInfo(NamedTuple):
    """What one rank contributes to the preflight."""

    host: str
    # Equal where NCCL takes two ranks to share a host.
    machine: str
    gpu: int
    # Either is empty if it is not known. The MIG slices of one GPU differ in the first only.
    gpu_uuid: str
    gpu_bus: str
    # The versions of NCCL and of the CUDA driver.
    nccl: tuple[int, int, int]
    driver: int
    # The network interfaces that NCCL considers at all.
    interfaces: list[str]
    free_shared_memory: int
    # NCCL's variables, by name.
    settings: dict[str, str]


def own_info(gpu: int, properties: Any, nccl: tuple[int, int, int]) -> RankInfo:
    """Returns this rank's info. `properties` are torch's for the GPU, of which older releases have few."""
    settings = _nccl_settings()
    host = socket.gethostname()
    machine = settings.get("NCCL_HOSTID") or host + _read("/proc/sys/kernel/random/boot_id")
    driver, bus = _ask_driver(gpu)
    if not bus and hasattr(properties, "pci_bus_id"):
        bus = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    interfaces = _interfaces(settings.get("NCCL_SOCKET_FAMILY", ""))
    free = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    uuid = str(getattr(properties, "uuid", ""))
    return RankInfo(host, machine, gpu, uuid, bus, nccl, driver, interfaces, free, settings)


def _read(path: str) -> str:
    with interrupts.suppress(OSError):
        return Path(path).expanduser().read_text(errors="replace")
    return ""


def _nccl_settings() -> dict[str, str]:
    """Returns NCCL's variables. The environment overrides the user's file, which overrides the system's."""
    files = _read("/etc/nccl.conf") + "\n" + _read(os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf")
    from_files = dict(re.findall(r"^(NCCL_\w+)=(.*?)\s*$", files, re.MULTILINE))
    return from_files | {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


def _ask_driver(gpu: int) -> tuple[int, str]:
    """Returns the CUDA driver's version, and the GPU's PCI address. Neither question makes a context."""
    version, device, bus = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
    with interrupts.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuDriverGetVersion(ctypes.byref(version))
        if driver.cuDeviceGet(ctypes.byref(device), gpu) == 0:
            driver.cuDeviceGetPCIBusId(bus, len(bus), device)
    return version.value, bus.value.decode().lower()


def _interfaces(family: str) -> list[str]:
    """Returns the running interfaces that have an address of the family that NCCL_SOCKET_FAMILY allows."""

    def counts(address: ifaddr.IP) -> bool:
        if address.is_IPv4:
            return family != "AF_INET6"
        return family != "AF_INET" and address.ip[0] != "::1"

    names = {adapter.nice_name for adapter in ifaddr.get_adapters() if any(map(counts, adapter.ips))}
    return sorted(filter(_is_running, names))


def _is_running(name: str) -> bool:
    with interrupts.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, _SIOCGIFFLAGS, _INTERFACE_REQUEST.pack(name.encode(), 0))
        return bool(_INTERFACE_REQUEST.unpack(answer)[1] & _IFF_RUNNING)
    return True
