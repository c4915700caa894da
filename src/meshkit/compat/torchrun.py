"""`torchrun --rdzv-backend=meshkit`. torch loads this module whenever torchrun starts, so it imports nothing yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__: list[str] = []


def creator() -> Callable[[Any], Any]:
    """The target of the entry point."""

    def create(parameters: Any) -> Any:
        from meshkit.compat.torch.rendezvous import Handler

        return Handler(parameters)

    return create
