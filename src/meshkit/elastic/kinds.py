"""Sorts the objects that a state may hold into kinds, each of which a rollback or a transfer treats in one way."""

from __future__ import annotations

import array
import collections
import enum
import random
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from meshkit.values import containers, instances, libraries, tensors
from meshkit.values.containers import ATOMS

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_PICKLE_HOOKS = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
# Subclasses come before their bases.
COLLECTIONS = (collections.OrderedDict, dict, list, set, collections.deque, tuple, frozenset)


class StateKind(enum.Enum):
    """How an object's state is saved and restored."""

    # It cannot change.
    CONSTANT = enum.auto()
    # A built-in container, or an instance of a subclass.
    COLLECTION = enum.auto()
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    # A module, optimizer, scheduler or scaler, whose attributes hold more than its state_dict() does.
    TORCH_OBJECT = enum.auto()
    # Any other object with `state_dict` and `load_state_dict`.
    STATEFUL = enum.auto()
    # It has an `Accessor`, as a random generator does.
    NATIVE = enum.auto()
    # An object that is nothing but its attributes.
    RECORD = enum.auto()
    # It can be compared, but not changed back.
    OPAQUE = enum.auto()


class Accessor(NamedTuple):
    """The functions that read a copy of a native object's state, and write one into it."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def loaded_classes(*names: str) -> tuple[type, ...]:
    """Returns the classes with these dotted names, as far as the script has imported their modules."""
    found = []
    for name in names:
        module, _, attribute = name.rpartition(".")
        kind = getattr(sys.modules.get(module), attribute, None)
        if isinstance(kind, type):
            found.append(kind)
    return tuple(found)


def data_parallel_classes() -> tuple[type, ...]:
    """Returns meshkit's DistributedDataParallel, if the script has imported it."""
    return loaded_classes("meshkit.compat.torch.data_parallel.DistributedDataParallel")


def builtin_base(collection: Any) -> Any:
    """Returns the built-in class of a collection. A subclass's own methods may refuse, or do more."""
    return next(base for base in COLLECTIONS if isinstance(collection, base))


def refill(collection: Any, items: Any) -> None:
    """Replaces the items of a list, a set or a deque."""
    base = builtin_base(collection)
    base.clear(collection)
    if base is set:
        base.update(collection, items)
    else:
        base.extend(collection, items)


def is_module(thing: object) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_optimizer(thing: object) -> bool:
    return isinstance(thing, loaded_classes("torch.optim.Optimizer"))


def kind_of(thing: Any) -> StateKind:
    """Returns the first kind that fits an object."""
    if type(thing) in ATOMS or isinstance(thing, (*_CODE, enum.Enum)):
        return StateKind.CONSTANT
    if tensors.is_tensor(thing):
        return StateKind.TENSOR
    if isinstance(thing, np.ndarray):
        return StateKind.OPAQUE if isinstance(thing, np.ma.MaskedArray) else StateKind.ARRAY
    if isinstance(thing, _torch_classes()):
        return StateKind.TORCH_OBJECT
    if containers.has_state_dict(thing, loads=True):
        return StateKind.STATEFUL
    if isinstance(thing, COLLECTIONS):
        return StateKind.COLLECTION
    if accessor_of(thing):
        return StateKind.NATIVE
    if instances.base_of(type(thing)) or is_plain_class(type(thing)):
        return StateKind.RECORD
    # By Python's convention, what is hashed by its value is immutable.
    is_hashed_by_value = type(thing).__hash__ is not None and _defining_class(type(thing), "__hash__") is not object
    return StateKind.CONSTANT if is_hashed_by_value or libraries.is_jax_array(thing) else StateKind.OPAQUE


def is_plain_class(kind: type) -> bool:
    """Returns whether pickle would take an instance's attributes for its whole state."""
    bases = kind.__mro__[:-1]  # without `object`
    if not all(map(instances.is_python_class, bases)):
        return False
    return not any(hook in vars(base) for base in bases for hook in _PICKLE_HOOKS)


def _defining_class(kind: type, name: str) -> type:
    return next(base for base in kind.__mro__ if name in vars(base))


def accessor_of(thing: Any) -> Accessor | None:
    """Returns the accessor of a random generator, a bytearray or an `array.array`; and None for anything else."""
    if isinstance(thing, np.random.Generator):
        return Accessor(lambda rng: _bits_of(rng.bit_generator), lambda rng, new: _set_bits(rng.bit_generator, new))
    if isinstance(thing, np.random.BitGenerator):
        return Accessor(_bits_of, _set_bits)
    if isinstance(thing, np.random.RandomState):
        return Accessor(lambda rng: rng.get_state(legacy=False), lambda rng, new: rng.set_state(new))
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return Accessor(lambda rng: rng.getstate(), lambda rng, new: rng.setstate(new))
    if isinstance(thing, loaded_classes("torch.Generator")):
        return Accessor(lambda rng: rng.get_state(), lambda rng, new: rng.set_state(new))
    if isinstance(thing, (bytearray, array.array)):
        return Accessor(lambda items: items[:], lambda items, new: items.__setitem__(slice(None), new))
    return None


def _bits_of(bits: Any) -> Any:
    """Returns a bit generator's state, and that of its seed sequence, which counts what has been spawned from it."""
    seeds = bits._seed_seq
    return bits.state, seeds.state if isinstance(seeds, np.random.SeedSequence) else None


def _set_bits(bits: Any, new: Any) -> None:
    bits.state, seeds = new
    if seeds is not None and isinstance(bits._seed_seq, np.random.SeedSequence):
        np.random.SeedSequence.__init__(bits._seed_seq, **seeds)


def torch_objects_in(thing: Any) -> list[tuple[str, Any]]:
    """Returns the torch objects among an object's attributes, by name. Its state_dict() would not have their modes."""
    if not tensors.is_loaded():
        return []
    classes = _torch_classes()
    return [(name, part) for name, part in getattr(thing, "__dict__", {}).items() if isinstance(part, classes)]


def _torch_classes() -> tuple[type, ...]:
    scalers = ("torch.amp.GradScaler", "torch.cuda.amp.GradScaler")
    return loaded_classes("torch.nn.Module", "torch.optim.Optimizer", "torch.optim.lr_scheduler.LRScheduler", *scalers)
