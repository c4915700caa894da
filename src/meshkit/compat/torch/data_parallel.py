"""`DistributedDataParallel`: torch's wrapper, on whichever ranks the default group has at the moment."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from meshkit import internal
from meshkit.compat.torch import replicas
from meshkit.compat.torch.reducer import Reducer
from meshkit.errors import ConfigError

_BUCKET_CAP_MB = 25


class DistributedDataParallel(torch.nn.Module):
    """Wraps a module so that each backward pass leaves the ranks' mean gradient, and rank 0's buffers, on every rank.

    Under `steps()` a rank counts by its part of the step's batch, so a mean loss gives the whole batch's gradient.
    The arguments are torch's. `output_device`, `dim`, `find_unused_parameters`, `gradient_as_bucket_view` and
    `static_graph` change nothing: unused parameters are always found.

    The constructor does not communicate, so that a newcomer can make the wrapper before it reaches `steps()`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        *,
        init_sync: bool = True,
        process_group: None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        _check(module)
        if process_group is not None:
            raise ConfigError("DistributedDataParallel works on meshkit's default group: leave out process_group")
        if device_ids and len(device_ids) > 1:
            raise ConfigError(f"device_ids={device_ids!r:.100} has several devices: start one process for each")
        self.module = module
        self.training = module.training
        self._device = torch.device(device_ids[0]) if device_ids else None
        self._bucket_bytes = (_BUCKET_CAP_MB if bucket_cap_mb is None else bucket_cap_mb) * 2**20
        self._broadcasts_buffers = broadcast_buffers
        self._needs_broadcast = init_sync
        self._attach()

    def _attach(self) -> None:
        self._reducer = Reducer(self.module, self._bucket_bytes, self._broadcasts_buffers)
        self._made_after = internal.latest_try()
        self._is_in_the_state = False  # as far as has been checked

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state without the reducer, so that a copy gets hooks and buckets of its own."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_reducer"], state["_made_after"]
        return {**state, "_needs_broadcast": self._awaits_broadcast()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._attach()

    @property
    def require_backward_grad_sync(self) -> bool:
        """Whether backward passes reduce the gradients. `no_sync` turns it off, and some scripts do so themselves."""
        return self._reducer.syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        self._reducer.syncs = bool(syncs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keeps the gradients of the block's passes on this rank until a later backward pass, or the step's end."""
        before = self.require_backward_grad_sync
        self.require_backward_grad_sync = False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._prepare((args, kwargs))
        return self._watched(self.module(*args, **kwargs))

    @internal.no_compile
    def _prepare(self, inputs: Any) -> Any:
        """Readies the reducer and the replicas for a forward pass, and returns the inputs on the module's device."""
        if self.module is not self._reducer.module:  # as after `model.module = torch.compile(model.module)`
            syncs = self._reducer.syncs
            self._reducer = Reducer(self.module, self._bucket_bytes, self._broadcasts_buffers)
            self._reducer.syncs = syncs
        if torch.is_grad_enabled():
            self._reducer.follow_parameters()
        if self._reducer.buffers:
            self._reducer.buffers.watch()
        if self._needs_broadcast and not self._is_in_the_state and (now := internal.current_try()):
            self._is_in_the_state = not now.sharding.is_left_out(self.module.parameters())
            if not self._is_in_the_state:
                raise ConfigError(
                    "this DistributedDataParallel is not in the state, so the ranks' parameters are never made equal. "
                    "Add it to the dict that steps() is given, even if it is frozen"
                )
        # A trial of the model before steps() must not be what joins the job.
        if self._awaits_broadcast() and (torch.is_grad_enabled() or internal.has_joined()):
            tensors = {**dict(self.module.named_parameters()), **dict(self.module.named_buffers())}
            replicas.broadcast(internal.default_group(), tensors, "first parameters and buffers")
            self._needs_broadcast = False
        if self._device is None:
            return inputs
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), inputs)

    def _awaits_broadcast(self) -> bool:
        """Returns whether rank 0's parameters have yet to be sent. `steps()` makes the replicas equal by itself."""
        return self._needs_broadcast and not internal.current_try() and internal.latest_try() is self._made_after

    @internal.no_compile
    def _watched(self, outputs: Any) -> Any:
        if torch.is_grad_enabled():
            self._reducer.watch(pytree.tree_leaves(outputs))
        return outputs


def _check(module: object) -> None:
    """Raises ConfigError for a module that cannot be wrapped."""
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"DistributedDataParallel takes a torch.nn.Module, not {type(module).__name__}")
    for name, part in module.named_modules(prefix="module"):
        if isinstance(part, torch.nn.parallel.DistributedDataParallel | DistributedDataParallel):
            raise ConfigError(f"{name} is a DistributedDataParallel already: wrap the plain module, once")
        if isinstance(part, torch.nn.SyncBatchNorm):
            raise ConfigError(
                f"{name} is a SyncBatchNorm, whose process group cannot follow meshkit's ranks. "
                "Use BatchNorm, or GroupNorm, which does not depend on how the batch is split"
            )
    if getattr(module, "_ddp_params_and_buffers_to_ignore", None):
        raise ConfigError("the module has parameters that DDP is to ignore: keep those outside the wrapped module")
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    for name, parameter in module.named_parameters(prefix="module"):
        if torch.nn.parameter.is_lazy(parameter):
            raise ConfigError(f"{name} has no shape yet: run one forward pass before the module is wrapped")
        if isinstance(parameter, sharded):
            raise ConfigError(f"{name} is sharded, and DistributedDataParallel needs the whole model on every rank")
