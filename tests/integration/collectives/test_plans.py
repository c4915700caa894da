"""Calls that follow a plan, against the general path; and the algorithms for several hosts and for 16 bits."""

import collections
import contextlib
import itertools
import time
from unittest import mock

import numpy as np
import pytest

import meshkit
from meshkit.collectives.planner import Planner
from meshkit.core.topology import Topology
from meshkit.values import pytree

from harness import heavy
from samples import Labelled, assert_same

OPS = ["sum", "mean", "min", "max", "prod"]
# Ranks, the transport, and the host that each rank is said to be on.
SETUPS = [(1, "auto", None), (2, "auto", None), (3, "auto", None), (3, "tcp", None), (6, "auto", "abacab")]


def regrouped(group, hosts):
    """The algorithms see several hosts, though the links stay within this one."""
    with mock.patch("meshkit.runtime.communicator.Topology", lambda rank, real: Topology(rank, hosts or real)):
        return group.new_group(range(group.world_size()))


class NoPlans(dict):
    """Says of every verb's call that it has been found to have no plan."""

    def __contains__(self, name):
        return True


def without_plans(group, hosts=None):
    other = regrouped(group, hosts)
    scope = other._communicator.scope
    scope.rounds.plans = NoPlans()
    other._plans = Planner(scope)
    return other


def leaves(rank):
    """Their sums and products are exact in any order."""
    import torch

    ramp = np.arange(1, 7).reshape(3, 2) % 3 + rank % 2
    arrays = [ramp.astype(dtype) for dtype in ("?", "i1", "u4", "i8", "f2", ">f4", "f8", "c8")]
    tensors = [torch.tensor(ramp).to(dtype) for dtype in (torch.int32, torch.float32, torch.bfloat16, torch.bool)]
    odd = [np.asfortranarray(ramp * 1.0), torch.tensor(ramp * 1.0).T, torch.ones(2, requires_grad=True)]
    odd += [torch.ones(2, dtype=torch.cfloat).mul(1j).conj(), np.zeros((0, 2)), np.ones(2, "m8[s]")]
    scalars = [rank + 0.5, rank + 2, 2**62 + rank, 2**63 - rank, float("nan") if rank else 1.0, rank > 0]
    scalars += [np.float32(rank), np.int8(rank), np.array(rank + 1.0), torch.tensor(rank + 1.0), 1 if rank else 1.0]
    return [*arrays, *tensors, *odd, *scalars]


def values(rank):
    import torch

    mixed = {"loss": torch.tensor(rank + 0.5), "n": rank, "hist": np.arange(3) * rank, "f": np.float64(rank)}
    turned = dict(sorted({"a": 1.0, "b": 2.0}.items(), reverse=rank == 1))
    return [*leaves(rank), {"a": rank + 0.5, "b": rank}, {"big": 2**62}, [1.5, rank], mixed, turned, {1: 2.0}, {}]


def outcome(call, *arguments, **keywords):
    try:
        return call(*arguments, **keywords)
    except meshkit.MeshError as error:
        return type(error).__name__, str(error), error.ranks


@pytest.mark.parametrize(("size", "transport", "hosts"), [*SETUPS[:4], *heavy(SETUPS[4])])
def test_a_plan_gives_what_the_general_path_gives(pool, size, transport, hosts):
    def check(group):
        rank, planned, general = group.rank(), regrouped(group, hosts), without_plans(group, hosts)
        for index, value in enumerate(values(rank)):
            calls = [("mesh_reduce", ("", value, list), {}), ("all_to_all", ([value] * size,), {})]
            for op in OPS[index % 2 :: 2] if size > 2 else OPS:
                calls += [("all_reduce", (value,), {"op": op}), ("reduce_scatter", (value,), {"op": op})]
            calls += [("reduce", (value,), {"root": size - 1}), ("mesh_reduce", ("tag", value, meshkit.MEAN), {})]
            for verb, arguments, keywords in calls:
                wanted = outcome(getattr(general, verb), *arguments, **keywords)
                for _ in range(2):
                    assert_same(outcome(getattr(planned, verb), *arguments, **keywords), wanted)
        for verb, keywords in [("broadcast_", {"root": size - 1}), *(("all_reduce_", {"op": op}) for op in OPS)]:
            for first, second, third in zip(leaves(rank), leaves(rank), leaves(rank), strict=True):
                wanted = outcome(getattr(general, verb), first, **keywords)
                assert_same(outcome(getattr(planned, verb), second, **keywords), wanted)
                assert_same(outcome(getattr(planned, verb), third, **keywords), wanted)
        return sum(map(bool, planned._communicator.scope.rounds.plans.values()))

    assert min(pool.run(size, check, transport=transport, tiny=bool(hosts))) > 20


def uneven(rank, length, dtype):
    """Returns numbers of such different sizes that their sum and product depend on the order."""
    dice = np.random.default_rng([rank, length])
    return (dice.normal(size=length) * 2.0 ** dice.integers(-6, 7, length)).astype(dtype)


def verbs_plans(group):
    return [plan for name, plan in group._communicator.scope.rounds.plans.items() if plan and name[0] != "agree"]


@pytest.mark.parametrize(
    ("size", "transport", "hosts", "tiny"),
    [
        (3, "auto", None, True),
        *heavy((4, "tcp", None, False), (4, "tcp", "abab", True), (5, "tcp", "abacb", True), (6, "auto", None, False)),
    ],
)
def test_neither_a_plan_nor_a_container_changes_a_bit_where_the_order_counts(pool, size, transport, hosts, tiny):
    def check(group):
        rank, planned, general = group.rank(), regrouped(group, hosts), without_plans(group, hosts)
        most_plans = 0
        containers = [lambda x: [x], lambda x: (x,), lambda x: {"x": x}, Labelled]
        # On both sides of each size at which the path changes.
        for length in (5, 15, 23, 60, 70, 700) if tiny else (100, 1000, 16_380, 17_000):
            for dtype, op in [("f4", "sum"), ("f2", "mean"), ("f8", "prod")]:
                array, results = uneven(rank, length, dtype), collections.defaultdict(set)
                for own, wrap in itertools.product([planned, general], [lambda x: x, *containers]):
                    for verb in ("all_reduce", "all_reduce_", "reduce_scatter", "reduce"):
                        found = pytree.leaves(getattr(own, verb)(wrap(array.copy()), op=op)).values()
                        results[verb.rstrip("_")] |= {leaf.tobytes() for leaf in found if leaf is not None}
                strided = np.repeat(array, 2)[::2] if rank else array.copy()
                results["all_reduce"].add(planned.all_reduce_(strided, op=op, async_op=True).result().tobytes())
                assert max(map(len, results.values())) == 1, (length, dtype)
                most_plans = max(most_plans, len(verbs_plans(planned)))
        numbers = dict(zip(map(str, range(60 if not tiny else 3)), uneven(rank, 60, "f8").tolist(), strict=False))
        for value in (numbers, numbers["0"], np.float32(numbers["1"])):
            assert_same(planned.all_reduce(value), general.all_reduce(value))
            assert_same(planned.mesh_reduce("", value, meshkit.MEAN), general.mesh_reduce("", value, meshkit.MEAN))
        assert most_plans > 20 and not verbs_plans(general)
        return planned.all_reduce(uneven(rank, 15, "f4"))

    total = pool.run(size, check, transport=transport, tiny=tiny)[0]
    parts = [uneven(rank, 15, "f4") for rank in range(size)]
    np.testing.assert_allclose(total, sum(parts), rtol=1e-4, atol=1e-5)
    assert len({sum(order).tobytes() for order in itertools.permutations(parts)}) > 1


@pytest.mark.parametrize(("size", "transport"), [(2, "auto"), (3, "auto"), (3, "tcp")])
def test_nans_have_the_same_bits_on_all_ranks_whatever_their_layout(pool, size, transport):
    def check(group):
        import torch

        rank, nan = group.rank(), np.copysign(np.nan, (-1) ** group.rank())
        for own, dtype, length in itertools.product([group, without_plans(group)], ["f4", "f8", "c8"], [1, 15, 300]):
            for op in ("sum", "prod") if dtype == "c8" else ("sum", "prod", "min", "max"):
                array = np.full((length, 2 if rank else 1), nan, dtype)[:, 0]
                results = [own.all_reduce(array, op=op), own.all_reduce(nan, op=op), own.all_reduce_(array, op=op)]
                short = torch.full((length, 2 if rank else 1), nan, dtype=torch.bfloat16)[:, 0]
                group.assert_same([*results, own.all_reduce(short, op=op), own.all_reduce_(short, op=op)])

    pool.run(size, check, transport=transport)


@pytest.mark.parametrize(("size", "transport", "hosts"), SETUPS[2:])
def test_the_first_call_and_later_ones_have_the_same_bits_on_all_ranks(pool, size, transport, hosts):
    def check(group):
        group, found = regrouped(group, hosts), []
        for length in (100_000, 1, 1000):
            array = np.random.default_rng(group.rank()).normal(size=length).astype("f4")
            strided = np.repeat(array, 2)[::2] if group.rank() else array.copy()
            fresh = [group.all_reduce(array).tobytes() for _ in range(3)]
            in_place = [group.all_reduce_(array.copy()).tobytes() for _ in range(3)]
            in_place += [group.all_reduce_(array.copy(), async_op=True).result().tobytes()]
            in_place += [group.all_reduce_(strided).tobytes()]
            assert len(set(fresh)) == len(set(in_place)) == 1
            found += [fresh[0], in_place[0]]
        return found

    results = pool.run(size, check, transport=transport)
    assert results == results[:1] * size


CHANGES = {
    "tag": lambda group, array: group.all_reduce_(array, tag="other"),
    "verb": lambda group, array: group.barrier(),
    "op": lambda group, array: group.all_reduce_(array, op="max"),
    "dtype": lambda group, array: group.all_reduce_(array.view("i8")),
    "shape": lambda group, array: group.all_reduce_(array.reshape(2, 3)),
    "read-only": lambda group, array: group.all_reduce_(np.broadcast_to(array, 6)),
    "timeout": lambda group, array: group.all_reduce_(array, timeout=-1),
    "long tag": lambda group, array: group.all_reduce_(array, tag="x" * 2000),
}


@pytest.mark.parametrize(("size", "transport", "hosts"), SETUPS[2:])
def test_a_rank_that_departs_from_a_repeated_call_fails_it_as_it_would_the_first(pool, size, transport, hosts):
    def check(group):
        for change in CHANGES.values():
            errors = []
            for repeats in (0, 3):
                with regrouped(group, hosts) as own:
                    array = np.ones(6)
                    for _ in range(repeats):
                        own.all_reduce_(array), outcome(change, own, array)
                    array[:] = 1
                    errors.append(outcome(change if own.rank() == 2 else meshkit.Group.all_reduce_, own, array))
                    assert array.tolist() == [1] * 6
                    group.barrier()
            assert errors[0] == errors[1] and errors[0][2] == [2]

    pool.run(size, check, transport=transport)


def test_changing_tags_need_no_new_plans_and_changing_shapes_do_not_fill_the_memory(pool):
    def check(group):
        plans, array = group._communicator.scope.rounds.plans, np.ones(3)
        group.all_reduce_(array)
        with mock.patch.object(Planner, "_make", side_effect=AssertionError):
            for step in range(1000):
                group.all_reduce_(array, op="sum", tag=f"loss_{step}")
        for length in range(1, 1000):
            assert group.all_reduce(np.ones(length)).sum() == 2 * length
        return len(plans)

    assert max(pool.run(2, check)) <= 256


def test_a_replayed_call_tells_autograd_and_raises_for_no_overflow(pool):
    def check(group):
        import torch

        for _ in range(3):
            factor, huge = torch.ones(2), np.full(2, 3e38, "f4")
            product = (torch.ones(2, requires_grad=True) * factor).sum()
            with np.errstate(all="raise"):
                assert np.isinf(group.all_reduce_(huge)).all()
            group.all_reduce_(factor)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                product.backward()
            assert factor.resize_(1000)[:2].tolist() == [2, 2]
            factor = torch.ones(2)
            factor.untyped_storage().resize_(0)
            with pytest.raises(meshkit.PayloadError, match="freed"):
                group.all_reduce_(factor)

    pool.run(2, check)


def test_a_rank_that_waits_on_shared_slots_sleeps(pool, flags):
    def check(group):
        group.barrier(), group.barrier()
        started = time.process_time()
        if group.rank():
            time.sleep(1)
        group.barrier()
        return time.process_time() - started

    assert max(pool.run(2, check)) < 0.2


@pytest.mark.parametrize("failing", [[1], [0, 1, 2]])
def test_a_group_does_without_shared_slots_if_a_rank_cannot_make_its_slots(pool, failing):
    def check(group):
        broken = mock.patch("meshkit.transport.connections.OwnSlots", side_effect=OSError("no memory"))
        with broken if group.rank() in failing else contextlib.nullcontext():
            totals = [group.all_reduce_(np.ones(length)).mean() for length in (1, 1, 50_000, 50_000)]
        return totals, group._communicator.scope.rounds.shared_slots

    assert pool.run(3, check) == [([3] * 4, None)] * 3


@pytest.mark.parametrize(("size", "hosts"), [(2, None), (3, None), (4, "abab"), *heavy((6, "abacab"), (6, "aaabbb"))])
def test_16_bit_floats_are_summed_in_32_bits_and_rounded_once(pool, size, hosts):
    def check(group):
        import torch

        group, rank = regrouped(group, hosts), group.rank()
        for dtype in (torch.float16, torch.bfloat16):
            for length in (2, 5, 700, 3001):
                # Exact in float32 in any order, and not in 16 bits.
                draws = np.random.default_rng(length).integers(-2000, 2000, (size, length))
                parts = torch.tensor(draws).to(dtype)
                for op, total in [("sum", parts.float().sum(0)), ("mean", parts.float().sum(0) / size)]:
                    wanted = total.to(dtype)
                    assert_same(group.all_reduce(parts[rank], op=op), wanted)
                    assert_same(group.reduce_scatter(parts[rank], op=op), wanted.tensor_split(size)[rank])
                    spaced = parts[rank].repeat_interleave(2)[::2]
                    assert_same(group.all_reduce_([spaced, parts[rank].clone()], op=op), [wanted, wanted])
                    if dtype is torch.float16:
                        for order in "<>":
                            array = parts[rank].numpy().astype(order + "f2")
                            assert (group.all_reduce_(array, op=op) == wanted.numpy()).all()

    pool.run(size, check, tiny=True)


@pytest.mark.parametrize("hosts", ["abacab", *heavy("aabbcd", "abcdef")])
def test_trees_and_hierarchies_from_every_root(pool, hosts):
    def check(group):
        group, rank = regrouped(group, hosts), group.rank()
        for length in (3, 14, 90, 1000):
            ramp = np.arange(length, dtype=float)
            assert_same(group.all_reduce_(ramp * rank, op="mean"), ramp * 2.5)
            assert_same(group.all_reduce(ramp * rank), ramp * 15)
            for root in range(6):
                assert_same(group.broadcast_(ramp + rank, root=root), ramp + root)
                assert_same(group.broadcast({"a": ramp + rank}, root=root), {"a": ramp + root})
                assert_same(group.reduce(ramp * rank, root=root, op="mean"), ramp * 2.5 if rank == root else None)

    pool.run(6, check, tiny=True, reuse=True)
