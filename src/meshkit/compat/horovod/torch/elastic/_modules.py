"""What a module holds beside its state_dict(): its modes, and which of its parameters are trained."""

from __future__ import annotations

from typing import Any

import torch

Flags = tuple[dict[str, bool], dict[str, bool]]


def flags_of(values: dict[str, Any]) -> dict[str, Flags]:
    """Returns, for each module among the values, its parts' modes and its parameters' `requires_grad`."""
    return {
        name: (
            {path: part.training for path, part in module.named_modules()},
            {path: parameter.requires_grad for path, parameter in module.named_parameters()},
        )
        for name, module in values.items()
        if isinstance(module, torch.nn.Module)
    }


def set_flags(module: torch.nn.Module, flags: Flags) -> None:
    """It must come before the weights do, since a module's own `train()` may change them."""
    modes, trained = flags
    for path, part in module.named_modules():
        if modes.get(path, part.training) != part.training:
            part.train(modes[path])
    for path, parameter in module.named_parameters():
        parameter.requires_grad = trained.get(path, parameter.requires_grad)
