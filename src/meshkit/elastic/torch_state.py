"""Transfers what torch's objects hold beside their state_dict(), and refuses those that cannot be replicated."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from meshkit.elastic import kinds
from meshkit.elastic.refilling import children_of
from meshkit.errors import ConfigError
from meshkit.text import printable
from meshkit.values import containers, tensors
from meshkit.values.containers import ATOMS

_WRAPPER = "meshkit.compat.torch.DistributedDataParallel"
_SHARDED = f"is sharded, and a lost rank would take its shard along. Keep the whole model on each rank, in {_WRAPPER}"
_BOUND = "is tied to a process group of torch's, which cannot follow the job's members"
# Each class is named by the module that defines it, since that is loaded whenever there is an instance.
_REFUSED = {
    "torch.nn.parallel.distributed.DistributedDataParallel": f"{_BOUND}. Use {_WRAPPER}",
    "torch.distributed._composable.replicate.DDP": f"{_BOUND}. Use {_WRAPPER}",
    "torch.distributed.optim.post_localSGD_optimizer.PostLocalSGDOptimizer": f"{_BOUND}. Use a plain optimizer",
    "torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler": f"{_BOUND}. Use torch.amp.GradScaler",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": _SHARDED,
    "torch.distributed.fsdp.FSDPModule": _SHARDED,
    "torch.distributed._composable.fsdp.FSDPModule": _SHARDED,
    "torch.distributed.fsdp._flat_param.FlatParameter": _SHARDED,
    "torch.distributed.tensor.DTensor": _SHARDED,
    "torch.distributed._tensor.DTensor": _SHARDED,
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor": _SHARDED,
    "torch.utils.data.distributed.DistributedSampler": (
        "keeps the ranks that it was made with, so samples would be lost. Use meshkit.compat.torch.StepLoader"
    ),
    "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer": (
        "is sharded, and a lost rank would take its shard along. Use the plain optimizer"
    ),
}


def check(state: Any) -> None:
    """Raises ConfigError for a part of the state that ranks cannot hand on to each other."""
    if not tensors.is_loaded():
        return
    refused = {kind: reason for name, reason in _REFUSED.items() for kind in kinds.loaded_classes(name)}
    for path, part in torch_parts(dict(state), ""):
        reason = next((refused[kind] for kind in type(part).__mro__ if kind in refused), None) or _other_reason(part)
        if reason:
            raise ConfigError(f"state{printable(path, 200)}, of type {type(part).__name__}, {reason}")


def _other_reason(part: Any) -> str | None:
    """Returns why a part cannot be replicated although its class can, or None."""
    torch = tensors.torch()
    if torch.nn.parameter.is_lazy(part):
        return "has no shape yet. Run one forward pass before steps()"
    # Without a process group it is a plain batch norm.
    if isinstance(part, torch.nn.SyncBatchNorm) and torch.distributed.is_available():
        return f"{_BOUND}. Use BatchNorm or GroupNorm" if torch.distributed.is_initialized() else None
    return None


def torch_parts(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields the modules, optimizers, samplers, tensors and objects with a state_dict() in a value, with paths."""
    if tensors.is_tensor(node):
        yield path, node
    elif kinds.is_module(node):
        yield from ((f"{path}.{name}" if name else path, module) for name, module in node.named_modules())
        yield from ((f"{path}.{name}", each) for name, each in node.named_parameters(remove_duplicate=False))
    elif kinds.is_optimizer(node):
        yield path, node
        for number, group in enumerate(node.param_groups):
            where = f"{path}.param_groups[{number}]['params']"
            yield from ((f"{where}[{index}]", each) for index, each in enumerate(group["params"]))
    elif isinstance(node, kinds.loaded_classes("torch.utils.data.Sampler")):
        yield path, node
    elif type(node) in kinds.loaded_classes("torch.utils.data.DataLoader"):
        yield f"{path}.sampler", node.sampler
    elif containers.has_state_dict(node, loads=True):
        yield path, node
        for name, part in kinds.torch_objects_in(node):
            if kinds.is_module(part) or kinds.is_optimizer(part):
                yield from torch_parts(part, f"{path}.{name}")
    else:
        for _, where, child in children_of(node, path):
            if type(child) not in ATOMS:
                yield from torch_parts(child, where)


def modules_in(state: Any) -> list[tuple[str, Any]]:
    """Returns every module and submodule in a state, each with its path."""
    if not tensors.is_loaded():
        return []
    return [(path, part) for path, part in torch_parts(dict(state), "") if kinds.is_module(part)]


def describe(state: Any) -> dict[str, dict[str, Any]]:
    """Returns these tables, each by path.

    - "modes": each module's `training`.
    - "trained" and "gradients": each tensor's `requires_grad`, and its gradient.
    - "ties": for each parameter, the first path that leads to it.
    - "values": the parameters that the state reaches only through an optimizer.
    """
    found: dict[str, dict[str, Any]] = {name: {} for name in ("modes", "trained", "gradients", "ties", "values")}
    parts = list(torch_parts(dict(state), "")) if tensors.is_loaded() else []
    firsts: dict[int, str] = {}
    # The order of the state's keys may differ between ranks.
    for path, part in sorted(parts, key=lambda pair: (_is_in_optimizer(pair[0]), pair[0])):
        if kinds.is_module(part):
            found["modes"][path] = part.training
        elif tensors.is_tensor(part) and part.is_leaf:
            first = firsts.setdefault(id(part), path)
            if isinstance(part, tensors.torch().nn.Parameter):
                found["ties"][path] = first
            if first == path:
                found["trained"][path] = part.requires_grad
                found["gradients"][path] = None if part.grad is None else part.grad.detach()
                if _is_in_optimizer(path):
                    found["values"][path] = part.detach()
    return found


def _is_in_optimizer(path: str) -> bool:
    return ".param_groups[" in path


def set_modes(state: Any, modes: dict[str, bool]) -> None:
    """Puts the modules into the donor's modes.

    Call it before the weights are loaded, since a module's own `train()` may change them, as LoRA's merges do.
    """
    for path, module in modules_in(state):
        if path in modes and module.training != modes[path]:
            module.train(modes[path])


def apply(state: Any, described: dict[str, dict[str, Any]], own_ties: dict[str, str]) -> str:
    """Gives a loaded state's tensors what `describe` has found on the donor. Returns why it cannot, if it cannot."""
    for path, first in described["ties"].items():
        if own_ties.get(path, first) != first and first in own_ties:
            here, there = (_describe_tie(path, each) for each in (own_ties[path], first))
            return f"state{printable(path, 200)} is {here} here, and {there} in the job. Tie them before the loop"
    if not described["trained"]:  # the state has no tensors, and torch may not be loaded
        return ""
    for path, part in torch_parts(dict(state), ""):
        if path not in described["trained"] or not tensors.is_tensor(part) or not part.is_leaf:
            continue
        values = described["values"].get(path)
        if values is not None:
            if (values.shape, values.dtype) != (part.shape, part.dtype):
                return f"state{printable(path, 200)} has another shape or dtype than the job's"
            part.detach().copy_(values)
        gradient = described["gradients"][path]
        if gradient is not None and gradient.layout is part.layout and gradient.stride() != part.stride():
            gradient = tensors.torch().empty_like(part).copy_(gradient)
        part.requires_grad = described["trained"][path]
        part.grad = None if gradient is None else gradient.to(part.device)
    return ""


def _describe_tie(path: str, first: str) -> str:
    return "a parameter of its own" if first == path else f"the same parameter as state{printable(first, 200)}"
