"""Flattens instances of classes that the script has registered as pytrees with JAX or torch, and rebuilds them."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from meshkit.values.refusals import UnsupportedValueError

_JAX, _TORCH = "jax.tree_util", "torch.utils._pytree"
# The registries also know containers that meshkit takes apart itself.
_NOT_USERS = ("builtins", "collections", "torch.return_types")


@dataclasses.dataclass(eq=False)
class Flattened:
    """One level of a registered instance. It stands in until the arrays are filled, which the class may look at."""

    registry: str
    kind: type
    static: Any
    children: list[Any]
    # Each child's step of a path: `.name` or `[index]`.
    steps: list[str]

    def unflatten(self) -> Any:
        """Returns the instance. Raises ValueError if this process has not registered its class."""
        module = sys.modules.get(self.registry) if self.registry in (_JAX, _TORCH) else None
        if module and self.registry == _JAX and module.default_registry.is_node(self.kind):
            leaves = [module.tree_structure(0)] * len(self.children)
            treedef = module.PyTreeDef.from_node_data_and_children(
                module.default_registry, (self.kind, self.static), leaves
            )
            return treedef.unflatten(self.children)
        if module and self.registry == _TORCH and self.kind in module.SUPPORTED_NODES:
            return module.SUPPORTED_NODES[self.kind].unflatten_fn(self.children, self.static)
        raise ValueError(f"{self.kind.__qualname__} is not registered as a pytree here: register it on every rank")


def flatten(node: Any) -> Flattened | None:
    """Returns one level of a registered instance.

    It returns None for any other node, and for a registered mapping or sequence whose children are just its items.
    """
    kind = type(node)
    if kind is Flattened:
        return node  # type: ignore[no-any-return]
    if kind.__module__ in _NOT_USERS:
        return None
    jax, torch = sys.modules.get(_JAX), sys.modules.get(_TORCH)
    try:
        found = jax.default_registry.flatten_one_level(node) if jax else None
        if found:
            registry = _JAX
        elif torch and kind in torch.SUPPORTED_NODES:
            registry = _TORCH
            found = torch.SUPPORTED_NODES[kind].flatten_fn(node)
        else:
            return None
    except (TypeError, ValueError, AttributeError) as error:
        raise UnsupportedValueError(f"a {kind.__qualname__} that its registry cannot flatten ({error})") from error
    children, static = list(found[0]), found[1]
    if isinstance(node, (Mapping, list, tuple)):
        items = node.values() if isinstance(node, Mapping) else node
        if sorted(map(id, items)) == sorted(map(id, children)):
            return None
    names = {id(item): f".{name}" for name, item in getattr(node, "__dict__", {}).items()}
    steps = [names.get(id(child), f"[{index}]") for index, child in enumerate(children)]
    return Flattened(registry, kind, static, children, steps)
