"""A script's signal handlers may raise, make calls, or shut down, wherever a call is."""

import collections
import errno
import functools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import meshkit
from meshkit.values.arithmetic import Arithmetic

from harness import heavy, until
from injection import Injector
from samples import Point


class Alarm(BlockingIOError, ValueError, TypeError, KeyError, ArithmeticError, meshkit.PayloadError):
    """Of the classes that meshkit catches, as many as one class can be."""


def ones():
    return np.ones(300)  # with tiny sizes, several segments


def twice(array):
    assert array.tolist() == [2] * 300


def message(group):
    return group.send(ones(), 1) if group.rank() == 0 else twice(2 * group.recv(0))


def reply(group):
    return group.send(ones(), 0) if group.rank() == 1 else twice(2 * group.recv(1))


VERBS = {
    "a number": lambda group: twice(ones() * group.mesh_reduce("loss", 1.0, sum)),
    "in place": lambda group: twice(group.all_reduce_(ones())),
    "a reduction of a container": lambda group: twice(group.all_reduce(Point(1, ones())).y),
    "a gather": lambda group: twice(2 * group.mesh_reduce("rows", {"a": np.ones(150)}, meshkit.CONCAT)["a"]),
    "from a root": lambda group: twice(2 * group.broadcast(ones(), root=1)),
    "all to all": lambda group: twice(sum(group.all_to_all([ones(), ones()]))),
    "a replayed number": lambda group: twice(ones() * group.mesh_reduce("loss", 1.0, sum)),
    "replayed in place": lambda group: twice(group.all_reduce_(np.ones(3)).repeat(100)),
    "async": lambda group: twice(group.all_reduce_(ones(), async_op=True).result()),
    "send": message,
    "recv": reply,
    "irecv": lambda group: reply(group) if group.rank() else twice(2 * group.irecv(1).result()),
}


def at_every_point(world, name, calls, on_rank_0):
    """In a fresh group for each point, rank 1 makes the call `calls` times. Returns each group's fate."""
    verb = VERBS[name]

    def fresh_group():
        group = world.new_group([0, 1])
        for _ in range(2 * ("replayed" in name)):
            verb(group)
        return group

    def fate(group, make_calls):
        with group:
            try:
                make_calls()
                assert group.all_gather(group.rank(), tag="after", timeout=30) == [0, 1]
            except meshkit.MeshError as error:
                assert "was interrupted in" in str(error), error
                return "broken"
        return "usable"

    def follow(group, delay):
        return fate(group, lambda: [time.sleep(delay), *(verb(group) for _ in range(calls))])

    if world.rank() == 1:
        with ThreadPoolExecutor(64) as threads:  # so that rank 0 need not wait for each verdict
            fates = []
            while (delay := world.recv(0)) is not None:
                fates.append(threads.submit(follow, fresh_group(), delay))
        return [each.result() for each in fates]
    injector, fates = Injector(), []
    for delay in (0, 0.004):  # a late peer takes a call through its waits
        while True:
            world.send(delay, 1)
            group = fresh_group()
            fates.append(fate(group, functools.partial(on_rank_0, group, injector)))
            if injector.point is None:
                break
    world.send(None, 1)
    return fates


def cases(*quick):
    """Every verb; and some on the other transports, and with a handler for SIGTERM, which changes a call's course."""
    every = [(name, "auto", False) for name in VERBS] + [(name, "auto", True) for name in ("in place", "recv")]
    every += [(name, transport, False) for name in ("a number", "in place", "send") for transport in ("tcp", "relay")]
    return [
        pytest.param(*case, marks=[] if case in quick else [pytest.mark.heavy, pytest.mark.timeout(300)])
        for case in every
    ]


def with_handler(has_handler, function):
    before = signal.signal(signal.SIGTERM, print if has_handler else signal.SIG_DFL)
    try:
        return function()
    finally:
        signal.signal(signal.SIGTERM, before)


needs_3_11 = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the points are found in 3.11's bytecode")


@needs_3_11
@pytest.mark.parametrize(
    ("name", "transport", "has_handler"),
    cases(("replayed in place", "auto", False)),
)
def test_an_exception_at_any_point_arrives_as_itself_and_all_ranks_agree_on_the_group(
    pool, name, transport, has_handler
):
    def check(world):
        from integration.core.test_signals import VERBS

        def interrupted(group, injector):
            alarm, communicator = Alarm(errno.EAGAIN, "my watchdog"), group._communicator

            def handler():
                raise alarm

            injector.handler, caught, before = handler, None, communicator.state.last_call
            try:
                with injector:
                    VERBS[name](group)
            except BaseException as error:
                caught = error
            assert caught is (alarm if injector.point else None), (injector.point, caught)
            for call in communicator.queue._worker.pending():
                assert call.queued.latch.wait(30)
            if communicator.state.last_call == before:  # it came before the call had begun
                VERBS[name](group)

        return with_handler(has_handler, lambda: at_every_point(world, name, 1, interrupted))

    first, second = pool.run(2, check, tiny=True, transport=transport, deadline=280)
    assert first == second
    assert min(collections.Counter(first)[fate] for fate in ("usable", "broken")) > 5


@needs_3_11
@pytest.mark.parametrize(("name", "transport", "has_handler"), cases(("a replayed number", "auto", False)))
def test_a_call_from_a_handler_at_any_point_works_or_says_why_not(pool, name, transport, has_handler):
    def check(world):
        from integration.core.test_signals import VERBS

        outcomes = []

        def nested(group, injector):
            def handler():
                try:
                    outcomes.append(VERBS[name](group))
                except meshkit.MeshError as error:
                    outcomes.append(None if "has been made" in str(error) else str(error))

            injector.handler, before = handler, len(outcomes)
            with injector:
                VERBS[name](group)
            if outcomes[before:] != [None]:
                VERBS[name](group)

        return with_handler(has_handler, lambda: at_every_point(world, name, 2, nested)), outcomes

    (first, outcomes), (second, _) = pool.run(2, check, tiny=True, transport=transport, deadline=280)
    assert set(first) == set(second) == {"usable"}
    assert None in outcomes
    assert all("a signal handler has interrupted" in outcome for outcome in filter(None, outcomes))


@pytest.mark.parametrize("on_other_group", [False, *heavy(True)])
def test_a_handler_saves_with_a_collective_while_its_rank_waits_or_moves_data(lab, flags, on_other_group):
    def work(rank):
        saved, group = [], meshkit.new_group([0, 1]) if on_other_group else meshkit.init()
        signal.signal(signal.SIGTERM, lambda *_: saved.append(group.all_gather(rank, tag="checkpoint")))
        queue, main = meshkit.init()._communicator.queue, threading.main_thread().ident

        def signal_when(condition):
            threading.Thread(target=lambda: until(condition) and signal.pthread_kill(main, signal.SIGTERM)).start()

        for array in (np.ones(3), np.ones(1_000_000)):
            if rank == 0:
                signal_when(lambda: queue.reporter.published and not flags.set(f"signalled {len(saved)}"))
            else:
                flags.wait(f"signalled {len(saved)}")
            assert (meshkit.all_reduce_(array) == 2).all()
            if rank == 1:  # as on Gloo, whose ranks run their handlers once the call is over
                signal.raise_signal(signal.SIGTERM)

        def reduce_and_signal(*arguments, reduce=Arithmetic.reduce_over):
            Arithmetic.reduce_over = reduce
            signal.pthread_kill(main, signal.SIGTERM)
            return reduce(*arguments)

        Arithmetic.reduce_over = reduce_and_signal
        assert (meshkit.all_reduce_(np.ones(4_000_000)) == 2).all()
        return until(lambda: len(saved) == 3 and saved)

    assert lab.values(work, 2) == [[[0, 1]] * 3] * 2


@pytest.mark.parametrize("saves", ["at once", "async"])
@pytest.mark.parametrize("verb", ["all_reduce_", "send"])
def test_a_handlers_call_stays_behind_one_that_waits_for_async_calls(pool, flags, verb, saves):
    def check(group):
        from meshkit.core.threads import current

        loss, step, main, saving = np.ones(1), np.full(1, 1000.0), threading.main_thread().ident, []

        def save(*_):
            flags.set("signalled")
            if verb == "send":
                saving.append(group.send(step, 1) if saves == "at once" else group.isend(step, 1))
            else:
                saving.append(group.all_reduce_(step, async_op=saves == "async"))

        def signal_in_line():
            until(lambda: current.get(main) and current[main].parked)
            signal.pthread_kill(main, signal.SIGUSR1)

        if group.rank() == 1:
            flags.wait("signalled")
            group.all_reduce_(loss)
            return [(group.recv(0) if verb == "send" else group.all_reduce_(each))[0] for each in (loss, step)]
        before = signal.signal(signal.SIGUSR1, save)
        group.all_reduce_(loss, async_op=True)
        threading.Thread(target=signal_in_line).start()
        group.send(loss, 1) if verb == "send" else group.all_reduce_(loss)
        signal.signal(signal.SIGUSR1, before)
        return saving[0].result() if saves == "async" else None

    assert pool.run(2, check)[1] == ([2, 1000] if verb == "send" else [4, 2000])


def test_a_handlers_call_does_not_overtake_one_that_encodes_its_value(pool):
    def check(group):
        from meshkit.collectives import payloads

        def encode(*arguments, real=payloads.encode, **keywords):
            payloads.encode = real
            for overtake in (group.barrier, lambda: group.all_reduce_(np.ones(1), async_op=True)):
                with pytest.raises(meshkit.MeshError, match=r"interrupted all_gather\(\) .* has not been made"):
                    overtake()
            group.send("no collective", 1 - group.rank())
            return real(*arguments, **keywords)

        payloads.encode = encode
        return group.all_gather({"rank": [group.rank()]}), group.recv(1 - group.rank())

    assert pool.run(2, check) == [([{"rank": [0]}, {"rank": [1]}], "no collective")] * 2


def test_a_handler_may_shut_down_in_mid_call(lab, flags):
    def work(rank):
        def preempted(*_):
            meshkit.shutdown()
            flags.set("saved")

        signal.signal(signal.SIGTERM, preempted)
        meshkit.barrier()
        flags.set(rank)
        if rank == 1:
            flags.wait("saved")
        meshkit.all_reduce(np.ones(1_000_000))

    first, second = lab.ranks(work, 2, MESHKIT_STALL_WARNING=0.5)
    until(lambda: "waited" in first.stderr)
    first.signal(signal.SIGTERM)
    assert "left while its all_reduce()" in str(second.error(meshkit.PeerLostError))
    assert str(first.error(meshkit.MeshError)).startswith(("this group has been shut down", "this rank left while"))


def test_a_handler_may_raise_or_call_while_its_rank_joins(lab):
    def work(rank):
        import meshkit.client.client

        def on_alarm(signum, frame):
            del signum, frame
            with pytest.raises(meshkit.MeshError, match="interrupted this rank as it joins"):
                meshkit.barrier()
            raise TimeoutError(errno.ETIME, os.strerror(errno.ETIME))

        signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(TimeoutError, match="Timer expired"):
            meshkit.barrier()
        meshkit.barrier()

    (rank,) = lab.ranks(work, 2, only=[1])
    assert "The cause: it was interrupted by TimeoutError" in str(rank.error(meshkit.JoinError))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_handlers_untagged_call_never_pairs_with_the_loops(pool, transport):
    def check(world):
        def total(group, value, **options):  # so that the handler's call and the loop's are on one line
            return group.all_reduce(value, **options)

        class Handler:
            def __call__(self, group, value, options, number, frame):
                signal.signal(number, signal.SIG_DFL)
                results.append(total(group, value, **options))

        def signalled(group, value, handler_on=(0, 1), signal_on=(0,), **options):
            results.clear()
            group.barrier()
            if group.rank() in handler_on:
                signal.signal(signal.SIGUSR1, functools.partial(Handler(), group, value, options))
            try:
                total(group, value)
                if group.rank() in signal_on:
                    signal.raise_signal(signal.SIGUSR1)
                else:
                    results.append(total(group, value, **options))
            finally:
                signal.signal(signal.SIGUSR1, signal.SIG_DFL)
            return results

        results = []
        for value in (0.25, (0.25,)):  # with a plan, and without
            with world.new_group([0, 1]) as group:
                wanted = [total(group, value)]
                assert signalled(group, value, signal_on=(0, 1)) == wanted
                assert signalled(group, value, handler_on=(0,)) == wanted
                assert signalled(group, value, tag="checkpoint") == wanted
                with pytest.raises(meshkit.MismatchError, match=r"(?s)rank 0: in a signal handler at .*set a flag"):
                    signalled(group, value)
                assert not results
                world.barrier()

    pool.run(2, check, transport=transport)


def test_the_exception_of_a_handler_that_removes_itself_arrives_from_a_message_too(lab):
    def on_alarm(number, frame):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        raise TimeoutError("the script's own")

    class Alarming:
        def __reduce__(self):
            signal.raise_signal(signal.SIGALRM)

    def work(rank):
        meshkit.init(allow_pickle=True)
        if rank == 0:
            signal.signal(signal.SIGALRM, on_alarm)
            meshkit.send(Alarming(), 1)

    assert str(lab.ranks(work, 2)[0].error(TimeoutError)) == "the script's own"


def test_a_handlers_call_is_refused_until_the_default_group_is_whole(lab):
    def work(rank):
        errors, make_group = [], meshkit.Group.__init__

        def on_signal(number, frame):
            with pytest.raises(meshkit.MeshError, match="interrupted this rank as it joins") as refusal:
                meshkit.barrier(timeout=5)
            errors.append(refusal)

        def interrupted(*arguments, **options):
            meshkit.Group.__init__ = make_group
            signal.raise_signal(signal.SIGUSR1)
            make_group(*arguments, **options)

        signal.signal(signal.SIGUSR1, on_signal)
        if rank == 0:
            meshkit.Group.__init__ = interrupted
        return meshkit.all_reduce(1), len(errors)

    assert lab.values(work, 2) == [(2, 1), (2, 0)]
