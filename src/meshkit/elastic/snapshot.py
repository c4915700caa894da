"""`StateSnapshot`: records which object each part of a state holds, so that all can be put back in place.

It keeps a shallow copy of each container, and of each object's attributes. So names that the script holds, and ties,
stay as they were. The contents of arrays and tensors are left to `copies`.

This is no walk of a tree, as `pytree`'s is. It goes through a graph of any objects by identity, which may have cycles,
and it enters modules and optimizers. And every step pays for it, so `refresh` runs no loop in Python.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meshkit.elastic import kinds
from meshkit.elastic.kinds import StateKind
from meshkit.elastic.refilling import rebuilt
from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.values import containers, digests, instances, tensors
from meshkit.values.containers import ATOMS
from meshkit.values.equality import key_text

_UNSET = object()
_FIRST = operator.itemgetter(0)
_is_not = operator.is_not
_chain = itertools.chain.from_iterable
_SEQUENCES = (list, set, collections.deque)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_DICTS = (dict, collections.OrderedDict)
# A torch object may refer to much that is not its state, such as a configuration, a logger or a process group.
_NOT_IN_TORCH_OBJECTS = (StateKind.RECORD, StateKind.OPAQUE)


class SnapshotCache(NamedTuple):
    """What one snapshot of a state leaves for the next."""

    kinds: dict[type, StateKind]
    # By id of a module or an optimizer, its own snapshot. They are most of a state, and their structure seldom changes.
    parts: dict[int, StateSnapshot]


class StateSnapshot:
    """The structure of a state at one moment. With `is_part`, that of one module or optimizer within a state."""

    def __init__(self, state: Any, cache: SnapshotCache, is_part: bool = False) -> None:
        # All of these that the state holds, at any depth.
        self.arrays: list[Any] = []
        self.tensors: list[Any] = []
        self.torch_objects: list[Any] = []
        self._state = state
        self._cache = cache
        self._is_part = is_part
        self._parts: dict[int, StateSnapshot] = {}
        # By the id of each object that has been met, the one that holds it.
        self._holders: dict[int, Any] = {id(state): None}
        # The empty dicts, which need no copy. Most of a module's attributes are empty dicts for hooks.
        self._empty: list[Any] = []
        # The other containers, each with its shallow copy.
        self._dicts: list[tuple[Any, dict[Any, Any]]] = []
        self._sequences: list[tuple[Any, list[Any]]] = []
        # The objects whose attributes are among the dicts, and those attributes.
        self._instances: list[Any] = []
        self._attributes: list[dict[str, Any]] = []
        # Each puts back something else, such as an object's slots or a random generator.
        self._restorers: list[Callable[[], object]] = []
        # The objects that load their own state: each with that state, and the functions that get and load it.
        self._stateful: list[tuple[Any, Any, Callable[[], Any], Callable[[Any], object]]] = []
        # The objects that can only be compared, each with its digest, or None if even that is impossible.
        self._opaque: list[tuple[Any, object]] = []
        # The iterables that had to be loaded, each with the digest of what it was given.
        self._rewound: list[tuple[Any, object]] = []
        # What the walk has yet to do. Each entry is a holder, its children, and whether they are in a torch object.
        self._work: list[tuple[Any, Iterable[Any], bool]] = []
        self._work_in_torch_objects: list[tuple[Any, Iterable[Any], bool]] = []
        self._keep(state, cache.kinds.get(type(state)) or self._classify(state), False)
        self._walk()
        if not is_part:
            self._merge_parts()
        self._index_containers()

    # ---- Taking it ----

    def _walk(self) -> None:
        """Keeps all that is queued. What is both in the state and in a torch object is met in the state first."""
        holders, known, empty = self._holders, self._cache.kinds, self._empty
        while work := self._work or self._work_in_torch_objects:
            holder, children, in_torch_object = work.pop()
            for child in children:
                exact = type(child)
                if exact in ATOMS:
                    continue
                if exact in _DICTS and not child:
                    empty.append(child)
                    continue
                key = id(child)
                if key in holders:
                    continue
                kind = known.get(exact) or self._classify(child)
                if kind is StateKind.CONSTANT or (in_torch_object and kind in _NOT_IN_TORCH_OBJECTS):
                    continue
                holders[key] = holder
                if kind is StateKind.TENSOR:
                    self.tensors.append(child)
                else:
                    self._keep(child, kind, in_torch_object)

    def _classify(self, thing: Any) -> StateKind:
        """Returns an object's kind, and caches that for its class."""
        kind = kinds.kind_of(thing)
        if kind is not StateKind.STATEFUL:  # it may be only this instance that has a state_dict()
            self._cache.kinds[type(thing)] = kind
        return kind

    def _enqueue(self, holder: Any, children: Iterable[Any], in_torch_object: bool) -> None:
        work = self._work_in_torch_objects if in_torch_object else self._work
        work.append((holder, children, in_torch_object))

    def _keep(self, thing: Any, kind: StateKind, in_torch_object: bool) -> None:
        """Records one object in the way that its kind needs, and queues its children."""
        if type(thing) is dict:
            self._keep_dict(thing, thing, in_torch_object)
        elif (
            kind is StateKind.TORCH_OBJECT
            and not self._is_part
            and (kinds.is_module(thing) or kinds.is_optimizer(thing))
        ):
            last = self._cache.parts.get(id(thing))
            self._parts[id(thing)] = (
                last if last and last.refresh() else StateSnapshot(thing, self._cache, is_part=True)
            )
        elif kind is StateKind.TORCH_OBJECT:
            self.torch_objects.append(thing)
            self._keep_vars(thing, True)
            self._keep_module_extras(thing)
        elif kind is StateKind.COLLECTION:
            self._keep_items(thing, in_torch_object)
            # An optimizer's state is a defaultdict. To keep its factory would make each step walk the optimizer anew.
            is_optimizers_state = in_torch_object and type(thing) is collections.defaultdict
            if type(thing) not in kinds.COLLECTIONS and not is_optimizers_state:
                self._keep_attributes(thing, in_torch_object)
        elif kind is StateKind.RECORD and not containers.has_state_dict(thing, loads=True):
            self._keep_attributes(thing, in_torch_object)
        elif kind is StateKind.ARRAY:
            self.arrays.append(thing)
            if thing.dtype == object:
                self._enqueue(thing, list(thing.flat), in_torch_object)
        elif kind in (StateKind.STATEFUL, StateKind.RECORD):
            self._keep_loadable(thing, thing.state_dict, thing.load_state_dict)
            self._enqueue(thing, [part for _, part in kinds.torch_objects_in(thing)], True)
        elif accessor := kinds.accessor_of(thing):
            saved = accessor.get(thing)
            self._restorers.append(lambda: accessor.set(thing, saved))
        else:
            self._opaque.append((thing, _digest(thing)))

    def _keep_dict(self, holder: Any, table: dict[Any, Any], in_torch_object: bool) -> None:
        copy = _copy_of(table)
        self._dicts.append((table, copy))
        self._enqueue(holder, copy.values(), in_torch_object)

    def _keep_vars(self, thing: Any, in_torch_object: bool) -> None:
        self._instances.append(thing)
        self._attributes.append(vars(thing))
        self._keep_dict(thing, vars(thing), in_torch_object)

    def _keep_items(self, collection: Any, in_torch_object: bool) -> None:
        if isinstance(collection, dict):
            self._keep_dict(collection, collection, in_torch_object)
            return
        items = list(collection)
        if isinstance(collection, _SEQUENCES):
            self._sequences.append((collection, items))
        if not ATOMS.issuperset(map(type, items)):
            self._enqueue(collection, items, in_torch_object)

    def _keep_attributes(self, thing: Any, in_torch_object: bool) -> None:
        if type(thing).__dictoffset__:
            self._keep_vars(thing, in_torch_object)
        if slots := instances.slots_of(type(thing)):
            saved = {slot: _read(slot, thing) for slot in slots.values()}
            self._restorers.append(lambda: _restore_slots(thing, saved))
            self._enqueue(thing, [item for item in saved.values() if item is not _UNSET], in_torch_object)

    def _keep_module_extras(self, thing: Any) -> None:
        """Records what a module has outside its `__dict__`: a script module's parts, and any extra state."""
        if not kinds.is_module(thing):
            return
        if isinstance(thing, tensors.torch().jit.ScriptModule):
            mode = thing.training
            self._restorers.append(lambda: setattr(thing, "training", mode))
            self._enqueue(thing, [*thing.parameters(False), *thing.buffers(False), *thing.children()], True)
        if type(thing).get_extra_state is not tensors.torch().nn.Module.get_extra_state:
            self._keep_loadable(thing, thing.get_extra_state, thing.set_extra_state)

    def _keep_loadable(self, thing: Any, get: Callable[[], Any], load: Callable[[Any], object]) -> None:
        """Records the state of an object that gives and loads its own."""
        try:
            saved = get()
        except Exception as error:  # a step that commits has no need of it
            interrupts.reraise_interrupt(error)
            self._opaque.append((thing, None))
        else:
            self._stateful.append((thing, saved, get, load))
            self._enqueue(thing, [saved], False)

    def _merge_parts(self) -> None:
        """Adds what the modules' and optimizers' own snapshots have found, and caches those for the next snapshot."""
        self._cache.parts.clear()
        if not self._parts:
            return
        self._cache.parts.update(self._parts)
        for part in self._parts.values():
            self.arrays += part.arrays
            self.tensors += part.tensors
            self.torch_objects += part.torch_objects
            self._stateful += part._stateful
            self._opaque += part._opaque
        # A module and its optimizer have the same parameters.
        by_id = dict(zip(map(id, self.tensors), self.tensors, strict=True))
        self.tensors = list(by_id.values())

    # ---- Using it again ----

    def _index_containers(self) -> None:
        """Makes the lists with which `refresh` needs no loop in Python."""
        tables = list(map(_FIRST, self._dicts))
        self._containers = tables + list(map(_FIRST, self._sequences))
        # Live views of all values, keys and items.
        self._views = [*map(dict.values, tables), *self._containers]
        has_objects = any(array.dtype == object for array in self.arrays)
        self._is_reusable = not (self._restorers or self._stateful or self._opaque or has_objects)
        self._lengths = list(map(len, self._containers)) if self._is_reusable else []
        self._contents = list(_chain(self._views)) if self._is_reusable else []

    def refresh(self) -> bool:
        """Brings the snapshot up to date and returns True, if only atoms have changed. Otherwise it returns False."""
        if not self._is_reusable or any(self._empty) or self._lengths != [*map(len, self._containers)]:
            return False
        if self._instances and any(map(_is_not, self._attributes, map(vars, self._instances))):
            return False
        if any(map(_is_not, self._contents, _chain(self._views))):
            now = list(_chain(self._views))
            changed = itertools.compress(zip(self._contents, now, strict=True), map(_is_not, self._contents, now))
            if not ATOMS.issuperset(map(type, _chain(changed))):
                return False
            self._contents = now
            self._dicts = [(table, _copy_of(table)) for table, _ in self._dicts]
            self._sequences = [(sequence, list(sequence)) for sequence, _ in self._sequences]
        return not self._parts or all(map(StateSnapshot.refresh, self._parts.values()))

    # ---- Going back to it ----

    def restore_containers(self) -> None:
        """Puts every container's items, and every object's attributes, back as they were."""
        for part in self._parts.values():
            part.restore_containers()
        for table in self._empty:
            table.clear()
        for table, copy in self._dicts:
            base = kinds.builtin_base(table)
            if not (_are_same(base.keys(table), copy) and _are_same(base.values(table), copy.values())):
                base.clear(table)
                for key, item in copy.items():
                    base.__setitem__(table, key, item)
        for sequence, items in self._sequences:
            if not _are_same(sequence, items):
                kinds.refill(sequence, items)
        for restore in self._restorers:
            restore()

    def restore_objects(self) -> list[Any]:
        """Loads the saved states of the objects that have changed. Returns the objects that cannot be put back.

        The arrays must have been restored first, since a saved state_dict() shares them.
        """
        lost = [thing for thing, digest in self._opaque if digest is None or _digest(thing) != digest]
        for thing, saved, get, load in self._stateful:
            # Loading may be costly, as when a loader starts its workers again.
            digest = _digest(saved)
            if digest is None or _digest(get()) != digest:
                load(rebuilt(saved, "", lambda path, buffer: buffer))
                if _digest(get()) != digest:
                    lost.append(thing)
                elif _gives_iterators(thing):
                    self._rewound.append((thing, digest))
        return lost

    def first_unmoved_iterable(self) -> Any:
        """Returns an iterable that has been put back, and has not advanced since; or None.

        Loading a data loader's position has no effect on the iterators that it has given out.
        """
        return next((thing for thing, digest in self._rewound if _digest(thing.state_dict()) == digest), None)

    def path_of(self, thing: Any) -> str:
        """Returns the path from the state to an object in it. The containers must be as the snapshot has them."""
        holder = self._holder_of(thing)
        if holder is None:
            return "state"
        outer = self._holder_of(holder)
        # A script writes `model.weight`, and not `model._parameters['weight']`.
        is_module_table = kinds.is_module(outer) and any(vars(outer).get(name) is holder for name in _MODULE_TABLES)
        for key, child in _entries(holder):
            if child is not thing:
                continue
            if is_module_table:
                return f"{self.path_of(outer)}.{key}"
            step = f"[{_text(key)}]" if isinstance(holder, kinds.COLLECTIONS) else f".{key}"
            return self.path_of(holder) + step
        return self.path_of(holder) + (".state_dict()" if kinds.kind_of(holder) is StateKind.STATEFUL else "[...]")

    def _holder_of(self, thing: Any) -> Any:
        """Returns the object that holds another, or None. For a parameter it prefers the module to the optimizer."""
        parts = sorted(self._parts.values(), key=lambda part: kinds.is_optimizer(part._state))
        return next((each._holders[id(thing)] for each in (self, *parts) if id(thing) in each._holders), None)


def _gives_iterators(thing: Any) -> bool:
    """Returns whether an object is an iterable that has a position of its own, as a stateful data loader has."""
    return isinstance(thing, Iterable) and not (
        isinstance(thing, Iterator | Mapping | Sequence) or kinds.is_module(thing)
    )


def _text(key: Any) -> str:
    return key_text(key) if type(key) in ATOMS else "..."


def _entries(holder: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the keys, indices or attribute names of an object, each with what it holds there."""
    if isinstance(holder, dict):
        return holder.items()
    if isinstance(holder, kinds.COLLECTIONS):
        return enumerate(holder)
    slots = {name: _read(slot, holder) for name, slot in instances.slots_of(type(holder)).items()}
    return {**getattr(holder, "__dict__", {}), **slots}.items()


def _copy_of(table: dict[Any, Any]) -> dict[Any, Any]:
    return table.copy() if type(table) is dict else dict(kinds.builtin_base(table).items(table))


def _are_same(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _read(slot: Any, thing: Any) -> Any:
    with interrupts.suppress(AttributeError):
        return slot.__get__(thing)
    return _UNSET


def _restore_slots(thing: Any, saved: dict[Any, Any]) -> None:
    for slot, item in saved.items():
        if _read(slot, thing) is item:
            continue
        if item is _UNSET:
            slot.__delete__(thing)
        else:
            slot.__set__(thing, item)


def _digest(thing: Any) -> object:
    """Returns an object's digests, or None if it cannot be compared."""
    with interrupts.suppress(PayloadError):
        return digests.digest_leaves(thing)
    return None
