"""Looks at ranks' ports for the master, to learn whether their processes still exist.

A probe is one attempt to connect. A refusal suggests that the process has ended, but a firewall may refuse too. Where a
quorum needs proof, the master holds an idle connection to the port instead. If that ends in good order and the port
then refuses, the process is dead: no firewall does both.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable

from meshkit.master.effects import PortState, ProbePort, WatchPort

_PROBE_TIMEOUT = 0.5
# A dying process closes its connections a moment before its port.
_CLOSING_TIME = 0.5
_RETRY_INTERVAL = 0.01


async def probe(port: ProbePort) -> PortState:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(port.host, port.port), _PROBE_TIMEOUT)
    except ConnectionRefusedError:
        return PortState.REFUSED
    except (OSError, OverflowError, asyncio.TimeoutError):
        return PortState.SILENT
    writer.close()
    return PortState.OPEN


async def await_process_end(
    watch: WatchPort, is_wanted: Callable[[], bool], clock: Callable[[], float], timeout: float
) -> bool:
    """Holds a connection to a port. Returns True if that ends in good order and the port then refuses."""
    # When the connection last ended in good order. That alone is no proof, since a crowded listener ends it too.
    ended_at = -math.inf
    while is_wanted():
        try:
            reader, writer = await asyncio.wait_for(asyncio.open_connection(watch.host, watch.port), timeout)
            with contextlib.closing(writer):
                if await _ends_in_good_order(reader, is_wanted):
                    ended_at = clock()
        except ConnectionRefusedError:
            return clock() < ended_at + _CLOSING_TIME
        except ConnectionError:
            pass
        except (OSError, OverflowError, asyncio.TimeoutError):
            return False
        await asyncio.sleep(_RETRY_INTERVAL if clock() < ended_at + _CLOSING_TIME else _CLOSING_TIME)
    return False


async def _ends_in_good_order(reader: asyncio.StreamReader, is_wanted: Callable[[], bool]) -> bool:
    while is_wanted():
        with contextlib.suppress(asyncio.TimeoutError):
            return not await asyncio.wait_for(reader.read(1), 1)
    return False
