"""`torchrun --rdzv-backend=meshkit`. torch loads this module whenever torchrun starts, so it imports nothing yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__: list[str] = []


def creator() -> Callable[[Any], Any]:
    """Returns the function that makes the rendezvous handler. It is the target of the entry point."""

    def create(parameters: Any) -> Any:
        from meshkit.compat.torch.torchrun_handler import TorchrunHandler

        return TorchrunHandler(parameters)

    return create
