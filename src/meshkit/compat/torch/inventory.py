"""`Inventory`: a module's parameters or buffers by name, at a cost that each step can bear."""

from __future__ import annotations

import operator
from typing import Any, Literal

import torch


class Inventory:
    """To name the tensors takes much longer than to see that they are still the same ones."""

    def __init__(self, module: torch.nn.Module, kind: Literal["parameters", "buffers"]) -> None:
        self._module, self._kind = module, kind
        self._found: list[torch.Tensor | None] = []
        self._named: dict[str, torch.Tensor] = {}

    def take(self) -> dict[str, torch.Tensor]:
        """Returns the same dict for as long as the module has the same tensors."""
        modules: list[Any] = [self._module]
        seen = {id(None), id(self._module)}
        for module in modules:
            for child in module._modules.values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        tables = map(operator.attrgetter(f"_{self._kind}"), modules)
        found = [tensor for table in tables for tensor in table.values()]
        if len(found) != len(self._found) or not all(map(operator.is_, found, self._found)):
            self._found, self._named = found, dict(getattr(self._module, f"named_{self._kind}")())
        return self._named
