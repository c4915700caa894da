"""A msgpack packer for each thread, for small plain data. To make a new one takes longer than a small call does."""

import threading
from collections.abc import Callable
from typing import Any

import msgpack


class _Packer(threading.local):
    """The `pack` methods of this thread's packers."""

    def __init__(self) -> None:
        self.pack: Callable[[Any], bytes] = msgpack.Packer().pack
        # For users' strings, which need not be valid Unicode.
        self.pack_any_text: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="surrogatepass").pack


packer = _Packer()
