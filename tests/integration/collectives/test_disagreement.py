"""Ranks that disagree all raise, before any buffer changes, and nobody is left waiting."""

import re
import threading
import time

import numpy as np
import pytest

import meshkit

import samples


def failure_of(call):
    try:
        call()
    except meshkit.MeshError as error:
        return error
    raise AssertionError("the call succeeded")


def test_different_tags_show_each_tag_with_its_ranks_and_line(pool):
    def check(group):
        assert [group.mesh_reduce("loss", step, sum) for step in range(50)] == [4 * step for step in range(50)]
        if group.rank() == 0:
            error = failure_of(lambda: group.mesh_reduce("save", 1, sum))
        else:
            error = failure_of(lambda: group.mesh_reduce("loss", 1, sum))
        return error, failure_of(group.barrier)

    for error, later in pool.run(4, check):
        assert (type(error), error.ranks) == (meshkit.MismatchError, [0])
        others = re.search(r"ranks 1-3: mesh_reduce\('loss'\) at .*test_disagreement.py:(\d+)", str(error))
        saver = re.search(r"rank 0: mesh_reduce\('save'\) at .*test_disagreement.py:(\d+)", str(error))
        assert int(others[1]) == int(saver[1]) + 2
        assert "this group is broken" in str(later)


def test_different_verbs(pool):
    def check(group):
        big = np.ones(1_000_000)
        return failure_of(lambda: group.broadcast_(big) if group.rank() == 1 else group.all_reduce_(big))

    for error in pool.run(3, check):
        assert (type(error), error.ranks) == (meshkit.MismatchError, [1])
        assert "rank 1: broadcast_()" in str(error)


@pytest.mark.parametrize("size", [2, 5])
def test_a_float_may_meet_any_other_value_on_any_rank(pool, size):
    def check(group):
        for odd_rank in range(size):
            for odd, fn in [(2, meshkit.SUM), (np.float64(2), meshkit.MEAN), (np.ones(20_000), list), (None, list)]:
                values = [odd if rank == odd_rank else rank + 0.5 for rank in range(size)]
                samples.assert_same(group.mesh_reduce("", values[group.rank()], fn), fn(values))
        return group.all_gather(group.rank() + 0.5)

    assert pool.run(size, check) == [[rank + 0.5 for rank in range(size)]] * size


def test_tags_can_be_left_unchecked(pool):
    assert pool.run(2, lambda group: group.mesh_reduce(f"rank {group.rank()}", 1, sum), check_tags=False) == [2, 2]


@pytest.mark.parametrize("verb", ["all_reduce", "all_reduce_", "reduce", "reduce_scatter", "broadcast_", "mesh_reduce"])
@pytest.mark.parametrize("rows", [2, 100_000])
def test_the_odd_rank_is_named_before_any_buffer_changes(pool, verb, rows):
    def check(group):
        def call(value, **options):
            if verb == "mesh_reduce":
                return group.mesh_reduce("", value, getattr(meshkit, options.get("op", "sum").upper()))
            return getattr(group, verb)(value, **options)

        odd_option = {"root": 1} if verb == "broadcast_" else {"op": "max"}
        for shape, dtype, options, words in [
            ((3, rows), "f4", {}, f"rank 2: a float32 array of shape (3, {rows})"),
            ((1, 3), "f4", {}, "rank 2: a float32 array of shape (1, 3)"),
            ((rows, 3), "i4", {}, f"rank 2: an int32 array of shape ({rows}, 3)"),
            ((rows, 3), "f4", odd_option, "rank 2: {}={}".format(*next(iter(odd_option.items())))),
        ]:
            if group.rank() != 2:
                shape, dtype, options = (rows, 3), "f4", {}
            value = [np.full(5, group.rank(), "f4"), np.full(shape, group.rank(), dtype)]
            error = failure_of(lambda value=value, options=options: call(value, **options))
            assert (type(error), error.ranks) == (meshkit.MismatchError, [2])
            assert words in str(error)
            assert all((array == group.rank()).all() for array in value)
        return group.all_reduce(1)

    assert pool.run(4, check) == [4] * 4


@pytest.mark.parametrize(
    ("usual", "odd", "fn", "words"),
    [
        ({"a": 1, "b": 2}, {"a": 1}, meshkit.SUM, "rank 1: a dict with the keys 'a'\n?$"),
        ([1, 2], [1], meshkit.SUM, "rank 1: a list of 1"),
        ({"a": np.ones(2)}, {"a": 0}, meshkit.SUM, r"value\['a'\]:\n.*\n  rank 1: a value of type int"),
        (1.0, None, meshkit.MEAN, "rank 1: None"),
        (np.ones((9000, 2)), np.ones((5, 3)), meshkit.CONCAT, r"rank 1: a float64 array of shape \(n, 3\)"),
        (np.ones(9000), np.ones(9, "i8"), meshkit.CONCAT, "rank 1: an int64"),
        (np.ones(9000), [1.0], meshkit.CONCAT, "rank 1: a list of 1"),
    ],
)
def test_values_of_different_structure(pool, usual, odd, fn, words):
    def check(group):
        error = failure_of(lambda: group.mesh_reduce("", odd if group.rank() == 1 else usual, fn))
        group.barrier()
        return error

    for error in pool.run(3, check):
        assert (type(error), error.ranks) == (meshkit.MismatchError, [1])
        assert re.search(words, str(error)), str(error)


def test_an_operation_on_one_rank_and_a_function_on_another(pool):
    errors = pool.run(2, lambda group: failure_of(lambda: group.mesh_reduce("", 1, [meshkit.SUM, sum][group.rank()])))
    assert all("rank 0: op=sum" in str(error) and "rank 1: any function" in str(error) for error in errors)


def read_only():
    return np.broadcast_to(1.0, 3)


def twice():
    return [array := np.ones(3), array[1:]]


BAD_CALLS = {
    "unsupported": (lambda g, bad: g.mesh_reduce("t", {"x": samples.Opaque(1) if bad else 1}, list), "value['x']"),
    "past the limit": (lambda g, bad: g.all_gather(np.zeros(2 << 20 if bad else 100_000, "u1")), "max_payload_size"),
    "long tag": (lambda g, bad: g.barrier("x" * (1025 if bad else 1024)), "limit is 1,024"),
    "tag of a wrong type": (lambda g, bad: g.barrier(3 if bad else "3"), "tag must be a string"),
    "timeout": (lambda g, bad: g.barrier(timeout=-1 if bad else 50), "timeout must be"),
    "timeout as text": (lambda g, bad: g.barrier(timeout="soon" if bad else 50), "timeout='soon' is not valid"),
    "root": (lambda g, bad: g.broadcast(1, root=3 if bad else 0), "root must be a rank of this group, from 0 to 2"),
    "op": (lambda g, bad: g.all_reduce(1, op="avg" if bad else "mean"), "op must be one of"),
    "fn": (lambda g, bad: g.mesh_reduce("t", 1, "sum" if bad else sum), "fn must be a function"),
    "payload": (lambda g, bad: g.rendezvous("t", 5 if bad else b""), "must be bytes"),
    "count": (lambda g, bad: g.all_to_all([0] * (2 if bad else 3)), "list of 3 values"),
    "immutable": (lambda g, bad: g.all_reduce_(1.0 if bad else np.ones(3)), "Use all_reduce,"),
    "read-only": (lambda g, bad: g.broadcast_(read_only() if bad else np.ones(3)), "memory of its own"),
    "mean of integers": (lambda g, bad: g.all_reduce_(np.ones(3, int if bad else float), op="mean"), "another dtype"),
    "listed twice": (lambda g, bad: g.all_reduce_(twice() if bad else [np.ones(3), np.ones(2)]), "share memory"),
    "no axis": (lambda g, bad: g.reduce_scatter(1.0 if bad else np.ones(3)), "cannot split"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_one_ranks_bad_input_releases_the_others_and_the_group_goes_on(pool, case):
    def check(group):
        from integration.collectives import test_disagreement

        call = test_disagreement.BAD_CALLS[case][0]
        error = failure_of(lambda: call(group, group.rank() == 1))
        call(group, False)
        return error

    errors = pool.run(3, check, max_payload_size="1MiB")
    assert len({(type(error), str(error).partition(" failed on ")[2]) for error in errors}) == 1
    assert errors[0].ranks == [1]
    assert BAD_CALLS[case][1] in str(errors[0])


@pytest.mark.parametrize(
    ("value", "fn", "words"),
    [
        ({"name": "text"}, meshkit.SUM, "value['name']: it is a value of type str"),
        (np.ones(9000, "c8"), meshkit.MAX, "complex numbers have no order"),
        (np.array(["a"]), meshkit.SUM, "does not hold plain numbers"),
        (np.ma.masked_array([1]), meshkit.SUM, "masked arrays"),
        ({"loss": 1.0}, meshkit.CONCAT, "value['loss'] is a value of type float, which has no rows"),
    ],
)
def test_a_value_that_the_operation_cannot_take(pool, value, fn, words):
    def check(group):
        error = failure_of(lambda: group.mesh_reduce("", value, fn))
        group.barrier()
        return error

    assert all(type(error) is meshkit.PayloadError and words in str(error) for error in pool.run(2, check))


def test_a_value_that_one_receiver_cannot_rebuild_fails_on_all_and_leaves_the_group_usable(pool):
    def check(group):
        value = [samples.Opaque(1) if group.rank() == 0 else None, np.ones(100_000)]
        assert "rank 1 cannot rebuild the value from rank 0" in str(failure_of(lambda: group.all_gather(value)))
        return group.all_reduce(1)

    assert pool.run(2, check, each={0: {"allow_pickle": True}}) == [2, 2]


def test_a_receivers_lower_limit_is_checked_before_it_allocates(pool):
    def check(group):
        return failure_of(lambda: [group.all_gather(np.ones(1 if group.rank() else 1 << 20)), group.barrier()])

    sender, receiver = pool.run(2, check, each={1: {"max_payload_size": "1MiB"}})
    assert "Set the same limit on every rank" in str(receiver)
    assert (type(sender), sender.ranks) == (meshkit.PeerLostError, [1])


def test_an_error_in_the_function_is_the_callers_own(pool):
    def check(group):
        with pytest.raises(ZeroDivisionError):
            group.mesh_reduce("", 0, lambda values: 1 / values[0])
        return group.all_reduce(1)

    assert pool.run(2, check) == [2, 2]


def test_overflow_does_not_stop_a_rank_in_mid_ring(pool):
    def check(group):
        with np.errstate(all="raise"):
            return group.all_reduce_(np.full(100_000, 3e38, "f4"))[-1]

    assert pool.run(2, check) == [np.inf] * 2


def test_two_threads_on_one_group_are_refused(pool):
    def check(group):
        if group.rank() == 1:
            group.new_group([0, 1]).barrier()
            return group.barrier()
        waiter = threading.Thread(target=group.barrier)
        waiter.start()
        while not group._communicator.queue._caller:
            time.sleep(0.001)
        assert "two threads" in str(failure_of(group.barrier))
        group.new_group([0, 1]).barrier()
        return waiter.join()

    pool.run(2, check)


def test_a_tag_stays_text(pool):
    def check(group):
        return failure_of(lambda: group.barrier("\x1b[2J\nforged\udc80" * group.rank()))

    for error in pool.run(2, check):
        assert r"barrier('\x1b[2J\nforged\udc80')" in str(error)
