"""A launch's key-value store: a table of text that all its ranks share, and that no other launch uses.

torchrun and torch.distributed have their store, and jax.distributed has its coordination service.
"""

from __future__ import annotations

import os
import sys
from datetime import timedelta
from typing import Any, Protocol

from meshkit import addresses
from meshkit.errors import ConfigError
from meshkit.launch.launch import Launch
from meshkit.launch.rundir import run_directory
from meshkit.launch.variables import count_in
from meshkit.process import interrupts

_STORE_TIMEOUT = timedelta(seconds=60)


class KeyValueStore(Protocol):
    """What meshkit needs of a launch's store."""

    # The name under which the ranks know rank 0's host, if there is one.
    host: str | None

    def get(self, key: str) -> str:
        """Returns the key's value, or "" if it has none. It does not wait."""

    def set(self, key: str, value: str) -> None: ...

    def propose(self, key: str, value: str) -> str:
        """Returns the first value that any rank has proposed."""


def torch_distributed() -> Any | None:
    """Returns the module `torch.distributed`, if the script has a default process group."""
    module = sys.modules.get("torch.distributed")
    return module if module and hasattr(module, "is_initialized") and module.is_initialized() else None


def jax_distributed() -> Any | None:
    """Returns the module `jax`, if the script has initialised `jax.distributed`."""
    return sys.modules.get("jax") if _jax_state() else None


def _jax_state() -> Any | None:
    """Returns JAX's record of its coordination service, to which it offers no public way."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if state is not None and state.client is not None else None


class TorchStore:
    """A `KeyValueStore` on one of torch's stores."""

    def __init__(self, store: Any) -> None:
        self._store = store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self.host: str | None = getattr(store, "host", None)

    def get(self, key: str) -> str:
        return self.propose(key, "")  # older torch has no `check`

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def propose(self, key: str, value: str) -> str:
        return bytes(self._store.compare_set(key, "", value)).decode()


class JaxStore:
    """A `KeyValueStore` on JAX's coordination service.

    Each key is a directory with one entry, since only a directory can be read without waiting or failing.
    """

    def __init__(self, state: Any) -> None:
        self._client = state.client
        # The coordinator need not be on rank 0's host, unless all are on one.
        coordinator = addresses.parse_address(state.coordinator_address).host
        self.host: str | None = coordinator if addresses.is_loopback(coordinator) else None

    def get(self, key: str) -> str:
        return next((str(value) for _, value in self._client.key_value_dir_get(self._directory(key))), "")

    def set(self, key: str, value: str) -> None:
        self._client.key_value_set(f"{self._directory(key)}/value", value, allow_overwrite=True)

    def propose(self, key: str, value: str) -> str:
        try:
            self._client.key_value_set(f"{self._directory(key)}/value", value)
        except RuntimeError as error:
            interrupts.reraise_interrupt(error)
            if first := self.get(key):
                return first
            raise
        return value

    @staticmethod
    def _directory(key: str) -> str:
        return f"meshkit-{key.encode().hex()}"  # or one job's directory could lie within another's


def key_value_store_of(launch: Launch, early: bool) -> KeyValueStore | None:
    """Returns a store that all the launch's ranks share, if there is one.

    `early` says that other ranks may not have set up a library yet, even if this one has.
    """
    if run_directory():  # its environment says all, whether or not a rank has set up a library yet
        return None
    torch = None if early else torch_distributed()
    if torch and torch.get_world_size() < launch.world_size:
        torch = None
    # A larger process group is of the children of torchrun's processes, and may span several of its launches.
    is_torchruns = torch is None or torch.get_world_size() == count_in("WORLD_SIZE")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and launch.host and launch.torch_port and is_torchruns:
        return _agent_store(launch.host, launch.torch_port)
    if torch:
        return TorchStore(torch.distributed_c10d._get_default_store())
    jax = None if early else _jax_state()
    return JaxStore(jax) if jax and jax.num_processes >= launch.world_size else None


def _agent_store(host: str, port: int) -> KeyValueStore:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    try:
        return TorchStore(TCPStore(host, port, timeout=_STORE_TIMEOUT))
    except RuntimeError as error:
        raise ConfigError(f"torchrun's store at {host}:{port} does not answer: {error}") from None
