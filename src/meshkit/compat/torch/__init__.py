"""meshkit for torch: a model's wrapper and a loader for `steps()`, and a store.

Importing this gives torch.distributed the backend "meshkit", for CPU tensors, and the init method meshkit://.
"""

from __future__ import annotations

from torch.distributed import register_rendezvous_handler as _register_scheme  # type: ignore[attr-defined]

from meshkit.compat.torch import backend as _backend
from meshkit.compat.torch import store as _store
from meshkit.compat.torch.data_parallel import DistributedDataParallel
from meshkit.compat.torch.loader import StepLoader
from meshkit.compat.torch.store import Store

__all__ = ["DistributedDataParallel", "StepLoader", "Store"]

_backend.register()
_register_scheme("meshkit", _store.from_url)  # type: ignore[no-untyped-call]
