"""How one rank names a class, and how another finds its own.

A name is not enough: `Row` may be made at run time from a file's header, with other fields on each rank. So a reference
also has the class's shape, and only a class of that shape will do. The receiver looks among the classes that it has
loaded, whether or not a module names them.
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
from meshkit.values.instances import slots_of

_MOST_ANCESTORS = 8
_MOST_FIELDS_TO_MAKE = 4096
_CONSTANTS = (type(None), bool, int, float, str, bytes)
# Pickle and `copy` leave the last on a class.
_IN_A_BARE_NAMED_TUPLE = {*vars(collections.namedtuple("Empty", "")), "__slotnames__"}


class _Shape(NamedTuple):
    sort: str
    fields: tuple[str, ...]
    slots: tuple[str, ...]


class _Reference(NamedTuple):
    module: str
    name: str
    shape: _Shape
    # For a class that no module names: a digest of its constants, which tells the products of one factory apart.
    constants: bytes | None
    # Where to search: among the classes so many generations below the one with this module and name.
    ancestor: tuple[str, str, int]
    is_bare_named_tuple: bool


_sent: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
_shapes: weakref.WeakKeyDictionary[type, _Shape] = weakref.WeakKeyDictionary()


def name_of(thing: Any) -> tuple[str, str]:
    # multiprocessing's children know the script by another name than their parent does.
    module = str(getattr(thing, "__module__", None))
    return "__main__" if module == "__mp_main__" else module, thing.__qualname__


def named(module: str, qualified_name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        # Not getattr, which would wake a lazy module.
        found = vars(found).get(part) if isinstance(found, (type, types.ModuleType)) else None
    return found


def is_named(thing: Any) -> bool:
    return named(*name_of(thing)) is thing


def reference_to(kind: type) -> bytes:
    ancestor, generations = kind.__base__ or object, 1
    while not is_named(ancestor) or name_of(ancestor)[0] == "__main__":
        ancestor, generations = ancestor.__base__ or object, generations + 1
    shape, constants = _shape_of(kind), None if is_named(kind) else _constants_of(kind)
    is_bare = kind.__base__ is tuple and vars(kind).keys() - shape.fields <= _IN_A_BARE_NAMED_TUPLE
    is_bare = is_bare and vars(kind).get("_field_defaults") == {}
    reference = packer.pack_any_text((*name_of(kind), shape, constants, (*name_of(ancestor), generations), is_bare))
    if constants is not None:
        _sent[reference] = kind
    return reference


def _shape_of(kind: Any) -> _Shape:
    if _shapes.get(kind) is None:  # `in` would swallow a signal handler's TypeError
        sort, fields = "class", []
        if issubclass(kind, enum.Enum):
            members = sorted((name, _constant(member.value)) for name, member in kind.__members__.items())
            sort, fields = "enum", [_digest(members).hex()]
        elif issubclass(kind, tuple) and isinstance(getattr(kind, "_fields", None), tuple):
            sort, fields = "named tuple", list(map(str, kind._fields))
        elif dataclasses.is_dataclass(kind):
            sort, fields = "dataclass", sorted(field.name for field in dataclasses.fields(kind))
        _shapes[kind] = _Shape(sort, tuple(fields), tuple(sorted(slots_of(kind))))
    return _shapes[kind]


def _constant(value: Any) -> str:
    """Empty for what may print differently in another process."""
    if type(value) is tuple:
        return f"({','.join(map(_constant, value))})"
    return hex(value) if type(value) is int else repr(value) if type(value) in _CONSTANTS else ""


def _digest(facts: list[Any]) -> bytes:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=8).digest()


def _constants_of(kind: type) -> bytes:
    facts = [("the order of fields", " ".join(getattr(kind, "__dataclass_fields__", ())))]
    for name, value in sorted(vars(kind).items(), key=lambda item: str(item[0])):
        if not str(name).startswith("__") and (text := _constant(value)):
            facts.append((name, text))
        for cell in (value.__closure__ or ()) if isinstance(value, types.FunctionType) else ():
            with interrupts.suppress(ValueError):  # it is empty
                facts.append((name, _constant(cell.cell_contents)))
    return _digest([fact for fact in facts if fact[1]])


def find(packed: bytes, may_import: bool, exact: bool = False) -> type:
    """Unless it must be `exact`, a class with other constants will do as a last resort."""
    if sent := _sent.get(packed):
        return sent
    wanted = _Reference(*msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass"))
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
    shape = _Shape(*wanted.shape)
    if wanted.is_bare_named_tuple and (wanted.constants is not None or wanted.module in sys.modules):
        return _make_named_tuple(wanted.module, wanted.name, shape.fields)
    name = f"{wanted.module}.{wanted.name}"
    if not unlike:
        raise ValueError(f"the class {name} is not loaded here: import it on every rank")
    here = _shape_of(unlike[0])
    if here.sort == shape.sort == "enum":
        raise ValueError(f"the enum {name} has other members or values here. Define it alike on every rank")
    raise ValueError(f"{name} is {_describe(shape)} there, but {_describe(here)} here. Define it alike on every rank")


def _describe(shape: _Shape) -> str:
    slots = f" and the slots ({', '.join(shape.slots)})" if shape.slots else ""
    return "an enum" if shape.sort == "enum" else f"a {shape.sort} with the fields ({', '.join(shape.fields)}){slots}"


def _namesakes(wanted: _Reference) -> Iterator[type]:
    """The one that its module names, and then the others from the newest on."""
    if isinstance(found := named(wanted.module, wanted.name), type):
        yield found
    module, name, generations = wanted.ancestor
    kinds: list[type] = [ancestor] if isinstance(ancestor := named(module, name), type) else []
    children_of: Callable[[type], list[type]] = type.__subclasses__
    for _ in range(min(generations, _MOST_ANCESTORS)):
        kinds = [child for kind in kinds for child in children_of(kind)]
    for kind in reversed(kinds):
        if kind.__qualname__ == wanted.name and name_of(kind)[0] == wanted.module:
            yield kind


@functools.lru_cache(maxsize=256)
def _make_named_tuple(module: str, name: str, fields: tuple[str, ...]) -> type:
    """It has no code of its own, so one with the same fields is as good."""
    if len(fields) > _MOST_FIELDS_TO_MAKE:
        raise ValueError(f"the class {module}.{name} is not loaded here, and has too many fields to be made")
    kind: Any = collections.namedtuple(name.rpartition(".")[2], fields, rename=True, module=module)  # type: ignore[misc]
    kind.__qualname__ = name
    if kind._fields != fields:
        raise ValueError("no such named tuple")
    return kind
