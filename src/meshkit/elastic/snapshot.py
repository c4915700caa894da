"""`StateSnapshot`: which object each part of a state holds at one moment, so that all can be put back in place.

It keeps a shallow copy of each container, and of each object's attributes. So names that the script holds, and ties,
stay as they were. The contents of arrays and tensors are left to `copies`.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from meshkit.elastic import kinds
from meshkit.elastic.kinds import ATOMS, StateKind
from meshkit.elastic.refilling import rebuilt
from meshkit.errors import PayloadError
from meshkit.process import interrupts
from meshkit.values import containers, digests, instances, tensors
from meshkit.values.equality import key_text

_UNSET = object()
_FIRST, _is_not, _chain = operator.itemgetter(0), operator.is_not, itertools.chain.from_iterable
_SEQUENCES = (list, set, collections.deque)
_TABLES = ("_parameters", "_buffers", "_modules")
_DICTS = (dict, collections.OrderedDict)
# A torch object may refer to much that is not its state, such as a configuration, a logger or a process group.
_NOT_IN_TORCH_OBJECTS = (StateKind.RECORD, StateKind.OPAQUE)


class SnapshotCache(NamedTuple):
    """What one snapshot of a state leaves for the next."""

    kinds: dict[type, StateKind]
    # By id of a module or an optimizer, its own snapshot. They are most of a state, and seldom change their form.
    parts: dict[int, StateSnapshot]


class StateSnapshot:
    def __init__(self, state: Any, memory: SnapshotCache, is_part: bool = False) -> None:
        self.arrays: list[Any] = []
        self.tensors: list[Any] = []
        self.torch_objects: list[Any] = []
        self._state, self._memory, self._is_part = state, memory, is_part
        self._parts: dict[int, StateSnapshot] = {}
        # By id, whatever holds each thing.
        self._holders: dict[int, Any] = {id(state): None}
        # Most of a module's attributes are empty dicts for hooks.
        self._empty: list[Any] = []
        self._dicts: list[tuple[Any, dict[Any, Any]]] = []
        self._sequences: list[tuple[Any, list[Any]]] = []
        # The objects whose attributes are among the dicts, and those attributes.
        self._instances: list[Any] = []
        self._attributes: list[dict[str, Any]] = []
        self._others: list[Callable[[], object]] = []
        self._stateful: list[tuple[Any, Any, Callable[[], Any], Callable[[Any], object]]] = []
        self._opaque: list[tuple[Any, object]] = []
        # The iterables that had to be loaded, each with the digest of what it was given.
        self._rewound: list[tuple[Any, object]] = []
        # Each has a holder, its children, and whether they are inside a torch object.
        self._work: list[tuple[Any, Iterable[Any], bool]] = []
        self._work_inside: list[tuple[Any, Iterable[Any], bool]] = []
        self._open(state, memory.kinds.get(type(state)) or self._classify(state), False)
        self._walk()
        if not is_part:
            self._join_parts()
        self._watch_containers()

    # ---- Taking it ----

    def _walk(self) -> None:
        """What is both in the state and inside a torch object is met in the state first."""
        holders, known, empty = self._holders, self._memory.kinds, self._empty
        while work := self._work or self._work_inside:
            holder, children, is_inside = work.pop()
            for child in children:
                exact = type(child)
                if exact in ATOMS:
                    continue
                if exact in _DICTS and not child:
                    empty.append(child)
                elif (key := id(child)) not in holders:
                    kind = known.get(exact) or self._classify(child)
                    if kind is StateKind.CONSTANT or (is_inside and kind in _NOT_IN_TORCH_OBJECTS):
                        continue
                    holders[key] = holder
                    if kind is StateKind.TENSOR:
                        self.tensors.append(child)
                    else:
                        self._open(child, kind, is_inside)

    def _classify(self, thing: Any) -> StateKind:
        kind = kinds.kind_of(thing)
        if kind is not StateKind.STATEFUL:  # it may be only this instance that has a state_dict()
            self._memory.kinds[type(thing)] = kind
        return kind

    def _visit(self, holder: Any, children: Iterable[Any], is_inside: bool) -> None:
        (self._work_inside if is_inside else self._work).append((holder, children, is_inside))

    def _open(self, thing: Any, kind: StateKind, is_inside: bool) -> None:
        if type(thing) is dict:
            self._keep_dict(thing, thing, is_inside)
        elif (
            kind is StateKind.TORCH_OBJECT
            and not self._is_part
            and (kinds.is_module(thing) or kinds.is_optimizer(thing))
        ):
            last = self._memory.parts.get(id(thing))
            self._parts[id(thing)] = (
                last if last and last.refresh() else StateSnapshot(thing, self._memory, is_part=True)
            )
        elif kind is StateKind.TORCH_OBJECT:
            self.torch_objects.append(thing)
            self._keep_vars(thing, True)
            self._keep_what_attributes_lack(thing)
        elif kind is StateKind.COLLECTION:
            self._keep_items(thing, is_inside)
            # An optimizer's state is a defaultdict. To keep its factory would make each step walk the optimizer anew.
            if type(thing) not in kinds.COLLECTIONS and not (is_inside and type(thing) is collections.defaultdict):
                self._keep_attributes(thing, is_inside)
        elif kind is StateKind.RECORD and not containers.has_state_dict(thing, loads=True):
            self._keep_attributes(thing, is_inside)
        elif kind is StateKind.ARRAY:
            self.arrays.append(thing)
            if thing.dtype == object:
                self._visit(thing, list(thing.flat), is_inside)
        elif kind in (StateKind.STATEFUL, StateKind.RECORD):
            self._keep_loadable(thing, thing.state_dict, thing.load_state_dict)
            self._visit(thing, [part for _, part in kinds.torch_objects_in(thing)], True)
        elif accessor := kinds.accessor_of(thing):
            saved = accessor.get(thing)
            self._others.append(lambda: accessor.set(thing, saved))
        else:
            self._opaque.append((thing, _digest(thing)))

    def _keep_dict(self, holder: Any, table: dict[Any, Any], is_inside: bool) -> None:
        copy = _copy_of(table)
        self._dicts.append((table, copy))
        self._visit(holder, copy.values(), is_inside)

    def _keep_vars(self, thing: Any, is_inside: bool) -> None:
        self._instances.append(thing)
        self._attributes.append(vars(thing))
        self._keep_dict(thing, vars(thing), is_inside)

    def _keep_items(self, collection: Any, is_inside: bool) -> None:
        if isinstance(collection, dict):
            self._keep_dict(collection, collection, is_inside)
            return
        items = list(collection)
        if isinstance(collection, _SEQUENCES):
            self._sequences.append((collection, items))
        if not ATOMS.issuperset(map(type, items)):
            self._visit(collection, items, is_inside)

    def _keep_attributes(self, thing: Any, is_inside: bool) -> None:
        if type(thing).__dictoffset__:
            self._keep_vars(thing, is_inside)
        if slots := instances.slots_of(type(thing)):
            saved = {slot: _read(slot, thing) for slot in slots.values()}
            self._others.append(lambda: _restore_slots(thing, saved))
            self._visit(thing, [item for item in saved.values() if item is not _UNSET], is_inside)

    def _keep_what_attributes_lack(self, thing: Any) -> None:
        if not kinds.is_module(thing):
            return
        if isinstance(thing, tensors.torch().jit.ScriptModule):
            mode = thing.training
            self._others.append(lambda: setattr(thing, "training", mode))
            self._visit(thing, [*thing.parameters(False), *thing.buffers(False), *thing.children()], True)
        if type(thing).get_extra_state is not tensors.torch().nn.Module.get_extra_state:
            self._keep_loadable(thing, thing.get_extra_state, thing.set_extra_state)

    def _keep_loadable(self, thing: Any, get: Callable[[], Any], load: Callable[[Any], object]) -> None:
        try:
            saved = get()
        except Exception as error:  # a step that commits has no need of it
            interrupts.reraise_interrupt(error)
            self._opaque.append((thing, None))
        else:
            self._stateful.append((thing, saved, get, load))
            self._visit(thing, [saved], False)

    def _join_parts(self) -> None:
        self._memory.parts.clear()
        if not self._parts:
            return
        self._memory.parts.update(self._parts)
        for part in self._parts.values():
            self.arrays += part.arrays
            self.tensors += part.tensors
            self.torch_objects += part.torch_objects
            self._stateful += part._stateful
            self._opaque += part._opaque
        self.tensors = list(dict(zip(map(id, self.tensors), self.tensors, strict=True)).values())

    # ---- Using it again ----

    def _watch_containers(self) -> None:
        """Makes the lists with which `refresh` needs no loop in Python."""
        tables, sequences = list(map(_FIRST, self._dicts)), list(map(_FIRST, self._sequences))
        self._containers = tables + sequences
        self._views = [*map(dict.values, tables), *self._containers]
        has_objects = any(array.dtype == object for array in self.arrays)
        self._is_reusable = not (self._others or self._stateful or self._opaque or has_objects)
        self._lengths = list(map(len, self._containers)) if self._is_reusable else []
        self._contents = list(_chain(self._views)) if self._is_reusable else []

    def refresh(self) -> bool:
        """Brings it up to date, if only numbers and the like have changed. Returns whether that is so."""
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
        for part in self._parts.values():
            part.restore_containers()
        for table in self._empty:
            table.clear()
        for table, copy in self._dicts:
            base = kinds.base_of(table)
            if not (_are_same(base.keys(table), copy) and _are_same(base.values(table), copy.values())):
                base.clear(table)
                for key, item in copy.items():
                    base.__setitem__(table, key, item)
        for sequence, items in self._sequences:
            if not _are_same(sequence, items):
                kinds.refill(sequence, items)
        for restore in self._others:
            restore()

    def restore_objects(self) -> list[Any]:
        """Returns the objects that cannot be put back. The arrays must have been, since a state_dict() shares them."""
        lost = [thing for thing, digest in self._opaque if digest is None or _digest(thing) != digest]
        for thing, saved, get, load in self._stateful:
            # Loading may be costly, as when a loader starts its workers again.
            if (digest := _digest(saved)) is None or _digest(get()) != digest:
                load(rebuilt(saved, "", lambda path, buffer: buffer))
                if _digest(get()) != digest:
                    lost.append(thing)
                elif _gives_iterators(thing):
                    self._rewound.append((thing, digest))
        return lost

    def first_unmoved_iterable(self) -> Any:
        """Returns an iterable that has been put back, and is still there; or None.

        Loading a data loader's position has no effect on the iterators that it has given out.
        """
        return next((thing for thing, digest in self._rewound if _digest(thing.state_dict()) == digest), None)

    def path_of(self, thing: Any) -> str:
        """Returns the way from the state to a thing in it, once the containers are restored."""
        holder = self._holder_of(thing)
        if holder is None:
            return "state"
        outer = self._holder_of(holder)
        is_table = any(vars(outer).get(name) is holder for name in _TABLES) if kinds.is_module(outer) else False
        for key, child in _entries(holder):
            if child is thing:
                step = f".{key}" if is_table or not isinstance(holder, kinds.COLLECTIONS) else f"[{_text(key)}]"
                return self.path_of(outer if is_table else holder) + step
        return self.path_of(holder) + (".state_dict()" if kinds.kind_of(holder) is StateKind.STATEFUL else "[...]")

    def _holder_of(self, thing: Any) -> Any:
        """A parameter is named by its module, and not by its optimizer."""
        parts = sorted(self._parts.values(), key=lambda part: kinds.is_optimizer(part._state))
        return next((each._holders[id(thing)] for each in (self, *parts) if id(thing) in each._holders), None)


def _gives_iterators(thing: Any) -> bool:
    return isinstance(thing, Iterable) and not (
        isinstance(thing, Iterator | Mapping | Sequence) or kinds.is_module(thing)
    )


def _text(key: Any) -> str:
    return key_text(key) if type(key) in ATOMS else "..."


def _entries(holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, dict):
        return holder.items()
    if isinstance(holder, kinds.COLLECTIONS):
        return enumerate(holder)
    slots = {name: _read(slot, holder) for name, slot in instances.slots_of(type(holder)).items()}
    return {**getattr(holder, "__dict__", {}), **slots}.items()


def _copy_of(table: dict[Any, Any]) -> dict[Any, Any]:
    return table.copy() if type(table) is dict else dict(kinds.base_of(table).items(table))


def _are_same(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _read(slot: Any, thing: Any) -> Any:
    with interrupts.suppress(AttributeError):
        return slot.__get__(thing)
    return _UNSET


def _restore_slots(thing: Any, saved: dict[Any, Any]) -> None:
    for slot, item in saved.items():
        if _read(slot, thing) is not item:
            slot.__delete__(thing) if item is _UNSET else slot.__set__(thing, item)


def _digest(thing: Any) -> object:
    """Returns None for what cannot be compared."""
    with interrupts.suppress(PayloadError):
        return digests.digest_leaves(thing)
    return None
