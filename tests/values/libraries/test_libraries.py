"""pandas, pyarrow, SciPy and JAX, each against its own test of equality."""

import contextlib
import dataclasses
import datetime
import decimal
import pickle
import random
import time
import tracemalloc
import warnings

import numpy as np
import pytest

import meshkit
from meshkit.values.blocks import Placeholder
from meshkit.values.codec.decode import decode
from meshkit.values.codec.encode import encode

pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
sparse, jax = pytest.importorskip("scipy.sparse"), pytest.importorskip("jax")
jnp = jax.numpy


def round_trip(value, **options):
    with meshkit.connect(**options) as alone:
        return alone.all_gather(value)[0]


def pandas_arrays():
    times = pd.date_range("2024-10-26 23:00", periods=4, freq="h", tz="Europe/Paris")
    return [
        np.arange(4, dtype="f2"),
        np.array(["a", None, "c", "d"], object),
        np.array([[1], (2,), {"a": 3}, decimal.Decimal(4)], object),
        np.array([datetime.datetime(2020, 1, day) for day in range(1, 5)], object),
        np.array([pd.Timestamp(0), pd.NA, pd.NaT, pd.Timedelta(1)], object),
        np.array([1, 2, "NaT", 4], "M8[s]"),
        np.array([1, 2, "NaT", 4], "m8[ms]"),
        pd.Categorical(["b", None, "a", "b"], ["b", "unused", "a"], ordered=True),
        pd.cut(np.arange(4), 2),
        pd.Categorical.from_codes([0, 1, 1, 0], pd.RangeIndex(2)),
        *(pd.array([1, None, 0, 1], dtype) for dtype in ("UInt64", "Int8", "Float32", "boolean", "int32[pyarrow]")),
        *(pd.array(["a", None, "", "é"], dtype) for dtype in ("str", "string[python]", "string[pyarrow]")),
        pd.array(["a", None, "", "é"], pd.StringDtype("python", np.nan)),
        pd.array([[1], None, [], [2, 3]], pd.ArrowDtype(pa.list_(pa.int8()))),
        times.array,
        times.tz_convert(datetime.timezone(datetime.timedelta(hours=3))).as_unit("ms").array,
        pd.period_range("2020", periods=4, freq="Q-MAR").array,
        pd.arrays.IntervalArray.from_breaks(pd.date_range("2020", periods=5, tz="UTC"), "left"),
        pd.arrays.SparseArray([0, 1.5, 0, np.nan], fill_value=0),
        pd.arrays.SparseArray([0, 1, 1, 0], kind="block"),
    ]


def pandas_indexes():
    return [
        *(pd.Index(values, values.dtype, name="own") for values in pandas_arrays()[1:-2]),
        pd.RangeIndex(10, 2, -2, name=("a", 1)),
        pd.date_range("2020", periods=4, freq="2B", tz="UTC"),
        pd.date_range("2020", periods=4, freq="MS"),
        pd.timedelta_range(0, periods=4, freq="90s"),
        pd.MultiIndex.from_product([["q1", None], pd.date_range("2020", periods=2)], names=["query", None]),
        pd.Index([(1, 2), (3,), (), (4,)], tupleize_cols=False),
    ]


def frames():
    whole = pd.DataFrame({n: pd.Series(values, dtype=values.dtype) for n, values in enumerate(pandas_arrays())})
    whole.attrs["split"], whole.flags.allows_duplicate_labels = {"name": "dev"}, False
    square = [pd.DataFrame(np.eye(4), index, index) for index in pandas_indexes()]
    twice = pd.DataFrame([[1, "a"]], columns=["x", "x"])
    return [
        whole,
        whole.iloc[:0],
        whole.iloc[::-2],
        whole.rename(columns=str),
        pd.DataFrame(),
        whole[[]],
        twice,
        *square,
    ]


def arrow_values():
    table = pa.table(
        {
            "id": pa.chunked_array([[1, None], [3]]),
            "label": pa.array(["a", "b", "a"]).dictionary_encode(),
            "nested": [{"a": [1.5]}, None, {"a": []}],
            "time": pa.array([1, 2, 3], pa.timestamp("ms", "UTC")),
        },
        metadata={"split": "dev"},
    )
    batch = table.combine_chunks().to_batches()[0]
    return [
        table,
        table[1:],
        table[:0],
        batch,
        table["id"],
        pa.chunked_array([], pa.int8()),
        batch[2][1:],
        batch[2][0],
        table.schema,
    ]


def sparse_values():
    dense = np.triu(np.arange(16, dtype="f4").reshape(4, 4))
    formats = ("csr", "csc", "bsr", "coo", "dia", "lil", "dok")
    twice = sparse.coo_array(([1, 2, 0], ([0, 0, 1], [1, 1, 1])), shape=(2, 3))
    made = [getattr(sparse, f"{name}_{sort}")(dense) for name in formats for sort in ("array", "matrix")]
    return [*made, twice, sparse.csr_array((0, 3)), sparse.coo_array(dense[0]), sparse.csr_array(dense[0])]


def jax_values():
    return [jnp.arange(6).reshape(2, 3), jnp.ones(2, jnp.bfloat16), jnp.asarray(1.5), jnp.full(2, 3), jnp.float32(2)]


def test_frames_series_and_indexes_arrive_exactly():
    for frame in frames():
        got = round_trip(frame)
        pd.testing.assert_frame_equal(got, frame, check_exact=True, check_index_type=True, check_column_type=True)
        assert got.attrs == frame.attrs
    for _, series in frames()[0].items():
        pd.testing.assert_series_equal(round_trip(series), series, check_exact=True)
        pd.testing.assert_extension_array_equal(round_trip(series.array), series.array)
        assert list(map(repr, round_trip(list(series)))) == list(map(repr, series))
    for index in pandas_indexes():
        pd.testing.assert_index_equal(got := round_trip(index), index, exact=True)
        assert getattr(got, "freq", None) == getattr(index, "freq", None)
    assert round_trip(rows := list(frames()[-1].itertuples())) == rows


def test_what_a_frame_cannot_carry_is_refused_with_its_column():
    with pytest.raises(
        meshkit.PayloadError, match=r"value\['out'\]\['model'\].flat\[1\]: it is an object.*allow_pickle"
    ):
        round_trip({"out": pd.DataFrame({"model": [1, object()]})})
    with pytest.raises(meshkit.PayloadError, match="frequency"):
        round_trip(pd.date_range("2020", periods=3, freq=pd.DateOffset(months=1, days=1)))
    with meshkit.connect() as alone, pytest.raises(meshkit.PayloadError, match=r"value\[0\]: a DataFrame cannot be"):
        alone.all_reduce([pd.DataFrame({"a": [1]})])


def test_arrow_values_arrive_exactly():
    for value in arrow_values():
        got = round_trip(value)
        assert (type(got), got) == (type(value), value)
        assert not hasattr(value, "schema") or got.schema.equals(value.schema, check_metadata=True)


def test_sparse_arrays_arrive_exactly():
    for value in sparse_values():
        got = round_trip(value)
        assert (type(got), got.dtype, got.nnz, got.toarray().tolist()) == (
            type(value),
            value.dtype,
            value.nnz,
            value.toarray().tolist(),
        )


def test_jax_arrays_arrive_exactly():
    for value in jax_values():
        assert repr(round_trip(value)) == repr(pickle.loads(pickle.dumps(value)))
    assert (round_trip(keys := jax.random.split(jax.random.key(3))) == keys).all()
    with pytest.raises(meshkit.PayloadError, match="outside jit"):
        jax.jit(round_trip)(1.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Grads:
    w: object
    heads: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Layer:
    """Its constructor copies, so it must not be given an array that is still to be filled."""

    def __init__(self, w, width):
        self.w, self.width = jnp.array(w), width

    def tree_flatten(self):
        return [self.w], self.width

    @classmethod
    def tree_unflatten(cls, width, children):
        return cls(*children, width)


def test_registered_classes_are_taken_apart_by_their_registry():
    assert (round_trip(Layer([1, 2], 8)).w.tolist(), round_trip([Grads(1, 8)] * 40)) == ([1, 2], [Grads(1, 8)] * 40)
    total = meshkit.SUM([{"a": Layer([1, 2], 8), "b": Grads(np.ones(1), 8)}] * 2)
    assert (total["a"].w.tolist(), total["a"].width, total["b"]) == ([2, 4], 8, Grads(2, 8))
    assert meshkit.CONCAT([Layer([1], 8), Layer([2], 8)]).w.tolist() == [1, 2]
    with pytest.raises(meshkit.MismatchError, match=r"(?s)rank 0: its static fields are \(8,\).*rank 1: .*\(4,\)"):
        meshkit.SUM([Grads(1, 8), Grads(1, 4)])


def test_rows_that_arrow_cannot_reorder_are_refused_with_their_path():
    words = pa.array([f"word {number}" for number in range(200)])
    halves = [
        half.dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string())) for half in (words[:100], words[100:])
    ]
    with meshkit.connect() as alone, pytest.raises(meshkit.PayloadError, match=r"rows of value\['w'\].*Cast"):
        alone.gather_rows({"w": pa.chunked_array(halves)}, np.arange(200)[::-1])


def test_tables_join_as_their_library_joins_them():
    whole = frames()[0].iloc[:, :-2]
    whole.flags.allows_duplicate_labels = True
    pd.testing.assert_frame_equal(meshkit.CONCAT([whole[:1], pd.DataFrame(), whole.iloc[1:, ::-1]]), whole)
    labels = pd.DataFrame({"label": ["dog", "cat", "ant"]})
    shards = [labels[:1].astype("category"), labels[1:].astype("category")]
    pd.testing.assert_frame_equal(meshkit.CONCAT(shards), labels.astype("category"))
    with pytest.raises(meshkit.MismatchError, match=r"(?s)'n': int64.*'n': float64.*astype"):
        meshkit.CONCAT([pd.DataFrame({"n": [1]}), pd.DataFrame({"n": [np.nan]})])
    for value in arrow_values()[:5]:
        assert meshkit.CONCAT([value[:1], value[1:]]) == value


@pytest.mark.parametrize("make", [lambda: frames()[:1] + frames()[-6:], arrow_values, sparse_values, jax_values])
def test_the_decoder_survives_damage_to_their_treespecs_and_their_memory(make):
    rng, encoded = random.Random(0), [encode(value, 1 << 30, False) for value in make()]
    for _ in range(400):
        treespec, blocks, *_ = rng.choice(encoded)
        placeholders = [Placeholder(block.spec, index) for index, block in enumerate(blocks)]
        for placeholder, block in zip(placeholders, blocks, strict=True):
            placeholder.receive_buffer()[...] = block.array
        damaged = bytearray(treespec)
        targets = [placeholder.array.reshape(-1).view("u1") for placeholder in placeholders if placeholder.array.size]
        for _ in range(rng.randint(1, 3)):
            target = rng.choice(targets) if targets and rng.random() < 0.5 else damaged
            target[rng.randrange(len(target))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
        tracemalloc.start()
        started = time.thread_time()
        with warnings.catch_warnings(), contextlib.suppress(meshkit.PayloadError):
            warnings.simplefilter("ignore")
            decode(damaged, placeholders, allow_pickle=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (peak < 20 << 20, time.thread_time() - started < 5) == (True, True)
