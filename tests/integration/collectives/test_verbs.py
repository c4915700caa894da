"""What each verb returns, over every transport and around every boundary."""

import collections
import functools
import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshkit

import samples
from harness import heavy, transports
from samples import assert_same

LINKS = {"auto": "shm", "tcp": "tcp", "relay": "relay"}
# Each transport with the usual sizes and with tiny ones. The heavy target has all other combinations.
QUICK = {(1, "auto", False), (1, "auto", True), (3, "auto", True), (3, "tcp", True)}
QUICK |= {(2, transport, False) for transport in LINKS}


@pytest.mark.parametrize(
    ("size", "transport", "tiny"),
    [
        pytest.param(size, transport, tiny, marks=[] if (size, transport, tiny) in QUICK else [pytest.mark.heavy])
        for size in (1, 2, 3, 5, 8)
        for transport in LINKS
        for tiny in (False, True)
    ],
)
def test_every_value_through_every_verb(pool, size, transport, tiny):
    def check(group):
        rank, last = group.rank(), size - 1

        def values(seed):
            return [
                samples.plain_values(seed),
                samples.numpy_values(seed),
                samples.torch_values(seed) if size < 4 else [],
            ]

        everyone = [values(seed) for seed in range(size)]
        mine = everyone[rank]
        assert_same(group.mesh_reduce("all", mine, lambda gathered: gathered), everyone)
        assert_same(group.broadcast(mine, root=last), everyone[last])
        assert_same(group.gather(mine[1], root=last), [v[1] for v in everyone] if rank == last else None)
        assert_same(group.scatter([v[1] for v in everyone] if rank == 0 else None), mine[1])

        def small_values(seed):
            return [1.5, None, "text", (seed, np.float32(2)), np.arange(seed), b"x" * (5000 if tiny else 70_000)]

        for index, value in enumerate(small_values(rank)):
            assert_same(group.all_gather(value)[rank], value)
            assert_same(group.all_to_all([(to, value) for to in range(size)])[rank], (rank, value))
            assert_same(group.broadcast(value if rank == 0 else None), small_values(0)[index])
        assert group.all_to_all([(rank, to) for to in range(size)]) == [(source, rank) for source in range(size)]
        assert group.rendezvous("bytes", bytes([rank]) * rank) == [bytes([r]) * r for r in range(size)]
        group.barrier()

        if rank % 2 == 0:
            group.send(mine[1], (rank + 1) % size) if size == 1 or rank != last else None
        if rank % 2 or size == 1:
            assert_same(group.recv((rank - 1) % size), everyone[rank - 1][1])

        ramp = np.arange(3001 if tiny else 700_001, dtype=np.float64)
        total = size * (size + 1) // 2
        assert_same(
            group.mesh_reduce("sum", {"a": ramp * (rank + 1), "n": 1}, meshkit.SUM), {"a": ramp * total, "n": size}
        )
        assert_same(group.all_reduce_(ramp * (rank + 1), op="max"), ramp * size)
        assert_same(group.broadcast_(ramp + rank, root=last), ramp + last)
        assert_same(group.reduce(ramp * (rank + 1), root=last), ramp * total if rank == last else None)
        assert_same(group.reduce_scatter(ramp * (rank + 1)), np.array_split(ramp * total, size)[rank])
        shards = np.array_split(ramp, size)
        assert_same(group.mesh_reduce("join", shards[rank], meshkit.CONCAT), ramp)
        assert_same(group.gather_rows(ramp[rank::size], np.arange(len(ramp))[rank::size], total=len(ramp)), ramp)
        return transports(group) if size > 1 else {LINKS[transport]}

    assert pool.run(size, check, transport=transport, tiny=tiny) == [{LINKS[transport]}] * size


REFERENCES = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "prod": np.prod}
DTYPES = ["?", "i1", "u2", "i4", "i8", "f2", "f4", "f8", ">f4", "c8", "c16"]
# With tiny sizes, the boundaries lie at multiples of 64 bytes.
near_a_boundary = st.builds(lambda n, off: max(0, 8 * n + off), st.integers(0, 70), st.integers(-1, 1))
shapes = st.tuples(near_a_boundary) | st.tuples(st.integers(0, 20), st.integers(0, 9), st.integers(1, 3))
leaves = st.tuples(st.sampled_from(DTYPES), shapes)


def make_leaf(dtype, shape, rank, index):
    """Its sums and products are exact in any order. Every other one is strided, on every other rank."""
    numbers = np.random.default_rng([rank, index]).integers(-1, 3, shape).astype(dtype)
    if (rank + index) % 2:
        spaced = np.zeros((*shape[::-1], 2), dtype)[..., 0].T
        spaced[...] = numbers
        return spaced
    return numbers


def reference(op, parts):
    stack = np.stack(parts)
    dtype = parts[0].dtype
    if op == "mean":
        result = stack.sum(0, dtype=np.result_type(dtype, np.float32) if dtype.kind in "fc" else float) / len(parts)
        return result.astype(dtype if dtype.kind in "fc" else float)
    return REFERENCES[op](stack, axis=0).astype("i8" if dtype.kind == "b" and op in ("sum", "prod") else dtype)


def holds_the_result(parts, op):
    if parts[0].dtype.kind not in "iu" or op not in ("sum", "prod"):
        return True
    return (REFERENCES[op](np.stack(parts).astype(object), axis=0) == reference(op, parts).astype(object)).all()


@pytest.mark.parametrize(
    ("size", "form"),
    [
        *((size, "plain") for size in (1, 2)),
        (3, "flows"),
        *heavy(*((size, "plain") for size in range(3, 10)), (2, "flows"), (5, "flows")),
        *heavy((2, "portable"), (5, "portable")),
    ],
)
@given(st.lists(leaves, min_size=1, max_size=4), st.sampled_from(list(REFERENCES)), st.integers(0, 8))
@settings(max_examples=30)
def test_reductions_match_numpy(pool, size, form, layout, op, root):
    check = random_program(size, layout, op, root)
    pool.run(size, check, reuse=True, tiny=form, transport="tcp" if form == "flows" else "auto")


def random_program(size, layout, op, root):
    """Returns a function that takes a group through every verb, and compares each result with NumPy's."""
    root %= size
    if op in ("min", "max"):
        layout = [("f4" if dtype.startswith("c") else dtype, shape) for dtype, shape in layout]

    def check(group):
        def same(got, wanted):  # a product's zero may have either sign, depending on the order
            assert_same(
                [(a + False).astype(a.dtype) if a.dtype.kind in "fc" else a for a in got],
                [(a + False).astype(a.dtype) if a.dtype.kind in "fc" else a for a in wanted],
            )

        rank = group.rank()
        everyone = [[make_leaf(*leaf, r, i) for i, leaf in enumerate(layout)] for r in range(size)]
        mine = [make_leaf(*leaf, rank, i) for i, leaf in enumerate(layout)]
        wanted = [reference(op, parts) for parts in zip(*everyone, strict=True)]
        if not all(map(holds_the_result, zip(*everyone, strict=True), [op] * len(layout))):
            with pytest.raises(meshkit.PayloadError, match="cannot hold"):
                group.all_reduce(mine, op=op)
            return
        same(group.all_reduce(mine, op=op), wanted)
        same(group.reduce_scatter(mine, op=op), [np.array_split(array, size)[rank] for array in wanted])
        on_root = group.reduce(mine, op=op, root=root)
        same(on_root, wanted) if rank == root else assert_same(on_root, None)
        assert_same(group.all_gather(mine), everyone)
        assert_same(group.gather(mine, root=root), everyone if rank == root else None)
        assert_same(group.broadcast(mine, root=root), everyone[root])
        assert_same(group.scatter(everyone, root=root), mine)
        assert_same(group.all_to_all([mine] * size), everyone)
        assert_same(mine, everyone[rank])
        fits = [i for i, array in enumerate(mine) if array.dtype == wanted[i].dtype]
        same(group.all_reduce_([mine[i] for i in fits], op=op), [wanted[i] for i in fits])
        fresh = [make_leaf(*leaf, rank, i) for i, leaf in enumerate(layout)]
        assert_same(group.broadcast_(fresh, root=root), everyone[root])

    return check


@pytest.mark.parametrize(("transport", "form"), [("tcp", "flows"), ("auto", "portable")])
def test_values_and_messages_on_several_flows_and_on_portable_memory(pool, transport, form):
    def check(group):
        peer = 1 - group.rank()
        for seed in range(3):
            values = [[samples.plain_values(seed + rank), np.arange(9999) + rank] for rank in range(2)]
            assert_same(group.all_gather(values[group.rank()]), values)
            # More than a socket holds of them, while nobody reads.
            sent = [group.isend(number, peer) for number in range(500)]
            assert [group.recv(peer) for _ in sent] == list(range(500))
        link = group._communicator.scope.channel.senders[peer]
        return len(link.flows) if form == "flows" else type(link).__name__

    assert pool.run(2, check, tiny=form, transport=transport) == [3 if form == "flows" else "PortableSendLink"] * 2


@pytest.mark.parametrize("size", [2, 5])
def test_rooted_verbs_from_every_root(pool, size):
    def check(group):
        rank = group.rank()
        for root in range(size):
            for length in (1, 1000):
                mine = np.full(length, rank + 1.0)
                assert group.broadcast(mine, root=root).tolist() == [root + 1] * length
                total = group.reduce(mine, root=root)
                assert total.tolist() == [size * (size + 1) / 2] * length if rank == root else total is None
                assert group.broadcast_(mine, root=root).tolist() == [root + 1] * length

    pool.run(size, check, tiny=True)


@pytest.mark.parametrize("length", [5, 3000, 400_000, *heavy(3_000_000)])
def test_reductions_have_the_same_bits_on_every_rank_and_run(pool, length):
    def digest(group):
        noise = np.random.default_rng(group.rank()).standard_normal(length, np.float32)
        results = [group.all_reduce(noise), group.all_reduce(noise.astype("f2"), op="mean"), group.all_reduce_(noise)]
        return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()

    assert len({*pool.run(5, digest), *pool.run(5, digest), *pool.run(5, digest)}) == 1


@pytest.mark.parametrize("length", [0, 3, 1000])
def test_tensors_of_every_dtype(pool, length):
    def check(group):
        import torch

        rank = group.rank()
        names = "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 complex64 complex128"
        names += " uint16 uint32 float8_e4m3fn float8_e5m2"
        for dtype in [getattr(torch, name) for name in names.split()]:

            def make(factor, dtype=dtype):
                return ((torch.arange(2 * length) % 2).reshape(2, length) * factor).to(dtype).T

            assert_same(group.all_reduce(make(rank + 1)), make(6))
            assert_same(group.reduce_scatter(make(rank + 1)), make(6).tensor_split(3)[rank])
            assert_same(group.mesh_reduce("join", make(rank), torch.cat), torch.cat([make(r) for r in range(3)]))
            target = make(rank + 1)
            assert group.all_reduce_(target) is target
            assert_same(target, make(6))
            assert_same(group.broadcast_(make(rank), root=2), make(2))
        flags = torch.arange(length) % 3 >= rank
        assert_same(group.all_reduce(flags), torch.arange(length) % 3 + 1)
        assert_same(group.all_reduce(flags.long(), op="mean"), (torch.arange(length) % 3 + 1).double() / 3)
        assert_same(group.all_reduce_(flags, op="min"), torch.arange(length) % 3 == 2)
        weight, conjugate = torch.nn.Parameter(torch.full([length], rank + 1.0)), torch.full([length], 1j).conj()
        assert_same(group.all_reduce({"w": weight})["w"].detach(), torch.full([length], 6.0))
        group.all_reduce_({"w": weight, "c": conjugate}, op=meshkit.MEAN)
        assert (weight.tolist(), conjugate.tolist()) == ([2.0] * length, [-1j] * length)

    pool.run(3, check, tiny=True)


@pytest.mark.parametrize("length", [1, 5000])
def test_short_floats_accumulate_in_float32(pool, length):
    def check(group):
        import torch

        # Added one at a time in their own precision, the ones would vanish.
        first = group.rank() == 0
        assert group.all_reduce_(np.full(length, 2048 if first else 1, "f2")).tolist() == [2050] * length
        assert group.all_reduce(torch.full([length], 256 if first else 1).bfloat16()).tolist() == [258] * length
        assert group.all_reduce(np.full(length, 60000, "f2"), op="mean").tolist() == [60000] * length

    pool.run(3, check, tiny=True)


def test_scalars_promote_and_containers_match_by_key(pool):
    def check(group):
        import torch

        rank = group.rank()
        for parts, op, wanted in [
            ([0, np.float32(1), np.float32(2)], "sum", np.float32(3)),
            ([0, torch.tensor(1.5), torch.tensor(2.0)], "sum", torch.tensor(3.5)),
            ([0.5, np.int32(1), np.array(2, "i2")], "sum", np.array(3.5)),
            ([300, np.int8(1), np.int8(1)], "sum", np.int64(302)),
            ([-1, torch.tensor(1, dtype=torch.uint8), 0], "max", torch.tensor(1)),
            ([-1, np.uint64(2**63), 0], "max", np.uint64(2**63)),
            ([1001, torch.zeros((), dtype=torch.bfloat16), 0], "sum", torch.tensor(1001.0, dtype=torch.float64)),
            ([0.1, np.float32(0), 0], "sum", np.float64(0.1)),
            ([np.int64(-1), np.uint64(2**62 + 2), 0], "sum", np.int64(2**62 + 1)),
            ([2**60 + 1, 0.5, 0], "max", 2**60 + 1),
            ([True, True, False], "sum", 2),
            ([np.True_, True, np.True_], "sum", np.int64(3)),
            ([True, False, True], "min", False),
            ([1, 2, 4], "mean", 7 / 3),
            ([10**30, 1, 1], "sum", 10**30 + 2),
            ([1.0, float("nan"), 0.0], "min", float("nan")),
            ([1, 2.5, 3], "max", 3.0),
            ([2, 3, 1j], "prod", 6j),
            ([None] * 3, "sum", None),
            ([samples.Point(1, [2, np.ones(2)])] * 3, "sum", samples.Point(3, [6, np.full(2, 3.0)])),
            ([samples.Frozen(2)] * 3, "prod", samples.Frozen(8)),
            ([collections.Counter(word) for word in ("aab", "", "bc")], "sum", collections.Counter("aabbc")),
        ]:
            assert_same(group.all_reduce(parts[rank], op=op), wanted)
            assert_same(getattr(meshkit, op.upper())(parts), wanted)
        pairs = [("a", np.full(900, 1.0)), ("b", np.full(900, 10.0))]
        shuffled = dict(pairs[:: -1 if rank else 1])
        wanted = {key: array * 3 for key, array in pairs}
        assert_same(group.all_reduce(shuffled), wanted)
        assert_same(dict(sorted(group.all_reduce_(shuffled).items())), wanted)
        assert group.mesh_reduce("own meaning", np.array([rank, 10]), np.mean) == 5.5
        assert group.mesh_reduce("keyword", rank, reduce_fn=sum) == 3

    pool.run(3, check, tiny=True)


@pytest.mark.parametrize("fn", [np.concatenate, meshkit.CONCAT, lambda parts: np.concatenate(parts)])
@pytest.mark.parametrize("width", [1, 64])
def test_ragged_shards_give_exactly_their_rows(pool, fn, width):
    shards = [np.full((rows, width), rows, "i4") for rows in (0, 3, 1000)]
    for joined in pool.run(3, lambda group: group.mesh_reduce("ragged", shards[group.rank()], fn)):
        assert_same(joined, np.concatenate(shards))


def test_np_concatenate_keeps_its_own_meaning(pool):
    def check(group):
        big = np.ones(50_000, "f4")
        for parts in ([big, big.astype("i8")], [big, np.array([])], [big, [1.0]], [big.astype(">f4")] * 2):
            assert_same(group.mesh_reduce("", parts[group.rank()], np.concatenate), np.concatenate(parts))
        with pytest.raises(ValueError, match="dimension"):
            group.mesh_reduce("", big.reshape(-1, group.rank() + 1), np.concatenate)
        # The function never travels, so the ranks' may differ.
        return len(group.mesh_reduce("", big, [np.concatenate, list][group.rank()]))

    assert pool.run(2, check) == [100_000, 2]


@pytest.mark.parametrize("rows", [2, 20_000])
def test_concat_joins_leaf_by_leaf_and_ignores_empty_shards(pool, rows):
    def check(group):
        import torch

        def shard(start, count):
            ids = np.arange(start, start + count, dtype="i4")
            return {"ids": ids, "pair": (torch.from_numpy(ids).bfloat16()[:, None], ids.tolist()), "unused": None}

        for nothing in ([], {}, {"ids": np.array([]), "pair": (torch.empty(0), []), "unused": None}):
            mine = [nothing, shard(0, rows), shard(rows, 1)][group.rank()]
            assert_same(group.mesh_reduce("", mine, meshkit.CONCAT), shard(0, rows + 1))
        words = np.array(["x" * (group.rank() + 1)] * rows)
        assert group.mesh_reduce("", words, meshkit.CONCAT)[::rows].tolist() == ["x", "xx", "xxx"]
        assert group.mesh_reduce("", np.empty((0, 2) if group.rank() else 0), meshkit.CONCAT).shape == (0, 2)

    pool.run(3, check)


def test_gather_rows_orders_and_drops_the_samplers_padding(pool):
    def check(group):
        import torch
        from torch.utils.data import DistributedSampler

        index = list(DistributedSampler(range(10), 3, group.rank(), seed=1))
        rows = {"square": torch.tensor(index) ** 2, "name": [f"row {i}" for i in index]}
        wanted = {"square": torch.arange(10) ** 2, "name": [f"row {i}" for i in range(10)]}
        assert_same(group.gather_rows(rows, torch.tensor(index), total=10), wanted)
        assert group.gather_rows(*[([], []), (["b"], [70]), (["a"], [5])][group.rank()]) == ["a", "b"]
        assert group.gather_rows([], [], total=0) == []
        with pytest.raises(meshkit.MismatchError, match="2 of 12 rows came from no rank, starting with rows 10, 11"):
            group.gather_rows(rows, index, total=12)
        with pytest.raises(meshkit.MismatchError, match="index 9 is outside the 9 rows"):
            group.gather_rows(rows, index, total=9)
        with pytest.raises(meshkit.PayloadError, match=r"rank 1: value\['square'\] has 4 rows, and index has 3"):
            group.gather_rows(rows, index[: 3 if group.rank() == 1 else 4])

    pool.run(3, check)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("length", [3, 300_000])
def test_a_function_that_changes_its_arguments_harms_nothing(pool, size, length):
    def check(group):
        import torch

        def make():
            return {"array": np.ones(length), "tensor": torch.ones(length), "bytes": bytearray(length), "list": [1]}

        def vandal(values):
            for value in values:
                value["array"][:], value["tensor"][:], value["bytes"][0] = 7, 7, 7
                value["list"].clear()
            return values

        data = make()
        data["array"].flags.writeable = False
        first = group.mesh_reduce("", data, vandal)
        assert_same(data, make())
        assert_same(group.mesh_reduce("", data, list), [make()] * size)
        assert all((value["array"] == 7).all() for value in first)
        total = group.mesh_reduce("", data["array"], functools.partial(functools.reduce, np.ndarray.__iadd__))
        assert (total[0], data["array"][0]) == (size, 1)

    pool.run(size, check)


def test_subgroups_and_replicas_need_only_their_members(pool):
    def check(group):
        rank = group.rank()
        half = group.new_group(range(rank % 2, 5, 2))
        assert (half.rank(), half.world_size(), half.local_world_size()) == (rank // 2, 3 - rank % 2, 3 - rank % 2)
        assert half.broadcast(rank, root=1) == 2 + rank % 2
        twin = group.new_group(range(rank % 2, 5, 2))
        assert twin.all_gather(rank) == half.all_gather(rank) == list(range(rank % 2, 5, 2))
        if rank in (0, 4):
            assert half.new_group([2, 0]).all_gather(rank) == [0, 4]
        for _ in range(2):
            if rank in (1, 4):
                assert group.rendezvous("two", str(rank), replicas=[4, 1]) == [b"1", b"4"]
        assert group.new_group([rank]).all_reduce(rank) == rank
        for ranks, words in (([(rank + 1) % 5], "only members"), ([rank, rank], "different"), ([rank, 5], "0 to 4")):
            with pytest.raises(meshkit.ConfigError, match=words):
                group.new_group(ranks)
        assert group.rendezvous(None, replicas=range(5)) == [b""] * 5

    pool.run(5, check)


@pytest.mark.parametrize("transport", LINKS)
def test_messages_match_by_source_and_tag_apart_from_collectives(pool, transport):
    def check(group):
        rank, other = group.rank(), 1 - group.rank()
        for number in range(3):
            group.send((rank, number), other, tag="a")
        group.send("first", other, tag="b")
        assert group.all_reduce(1) == 2
        assert group.recv(other, tag="b") == "first"
        assert [group.recv(other, tag="a") for _ in range(3)] == [(other, n) for n in range(3)]
        if rank:
            group.send(np.arange(2_000_000), 0, tag="large")
            with pytest.raises(meshkit.PayloadError, match="allow_pickle"):
                group.send(object(), 0)
        else:
            with pytest.raises(meshkit.PayloadError, match=r"send.*failed on rank 1"):
                group.recv(1)
            assert_same(group.recv(1, tag="large"), np.arange(2_000_000))
        with pytest.raises(meshkit.ConfigError, match="wait for ever"):
            group.recv(rank)
        group.barrier()

    pool.run(2, check, transport=transport)


def test_async_calls_run_in_order_and_blocking_calls_wait_for_them(pool):
    def check(group):
        array = np.full(400_000, group.rank() + 1.0)
        futures = [group.all_reduce_(array, async_op=True) for _ in range(3)]
        futures.append(group.broadcast_(array, root=1, async_op=True))
        assert not futures[-1].cancel()
        assert [part[-1] for part in group.all_gather(array)] == [12.0, 12.0]
        assert all(future.result(0) is array for future in futures)
        failure = group.all_reduce_(np.ones(group.rank() + 1), async_op=True).exception()
        assert isinstance(failure, meshkit.MismatchError)
        assert "test_verbs.py" in str(group.all_reduce_(array, tag=str(group.rank()), async_op=True).exception())

    pool.run(2, check)
