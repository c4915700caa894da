"""The codec: what comes back, what is refused, and what a hostile treespec can do."""

import collections
import contextlib
import dataclasses
import pickle
import sys
import time
import tracemalloc
import types

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import meshkit
from meshkit.values.blocks import Placeholder, Spec
from meshkit.values.codec.decode import decode
from meshkit.values.codec.encode import encode
from meshkit.values.codec.nodes import NodeType
from meshkit.values.libraries import standard

import samples
from harness import heavy
from samples import assert_same


def round_trip(value, **options):
    with meshkit.connect(**options) as alone:
        return alone.all_gather(value)[0]


def treespec(node, *parts):
    return msgpack.packb([msgpack.ExtType(int(node), b""), *parts]) + b"\0"


def class_node(module, name):
    reference = msgpack.packb([module, name, ["class", [], []], None, ["builtins", "object", 1], False])
    return [msgpack.ExtType(int(NodeType.CLASS), b""), reference]


@pytest.mark.parametrize("make", [samples.plain_values, samples.numpy_values, samples.torch_values])
def test_every_kind_of_value_comes_back_as_sent(make):
    for value in make():
        assert_same(round_trip(value), value)
    assert_same(round_trip(make()), make())


keys = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.dates() | st.fractions(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)
any_array = arrays.arrays(
    arrays.scalar_dtypes() | arrays.array_dtypes(allow_subarrays=True) | arrays.unicode_string_dtypes(),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=4),
)
leaves = (
    keys
    | st.floats()
    | st.complex_numbers()
    | st.datetimes(timezones=st.none() | st.timezones())
    | st.decimals(allow_nan=False)
    | any_array
    | any_array.map(lambda array: array.T[::-1] if array.ndim else array[()])
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(keys, inner, max_size=4)
        | st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict)
        | st.builds(samples.Point, inner, inner)
        | st.builds(samples.Batch, inner)
    ),
    max_leaves=12,
)


@given(values)
@settings(max_examples=150)
def test_any_nested_value_round_trips(value):
    assert_same(round_trip(value), value)


def test_memory_is_not_copied_to_be_sent():
    import torch

    array, tensor = np.zeros((50, 50))[::2], torch.zeros(50, dtype=torch.bfloat16)
    blocks = encode([array, tensor], 1 << 30, False).blocks
    assert [block.array.ctypes.data for block in blocks] == [array.ctypes.data, tensor.data_ptr()]


def test_sending_leaves_a_tensor_as_it_was_and_its_copy_is_an_ordinary_one():
    import torch

    tensor = torch.ones(3)
    copy = round_trip(tensor)
    assert tensor.resize_(100).shape == copy.resize_(100).shape == (100,)


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_compressed_tensors():
    import torch

    grid = torch.arange(6.0).reshape(2, 3)
    by_channel = torch.quantize_per_channel(grid, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8)
    for tensor in (torch.quantize_per_tensor(grid, 0.1, 3, torch.quint8), by_channel):
        assert torch.equal(round_trip(tensor), tensor)
    assert_same(round_trip(grid.to_sparse_csr()), grid.to_sparse_csr())


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [0, samples.Opaque(1)]}, "value['a'][1]: it is a samples.Opaque"),
        (samples.Batch(ids=(len,)), "value.ids[0]"),
        (collections.OrderedDict(x=object()), "value['x']: it is an object"),
        ({samples.Frozen(print): 1}, "value.keys()[0].size"),
        (collections.defaultdict(lambda: 0), "default_factory"),
        (type("Text", (str,), {})("subclass"), "Text"),
    ],
)
def test_an_unsupported_value_is_named_with_its_path_and_a_hint(value, words):
    with pytest.raises(meshkit.PayloadError) as caught:
        round_trip(value)
    assert words in str(caught.value)
    assert "allow_pickle" in str(caught.value)


def test_pickle_is_by_consent():
    assert_same(round_trip([samples.Opaque(b"x" * 9000)], allow_pickle=True), [samples.Opaque(b"x" * 9000)])
    with pytest.raises(meshkit.PayloadError, match="allow_pickle is off"):
        decode(encode(samples.Opaque(1), 1000, True).treespec, [], allow_pickle=False)
    with pytest.raises(meshkit.PayloadError, match="even pickle"):
        round_trip((n for n in "ab"), allow_pickle=True)


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: (v,), lambda v: {"k": v}, samples.Batch, lambda v: samples.Point(v, 0)]
)
def test_nesting_is_limited_to_100(wrap):
    value = 0
    for _ in range(100):
        value = wrap(value)
    assert_same(round_trip(value), value)
    with pytest.raises(meshkit.PayloadError, match="nested more than 100"):
        round_trip(wrap(value))


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(meshkit.PayloadError, match="contains itself"):
        round_trip(loop)


def test_a_value_past_the_limit_is_refused_without_being_copied():
    with pytest.raises(meshkit.PayloadError, match=r"takes 1 TiB.*max_payload_size.*16 GiB"):
        round_trip(np.broadcast_to(np.uint8(0), (1 << 40,)))


def test_no_code_of_a_class_runs_when_it_is_rebuilt():
    ran = []

    @dataclasses.dataclass
    class Watched:
        number: int

        def __new__(cls, *_):
            ran.append("new")
            return super().__new__(cls)

        def __setattr__(self, name, value):
            ran.append("setattr")
            super().__setattr__(name, value)

        def __setstate__(self, state):
            ran.append("setstate")

    value = Watched(3)
    ran.clear()
    assert round_trip(value) == value
    assert ran == []


def test_a_receiver_imports_nothing_and_builds_only_data_classes(monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: pytest.fail("a lazy module was woken")
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    for module, name, words in [
        ("this", "Anything", "not loaded here"),
        ("lazy", "Anything", "not loaded here"),
        ("os", "system", "not loaded here"),
        ("subprocess", "Popen", "not a data class"),
    ]:
        for data in (
            treespec(NodeType.INSTANCE, class_node(module, name), None, {}, []),
            treespec(NodeType.INSTANCES, b"\0", [], class_node(module, name), [], [{}]),
        ):
            with pytest.raises(meshkit.PayloadError, match=words):
                decode(data, [], allow_pickle=False)
    assert "this" not in sys.modules


def test_received_bytes_never_become_pointers():
    with pytest.raises(meshkit.PayloadError):
        decode(treespec(NodeType.ARRAY_0D, "|O", b"\1" * 8), [], False)
    slot = Placeholder(Spec(0, ("fields", (("a", "|O", 0),), 8, False), 8, (1,)), 0)
    assert slot.receive_buffer().dtype == np.uint8
    with pytest.raises(meshkit.PayloadError):
        decode(encode(np.zeros(1), 100, False).treespec, [slot], False)


def decode_within_bounds(data):
    tracemalloc.start()
    started = time.thread_time()
    with contextlib.suppress(meshkit.PayloadError):
        decode(data, [], allow_pickle=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20
    assert time.thread_time() - started < 5


_SEEDS = [encode(value, 1 << 20, False).treespec[:400] for value in samples.plain_values() + samples.numpy_values()]
_SEEDS += [
    bytes(encode([value] * 40, 1 << 20, False).treespec) for value in samples.plain_values() if len(repr(value)) < 99
]
words = st.sampled_from([*standard.BY_NAME, "|O", "<f8", "|V999999999", "<U99999999", "fields", "subarray", "samples"])
hostile_trees = st.recursive(
    words | st.sampled_from([0, 1, -1, 2**31, 2**62, None, b"", b"12345678", 1.5]),
    lambda inner: st.builds(
        lambda head, rest: [*head, *rest],
        st.sampled_from([[], *([msgpack.ExtType(int(node), b"")] for node in NodeType if node > 1)])
        | st.sampled_from([[msgpack.ExtType(int(NodeType.STANDARD), b""), name] for name in standard.BY_NAME]),
        st.lists(inner, max_size=4),
    ),
    max_leaves=12,
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("examples", [400, *heavy(1500)])
def test_the_decoder_survives_damaged_and_invented_treespecs(examples):
    samples.torch_values()  # or a tensor's node would be charged with the import of torch
    patches = st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=4)), max_size=3)

    @given(st.sampled_from(_SEEDS), patches, hostile_trees)
    @settings(max_examples=examples)
    def check(seed, damage, tree):
        damaged = bytearray(seed)
        for position, patch in damage:
            damaged[position % len(seed) : position % len(seed) + len(patch)] = patch
        decode_within_bounds(bytes(damaged))
        decode_within_bounds(msgpack.packb(tree) + b"\0")

    check()


HUGE_RANGE = [msgpack.ExtType(int(NodeType.STANDARD), b""), "range", 0, 10**9, 1]
EMPTY_ARRAY = [msgpack.ExtType(int(NodeType.OBJECT_ARRAY), b""), "|O", [0], []]


@pytest.mark.parametrize(
    "data",
    [
        treespec(NodeType.OBJECT_ARRAY, "|O", HUGE_RANGE, []),
        treespec(NodeType.MASKED_ARRAY, EMPTY_ARRAY, HUGE_RANGE, 0),
        treespec(NodeType.MASKED_ARRAY, EMPTY_ARRAY, False, HUGE_RANGE),
        treespec(NodeType.NUMPY_DTYPE, ["subarray", "<f8", HUGE_RANGE]),
        treespec(NodeType.STANDARD, "memoryview", 10**10, "B", [1]),
        treespec(NodeType.OBJECT_ARRAY, "|O", [1], [HUGE_RANGE]),
        b"\xdd\xff\xff\xff\xff\0",
        b"\x91" * 100_000,
        treespec(NodeType.ARRAYS, "<f8", [[msgpack.ExtType(int(NodeType.TUPLE), b""), [10**9]]], b""),
        treespec(NodeType.ROWS, True, HUGE_RANGE, HUGE_RANGE),
        treespec(NodeType.RAGGED, True, b"\xff", HUGE_RANGE),
        treespec(NodeType.REPEATS, 1, bytes(1000), [[1, 2]]),
    ],
    ids=range(12),
)
def test_a_short_treespec_cannot_ask_for_much_memory(data):
    decode_within_bounds(data)


def doubled(levels):
    value = [1]
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: doubled(60),
        lambda: [[[[1.5] * 200] * 200] * 200] * 200,
        lambda: [b"x" * 10**6] * 1000,
        lambda: [10**100_000] * 10_000,
        lambda: [{"key": b"x" * 4000}] * 10**5,
        lambda: [np.zeros(100)] * 10**5,
        lambda: np.broadcast_to(None, 1 << 40),
        lambda: ["x" * (50 << 20)] * 2,
        lambda: memoryview(bytes(50 << 20)),
    ],
    ids=range(9),
)
def test_the_memory_before_a_refusal_is_bounded_by_the_limit(make):
    value = make()
    tracemalloc.start()
    with pytest.raises(meshkit.PayloadError, match="max_payload_size"):
        encode(value, 1 << 16, allow_pickle=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize("count", [3, 20, 5000])
@pytest.mark.parametrize("wrap", [lambda text: text, lambda text: {"label": text}, lambda text: {text: 1}])
def test_a_repeated_string_costs_about_what_it_costs_pickle(wrap, count):
    labels = [f"{number:0300}" for number in range(count)]
    value = [wrap(label) for label in labels * (40_000 // count)]
    assert encode(value, 1 << 30, False).nbytes < 2 * len(pickle.dumps(value))
    assert round_trip(value) == value


def test_a_wide_cycle_is_refused_before_it_fans_out_and_pickle_takes_it():
    loop = []
    loop += [loop] * 200
    with pytest.raises(meshkit.PayloadError, match=r"contains itself.*allow_pickle"):
        round_trip(loop)
    got = round_trip(loop, allow_pickle=True)
    assert got[199] is got
    got = round_trip(doubled(60), allow_pickle=True, max_payload_size="64KiB")
    assert got[0] is got[1]


def test_a_refusal_in_a_long_list_has_its_path():
    rows = [{"id": number, "tags": (number, None)} for number in range(100)]
    rows[77]["tags"] = (77, (n for n in "ab"))
    for allow_pickle, words in [(False, "it is a generator"), (True, "even pickle")]:
        with pytest.raises(meshkit.PayloadError, match=rf"value\[77\]\['tags'\]\[1\]: {words}"):
            round_trip(rows, allow_pickle=allow_pickle)


def test_a_tensors_attributes_arrive_or_are_refused_but_are_not_reduced():
    import torch

    for tensor in (torch.ones(2), torch.ones(()), torch.nn.Parameter(torch.ones(2))):
        tensor.is_sharded = True
        assert round_trip(tensor).is_sharded
        assert round_trip(samples.Opaque(tensor), allow_pickle=True).secret.is_sharded
        tensor.loader = print
        with pytest.raises(meshkit.PayloadError, match=r"value.loader: .*detach"):
            round_trip(tensor)
        with meshkit.connect() as alone:
            assert vars(alone.all_reduce(tensor)) == {}


def test_classes_of_one_factory_are_told_apart():
    def make(limit):
        @dataclasses.dataclass
        class Rule:
            score: float

            def passes(self):
                return self.score > limit

        return Rule

    rules = [make(0.5)(0.7), make(0.9)(0.7)]
    assert round_trip(rules) == rules


def test_a_slot_that_hides_another_keeps_its_value():
    base = dataclasses.make_dataclass("Base", ["size"], slots=True)
    value = type("Derived", (base,), {"__slots__": ("size",)})(3)
    assert [got.size for got in (round_trip(value), *round_trip([value] * 40))] == [3] * 41
