"""Seeded values and classes of every kind that must travel, and a description by which to compare two of them."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import random
import struct
import sys
import types
import uuid
from collections.abc import Mapping

import numpy as np

FIELDS = ["precision", "recall", "count", "note"]
LABELS = ["cat", "dog", "", "nul\0", "naïve \udc80", "l" * 200, "x" * 5000]
SIZES = [0, 1, 2, 3, 3, 3, 33, 70, 600]


class Opaque:
    """It needs pickle."""

    def __init__(self, item):
        self.item = item


def _make_classes():
    """Every name stands for several shapes, and no module names any of them."""
    made = []
    for fields in (FIELDS[:2], FIELDS[1::-1], FIELDS[:3]):
        row = collections.namedtuple("Row", fields)
        made += [row, type("Row", (row,), {"total": lambda self: sum(self)})]
        made += [dataclasses.make_dataclass("Row", fields, slots=slots) for slots in (False, True)]
    enums = [enum.Enum("Label", names) for names in ("cat dog", "dog cat")]
    return made, enums


RECORDS, ENUMS = _make_classes()


class Values(random.Random):
    """`make` gives a function, so that a long list can have items of one kind, as real ones do."""

    def __init__(self, seed, with_pickle=False):
        super().__init__(seed)
        self._with_pickle, self._made = with_pickle, []

    def value(self):
        value = self.make(self.randint(0, 4), 2000)()
        if self._with_pickle and self._made and self.random() < 0.5:
            self.choice(self._made).append(value)
        return value

    def key(self):
        return self.choice(
            [
                lambda: self.choice(LABELS),
                lambda: f"key {self.randrange(1000)}",
                lambda: self.choice([0, 1, True, 1.0, None, 2**70]),
                lambda: self.choice(LABELS).encode("utf-8", "surrogatepass"),
                lambda: (self.choice(LABELS), self.randrange(3)),
                lambda: frozenset(self.sample(LABELS, 3)),
                lambda: np.str_(self.choice(LABELS[:2])),
                lambda: self.choice(list(self.choice(ENUMS))),
            ]
        )

    def leaf(self):
        dtype, bits = (
            self.choice(["?", "u1", ">i2", "i8", "f2", "f4", "c8", "U2", "m8[s]"]),
            self.choice([7, 8, 63, 64, 80]),
        )
        tagged = np.dtype("i1", metadata={"enum": {"cat": 0}})
        return self.choice(
            [
                self.key(),
                self.random,
                lambda: self.choice([float("nan"), -0.0, 1, None, True]),
                lambda: self.getrandbits(bits) * self.choice([1, -1]),
                lambda: np.array(self.randrange(99)).astype(dtype)[()],
                lambda: np.arange(self.randrange(9)).astype(dtype),
                lambda: np.full((2, self.randrange(3)), self.randrange(9), self.choice(["i1", tagged])).T,
                lambda: np.rec.array([(1, self.random())], names="a,b")[0],
                lambda: bytearray(self.randbytes(3)),
                lambda: datetime.date(2000, 1, self.randint(1, 28)),
                lambda: self.choice([decimal.Decimal("1.10"), fractions.Fraction(1, 3), pathlib.PurePath(LABELS[-1])]),
                lambda: uuid.UUID(int=self.getrandbits(99), is_safe=self.choice(list(uuid.SafeUUID))),
            ]
        )

    def make(self, depth, budget):
        if not depth:
            return self.leaf()
        size = self.choice([size for size in SIZES if size <= budget])
        inner, other, key = *(self.make(depth - 1, budget // max(size, 3)) for _ in "ab"), self.key()
        kind, has_extra = self.choice(RECORDS), self.random() < 0.3

        def listed():
            self._made.append([inner() for _ in range(size)])
            return self._made[-1]

        def record():
            count = len(getattr(kind, "_fields", None) or dataclasses.fields(kind))
            made = kind(inner(), *(other() for _ in range(count - 1)))
            if has_extra and hasattr(made, "__dict__"):
                made.extra = other()
            return made

        return self.choice(
            [
                listed,
                listed,
                record,
                lambda: [inner() for _ in range(self.randint(0, size))],
                lambda: self.choice([inner, other])(),
                lambda: [inner()] * size,
                lambda: (inner(), other()),
                lambda: {"id": inner(), "score": other()},
                lambda: dict(self.sample([("id", inner()), ("score", other())], self.randint(1, 2))),
                lambda: {key(): inner() for _ in range(size)},
                lambda: {key() for _ in range(size)},
                lambda: collections.Counter(key() for _ in range(size)),
                lambda: collections.defaultdict(list, {key(): inner()}),
                lambda: collections.deque([inner(), other()], 5),
                lambda: types.SimpleNamespace(item=inner()),
                lambda: np.fromiter([inner(), other()], object),
                lambda: Opaque(inner()) if self._with_pickle else inner(),
            ]
        )


def described(value, path=()):
    """Equal for two values of the same types, structure and bits. A cycle is described by how far up it leads."""
    if id(value) in path:
        return "cycle", path[::-1].index(id(value))

    def inner(part):
        return described(part, (*path, id(value)))

    kind = type(value)
    name = (kind.__name__, getattr(kind, "_fields", None), getattr(kind, "__slots__", None), hasattr(kind, "total"))
    torch = sys.modules.get("torch")
    if isinstance(value, enum.Enum):
        return name, value.name, value.value
    if kind is float:
        return struct.pack("d", value)
    if isinstance(value, (np.ndarray, np.generic)):
        dtype = repr(value.dtype), value.dtype.metadata and dict(value.dtype.metadata)
        return name, dtype, value.shape, list(map(inner, value.flat)) if value.dtype.hasobject else value.tobytes()
    if torch and isinstance(value, torch.Tensor):
        return name, value.dtype, value.shape, value.tolist(), inner(vars(value))
    if isinstance(value, (set, frozenset)):
        return name, sorted(repr(inner(item)) for item in value)
    if isinstance(value, Mapping):
        return name, [(inner(key), inner(item)) for key, item in value.items()], getattr(value, "default_factory", None)
    attributes = [(key, inner(item)) for key, item in getattr(value, "__dict__", {}).items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return name, list(map(inner, value)), attributes, getattr(value, "maxlen", None)
    if dataclasses.is_dataclass(value):
        return (
            name,
            sorted((field.name, inner(getattr(value, field.name))) for field in dataclasses.fields(value)),
            attributes,
        )
    return name, attributes if kind in (Opaque, types.SimpleNamespace) else (
        repr(value),
        getattr(value, "is_safe", None),
    )
