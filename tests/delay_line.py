"""Joins network namespaces by links that delay each packet, with no need for the kernel's netem.

Its arguments are the delay in seconds and the number of hosts. It makes the devices slow1, slow2, ..., says so, and
then hands each IPv4 packet to the device that has the last byte of its address. It ends when its input does.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def open_device(number: int) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", f"slow{number}".encode(), _TUN_WITHOUT_HEADER))
    return device


def main(delay: float, hosts: int) -> None:
    devices = {number: open_device(number) for number in range(1, hosts + 1)}
    print("ready", flush=True)
    os.nice(-20)
    on_the_way: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        pause = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for ready in select.select([0, *devices.values()], [], [], pause)[0]:
            if not ready:
                return
            packet = os.read(ready, 1 << 16)
            if packet[0] >> 4 == 4 and packet[19] in devices:
                on_the_way.append((time.monotonic() + delay, devices[packet[19]], packet))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # the device is down
                os.write(*on_the_way.popleft()[1:])


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
