"""Values of every kind that must travel, and a strict test of sameness."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import importlib.util
import ipaddress
import pathlib
import struct
import sys
import types
import typing
import uuid
from collections.abc import Mapping, MutableMapping

import msgpack
import numpy as np

Point = collections.namedtuple("Point", "x y")
Turned = collections.namedtuple("Turned", "y x")


class Colour(enum.Enum):
    RED = object()


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Batch:
    ids: object
    note: str = "none"


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Shaped like transformers' ModelOutput."""

    loss: object = None

    def __post_init__(self):
        self["loss"] = self.loss


class Encoding(collections.UserDict):
    """Shaped like transformers' BatchEncoding."""

    def __init__(self, data, sequences=1):
        super().__init__(data)
        self._sequences = sequences


class Options(dict):
    """Its items are its attributes."""

    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Table(MutableMapping):
    """`copy.copy` of it shares the items."""

    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, item):
        self._items[key] = item

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Ledger(collections.UserDict):
    def __setitem__(self, key, item):
        self.data[key] = self.data.get(key, 0) + item


class Percent(dict):
    def __getitem__(self, key):
        return 100 * super().__getitem__(key)


class Spaced(Table):
    """Its items are not in a dict of its own."""

    def __init__(self, **items):
        self._space = types.SimpleNamespace(**items)

    _items = property(lambda self: vars(self._space))


T = typing.TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Box(typing.Generic[T]):
    item: T
    unset: int = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self):
        object.__setattr__(self, "label", "box")

    def __copy__(self):
        return self


@dataclasses.dataclass
class Tally:
    hits: int
    seen: int

    @functools.cached_property
    def accuracy(self):
        return self.hits / self.seen


class Opaque:
    def __init__(self, secret):
        self.secret = secret

    def __eq__(self, other):
        return self.secret == other.secret


NUMPY_DTYPES = [
    *"? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 g c8 c16 G >i4 >f8 S5 U3 M8[ns] M8[D] m8[25s]".split(),  # noqa: SIM905
    [("a", "i2"), ("b", "f8", (2,)), (("title", "c"), [("d", "U2")])],
    np.dtype([("a", "i1"), ("b", "f8")], align=True),
]


def plain_values(seed=0):
    zone = datetime.timezone(datetime.timedelta(hours=2), "east")
    return [
        *(None, True, seed, -(2**63), 2**64, -(10**40), 1.5, -0.0, float("nan"), 2j, ..., int),
        *("", "naïve \udc80", "x" * 5000, b"", b"\0" * 5000, bytearray(b"ab"), bytearray(), memoryview(b"abc")),
        *([], (), {}, set(), [seed, (1, [2, (3,)])], {1: 2, (1, "a"): None, None: b"x"}, {1, (2, 3)}, frozenset("ab")),
        *(range(1, 9, 2), slice(None, 2), array.array("d", [1, 2]), list(range(3000)), [b"x" * 4096, "y" * 4096]),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("hello"),
        collections.defaultdict(list, a=[seed]),
        collections.deque([1, 2], maxlen=3),
        collections.ChainMap({"a": 1}, {"a": 2}),
        types.MappingProxyType({"a": 1}),
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6, zone, fold=1),
        *(datetime.date(2020, 1, 2), datetime.time(3, 4), datetime.timedelta(-1, 2, 3), datetime.timezone.utc),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=seed), ipaddress.ip_network("::/64")),
        *(pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/x")),
        *(Point(1, (2,)), Colour.RED, Access.READ | Access.WRITE, Batch(np.arange(3)), Frozen(seed), Output(0.5)),
        *(Encoding({"ids": [1]}, 2), types.SimpleNamespace(a=1), argparse.Namespace(lr=0.1), Options(a=[1])),
    ]


def numpy_values(seed=0):
    grid = np.arange(seed, seed + 600.0).reshape(20, 30)
    ragged = np.empty((2, 1), object)
    ragged[:, 0] = [[1, 2], np.arange(3)]
    values = [
        *(np.arange(seed, seed + 40).astype(dtype) for dtype in NUMPY_DTYPES),
        *(np.ones((), dtype) for dtype in NUMPY_DTYPES),
        *(np.ones((), dtype)[()] for dtype in NUMPY_DTYPES),
        *(grid, grid.T, grid[::-2, 1::3], np.broadcast_to(grid[0], (9, 30)), np.empty((0, 3)), np.empty((3, 0), "i1")),
        *(ragged, np.array([(1, None)], "i4,O"), np.str_(""), np.dtype(">f4"), np.zeros(3, "i4,f4").view(np.recarray)),
        np.ma.masked_array([1, 2, 3], [0, 1, 0], fill_value=7),
        {"many": [np.full(size, seed, "f4") for size in range(40)]},
    ]
    if hasattr(getattr(np, "dtypes", None), "StringDType"):
        values.append(np.array(["a", None], np.dtypes.StringDType(na_object=None)))
    return values


def torch_values(seed=0):
    if not importlib.util.find_spec("torch"):
        return []
    import torch

    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")}
    torch.manual_seed(seed)
    raw = (torch.arange(256) + seed).remainder(2).to(torch.uint8)
    grid = torch.arange(600.0).reshape(20, 30) + seed
    return [
        *(raw.view(dtype) for dtype in sorted(dtypes, key=str)),
        *(grid.T, grid.bfloat16()[::2, 1::3], grid[0].expand(4, 30), torch.empty(0, 3), torch.tensor(seed).bfloat16()),
        *(
            torch.tensor([1 + 2j]).conj(),
            torch.nn.Parameter(grid),
            grid.to_sparse(),
            torch.nn.Linear(2, 2).state_dict(),
        ),
        *(torch.float16, torch.device("cuda:3"), torch.Size([1, 2])),
    ]


def assert_same(got, sent):
    """Equal in type, structure and bits."""
    assert type(got) is type(sent), f"{type(got)} for {type(sent)}"
    torch = sys.modules.get("torch")
    if torch and isinstance(sent, torch.Tensor):
        assert (got.dtype, got.shape, got.layout, got.requires_grad) == (
            sent.dtype,
            sent.shape,
            sent.layout,
            sent.requires_grad,
        )
        got, sent = (
            t.detach().to_dense().resolve_conj().contiguous().reshape(-1).view(torch.uint8) for t in (got, sent)
        )
        assert torch.equal(got, sent)
    elif isinstance(sent, np.ma.MaskedArray):
        assert_same((got.data, got.mask, got.fill_value), (sent.data, sent.mask, sent.fill_value))
    elif isinstance(sent, (np.ndarray, np.generic)):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape), f"{got!r} for {sent!r}"
        if sent.dtype.hasobject:
            assert_same(got.tolist(), sent.tolist())
        elif sent.dtype.names:  # padding is no part of the value, here or in a long double
            for name in sent.dtype.names:
                assert_same(got[name], sent[name])
        elif sent.dtype.char in "gG":
            np.testing.assert_array_equal(got, sent)
        else:
            assert got.tobytes() == sent.tobytes(), f"{got!r} for {sent!r}"
    elif isinstance(sent, Mapping):
        assert_same(list(got.items()), list(sent.items()))
        assert_same(*(getattr(value, "default_factory", None) for value in (got, sent)))
    elif isinstance(sent, (list, tuple, collections.deque)):
        assert len(got) == len(sent)
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
        assert getattr(got, "maxlen", None) == getattr(sent, "maxlen", None)
    elif isinstance(sent, (float, complex)):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", sent.real, sent.imag)
    elif isinstance(sent, (set, frozenset, memoryview)):
        assert got == sent
    elif not isinstance(sent, Batch):
        assert got == sent
        assert isinstance(sent, Opaque) or repr(got) == repr(sent)
    if isinstance(sent, (Batch, Output, Encoding, collections.OrderedDict)):
        assert_same(vars(got), vars(sent))


@dataclasses.dataclass
class Labelled:
    hits: np.ndarray


def frame(*entries):
    body = msgpack.packb(entries)
    return (struct.pack("<Q", len(body)) + body).ljust(64, b"\0")


def opening_frame(*entry):
    """Rank 1's, in a full round."""
    body = msgpack.packb({1: msgpack.packb(entry)})
    return (struct.pack("<Q", len(body)) + body).ljust(64, b"\0")
