"""Writes a reference to a class on one rank, and finds that class on another.

A name is not enough: `Row` may be made at run time from a file's header, with other fields on each rank. So a reference
also has the class's *shape*, and only a class of that shape will do. The receiver looks among all the classes that it
has loaded, whether or not a module has them under their names.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import hashlib
import importlib
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack

from meshkit.process import interrupts
from meshkit.values.codec.packing import packer
from meshkit.values.containers import ATOMS
from meshkit.values.instances import slots_of

_MOST_ANCESTORS = 8
_MOST_FIELDS_TO_MAKE = 4096
# The attributes of a named tuple that has no code of its own. Pickle and `copy` leave `__slotnames__` on a class.
_IN_A_BARE_NAMED_TUPLE = {*vars(collections.namedtuple("Empty", "")), "__slotnames__"}


class _ClassShape(NamedTuple):
    """What two classes of one name must have in common for either to stand for the other."""

    # "class", "enum", "named tuple" or "dataclass".
    sort: str
    # For an enum, one digest of its members.
    fields: tuple[str, ...]
    slots: tuple[str, ...]


class _ClassReference(NamedTuple):
    """What travels for a class."""

    module: str
    name: str
    shape: _ClassShape
    # For a class that no module names: a digest of its constants, which tells the products of one factory apart.
    constants: bytes | None
    # Where to search: among the classes so many generations below the one with this module and name.
    ancestor: tuple[str, str, int]
    is_bare_named_tuple: bool


# The classes without a name in their module that this process has sent, by reference. They may come back.
_sent: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
_shapes: weakref.WeakKeyDictionary[type, _ClassShape] = weakref.WeakKeyDictionary()


def name_of(thing: Any) -> tuple[str, str]:
    """Returns the module and the qualified name of a class or a function."""
    module = str(getattr(thing, "__module__", None))
    if module == "__mp_main__":  # the script's name in multiprocessing's children
        module = "__main__"
    return module, thing.__qualname__


def named(module: str, qualified_name: str) -> Any:
    """Returns what a loaded module has under a qualified name, or None."""
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        # Not getattr, which would wake a lazy module.
        found = vars(found).get(part) if isinstance(found, (type, types.ModuleType)) else None
    return found


def is_named(thing: Any) -> bool:
    """Returns whether a class or a function can be found under its own name."""
    return named(*name_of(thing)) is thing


def reference_to(kind: type) -> bytes:
    """Returns a packed `_ClassReference`, for `find`."""
    shape = _shape_of(kind)
    constants = None if is_named(kind) else _constants_of(kind)
    is_bare_named_tuple = (
        kind.__base__ is tuple
        and vars(kind).keys() - shape.fields <= _IN_A_BARE_NAMED_TUPLE
        and vars(kind).get("_field_defaults") == {}
    )
    reference = packer.pack_any_text((*name_of(kind), shape, constants, _named_ancestor(kind), is_bare_named_tuple))
    if constants is not None:
        _sent[reference] = kind
    return reference


def _named_ancestor(kind: type) -> tuple[str, str, int]:
    """Returns the module and name of the nearest base that a library names, and how many generations up it is."""
    ancestor = kind.__base__ or object
    generations = 1
    while not is_named(ancestor) or name_of(ancestor)[0] == "__main__":
        ancestor = ancestor.__base__ or object
        generations += 1
    return *name_of(ancestor), generations


def _shape_of(kind: Any) -> _ClassShape:
    if _shapes.get(kind) is None:  # `in` would swallow a signal handler's TypeError
        sort, fields = "class", []
        if issubclass(kind, enum.Enum):
            members = sorted((name, _constant(member.value)) for name, member in kind.__members__.items())
            sort, fields = "enum", [_digest(members).hex()]
        elif issubclass(kind, tuple) and isinstance(getattr(kind, "_fields", None), tuple):
            sort, fields = "named tuple", list(map(str, kind._fields))
        elif dataclasses.is_dataclass(kind):
            sort, fields = "dataclass", sorted(field.name for field in dataclasses.fields(kind))
        _shapes[kind] = _ClassShape(sort, tuple(fields), tuple(sorted(slots_of(kind))))
    return _shapes[kind]


def _constant(value: Any) -> str:
    """Returns a constant as text, and an empty string for what may print differently in another process."""
    if type(value) is tuple:
        return f"({','.join(map(_constant, value))})"
    if type(value) is int:
        return hex(value)  # repr refuses a very long one
    return repr(value) if type(value) in ATOMS else ""


def _digest(items: list[Any]) -> bytes:
    return hashlib.blake2b(ascii(items).encode(), digest_size=8).digest()


def _constants_of(kind: type) -> bytes:
    """Returns a digest of a class's constant attributes, and of the constants that its methods close over."""
    constants = [("the order of fields", " ".join(getattr(kind, "__dataclass_fields__", ())))]
    for name, value in sorted(vars(kind).items(), key=lambda item: str(item[0])):
        if not str(name).startswith("__"):
            constants.append((name, _constant(value)))
        if isinstance(value, types.FunctionType) and value.__closure__:
            for cell in value.__closure__:
                with interrupts.suppress(ValueError):  # the cell is empty
                    constants.append((name, _constant(cell.cell_contents)))
    return _digest([(name, text) for name, text in constants if text])


def find(packed: bytes, may_import: bool, exact: bool = False) -> type:
    """Returns this process's class for a reference. Raises ValueError, with the reason, if it has none.

    Unless it must be `exact`, a class of the right shape with other constants will do as a last resort.
    """
    if sent := _sent.get(packed):
        return sent
    wanted = _ClassReference(*msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass"))
    if may_import and wanted.constants is None and wanted.module not in sys.modules:
        with interrupts.suppress(ImportError):
            importlib.import_module(wanted.module)
    alike, unlike = [], []
    for kind in _namesakes(wanted):
        if _shape_of(kind) != wanted.shape:
            unlike.append(kind)
        elif wanted.constants is None or wanted.constants == _constants_of(kind):
            return kind
        else:
            alike.append(kind)
    if alike and not exact:
        return alike[0]
    shape = _ClassShape(*wanted.shape)
    if wanted.is_bare_named_tuple and (wanted.constants is not None or wanted.module in sys.modules):
        return _make_named_tuple(wanted.module, wanted.name, shape.fields)
    name = f"{wanted.module}.{wanted.name}"
    if not unlike:
        raise ValueError(f"the class {name} is not loaded here: import it on every rank")
    here = _shape_of(unlike[0])
    if here.sort == shape.sort == "enum":
        raise ValueError(f"the enum {name} has other members or values here. Define it alike on every rank")
    raise ValueError(f"{name} is {_describe(shape)} there, but {_describe(here)} here. Define it alike on every rank")


def _describe(shape: _ClassShape) -> str:
    slots = f" and the slots ({', '.join(shape.slots)})" if shape.slots else ""
    return "an enum" if shape.sort == "enum" else f"a {shape.sort} with the fields ({', '.join(shape.fields)}){slots}"


def _namesakes(wanted: _ClassReference) -> Iterator[type]:
    """Yields the loaded classes of the wanted name: the one that its module names, and then all from the newest on."""
    found = named(wanted.module, wanted.name)
    if isinstance(found, type):
        yield found
    module, name, generations = wanted.ancestor
    ancestor = named(module, name)
    if not isinstance(ancestor, type):
        return
    kinds = [ancestor]
    children_of: Callable[[type], list[type]] = type.__subclasses__
    for _ in range(min(generations, _MOST_ANCESTORS)):
        kinds = [child for kind in kinds for child in children_of(kind)]
    for kind in reversed(kinds):
        if kind.__qualname__ == wanted.name and name_of(kind)[0] == wanted.module:
            yield kind


@functools.lru_cache(maxsize=256)
def _make_named_tuple(module: str, name: str, fields: tuple[str, ...]) -> type:
    """Returns a new named tuple class. The sender's has no code of its own, so this one is as good."""
    if len(fields) > _MOST_FIELDS_TO_MAKE:
        raise ValueError(f"the class {module}.{name} is not loaded here, and has too many fields to be made")
    kind: Any = collections.namedtuple(name.rpartition(".")[2], fields, rename=True, module=module)  # type: ignore[misc]
    kind.__qualname__ = name
    if kind._fields != fields:
        raise ValueError("no such named tuple")
    return kind
