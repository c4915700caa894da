"""Opens the master's store and its service for torchrun. gRPC is loaded only when one of these is called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from meshkit.addresses import served_at
from meshkit.settings import Settings

if TYPE_CHECKING:
    from meshkit.client.store_client import StoreClient
    from meshkit.client.torchrun_agent import AgentClient


def open_store(settings: Settings, name: str, rewrite: bool) -> StoreClient:
    from meshkit.client.store_client import StoreClient

    assert settings.master is not None
    return StoreClient(settings, served_at(settings.master, settings.tls), name, rewrite)


def open_agent(settings: Settings, **state: Any) -> AgentClient:
    """Connects a torchrun agent to the master. `state` has the fields of the message `Agent`."""
    from meshkit.client.torchrun_agent import AgentClient

    return AgentClient(settings, state)
