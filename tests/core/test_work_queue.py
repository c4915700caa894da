"""The work queue on scripted steps, without processes, links or a master."""

import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshkit import MeshError, MeshTimeoutError, PayloadError, PeerLostError
from meshkit.core.call import COLLECTIVE, RECEIVE, SEND, Call, TimeoutMode
from meshkit.core.driver import WaitReporter
from meshkit.core.future import start_async
from meshkit.core.group_state import GroupState
from meshkit.core.threads import WORKER_NAME
from meshkit.core.topology import Topology
from meshkit.core.view import View
from meshkit.core.waiting import WaitPolicy
from meshkit.core.work_queue import WorkQueue
from meshkit.transport.link import LinkPath, Until
from meshkit.v1.master_pb2 import Departure

from harness import DEADLINE, until


class Rank:
    """Rank 0 of three. It records what the queue tells the peers and the watchdog, and what the steps do."""

    def __init__(self):
        self.departures, self.refusals, self.waits, self.log = [], [], [], []
        self.state = GroupState(View.first(3), 0, announce=self.departures.append)
        self.on_waits = lambda waits: None
        self.queue = WorkQueue(self.state, WaitReporter(self.state, self._publish), WaitPolicy(), self._refuse)
        self.scope = types.SimpleNamespace(turns=self.queue, topology=Topology(0, "abc"))

    def _publish(self, waits):
        self.waits = waits
        self.on_waits(waits)

    def _refuse(self, call, error):
        while not call.try_open():
            yield ()
        call.can_refuse = False
        self.refusals.append((call.number, error))
        call.complete()
        raise error

    def call(self, verb, kind=COLLECTIVE, peer=1, tag=""):
        if kind is COLLECTIVE:
            return Call(self.scope, self.state.collectives, verb, tag)
        call = Call(self.scope, self.state.messages(*((0, peer) if kind is SEND else (peer, 0))), verb, tag, kind)
        call.peers = (peer,)
        return call

    def steps(self, call, event=None, then=lambda: None, path=LinkPath.DIRECT):
        """Opens the call, waits for the event, and returns the name of the thread that has finished it."""
        while not call.try_open():
            yield ()
        call.can_refuse = False
        self.log.append((call.verb, call.number))
        while event and not event.is_set():
            yield (Until(event.is_set, 1, path, interval=0.002),)
        then()
        return threading.current_thread().name

    def run(self, call, *arguments, **keywords):
        return self.queue.run(call, self.steps(call, *arguments, **keywords))

    def start(self, call, *arguments, **keywords):
        return start_async(self.queue, call, self.steps(call, *arguments, **keywords), None)

    def abort_waits(self, **reason):
        """Answers every wait at once, as the watchdog would."""
        self.on_waits = lambda waits: self.state.aborts.extend((wait, Departure(**reason)) for wait in waits)


@pytest.fixture
def rank():
    rank = Rank()
    yield rank
    rank.queue.unread.clear()  # or they would fail this process's exit
    rank.state.close()
    rank.queue.stop(wait=True)


def fail(error):
    def raise_it(*_):
        raise error

    return raise_it


def never():
    return threading.Event()


def test_blocking_calls_are_numbered_in_order_and_start_no_thread(rank):
    threads = [rank.run(rank.call(verb)) for verb in "ab"]
    assert threads == [threading.current_thread().name] * 2
    assert rank.log == [("a", 1), ("b", 2)]
    assert rank.state.completed == {rank.state.collectives: 2}
    assert not rank.queue._worker.is_started


def test_a_blocking_call_comes_after_the_async_collectives_before_it(rank):
    event = never()
    futures = [rank.start(rank.call("a"), event), rank.start(rank.call("b"))]
    with ThreadPoolExecutor(1) as pool:
        call = rank.call("c")
        blocking = pool.submit(rank.run, call)
        until(lambda: call.gate and rank.log)
        assert rank.log == [("a", 1)]
        event.set()
        blocking.result(DEADLINE)
    assert rank.log == [("a", 1), ("b", 2), ("c", 3)]
    assert [future.result(0) for future in futures] == [WORKER_NAME] * 2


def test_no_backlog_holds_up_another_and_each_keeps_its_order(rank):
    event = never()
    held = [rank.start(rank.call("first", SEND), event), rank.start(rank.call("second", SEND))]
    rank.start(rank.call("to another rank", SEND, peer=2)).result(DEADLINE)
    rank.start(rank.call("collective")).result(DEADLINE)
    assert not any(future.done() for future in held)
    event.set()
    held[1].result(DEADLINE)
    assert rank.log == [("first", 1), ("to another rank", 1), ("collective", 1), ("second", 2)]


def test_a_callbacks_call_comes_before_the_later_async_ones(rank):
    event = never()
    rank.start(rank.call("a"), event).add_done_callback(lambda _: rank.run(rank.call("callback")))
    later = rank.start(rank.call("b"))
    event.set()
    later.result(DEADLINE)
    assert rank.log == [("a", 1), ("callback", 2), ("b", 3)]


def test_a_second_thread_is_refused_and_harms_nothing(rank):
    event = never()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(rank.run, rank.call("a"), event)
        until(lambda: rank.log)
        with pytest.raises(MeshError, match="two threads"):
            rank.run(rank.call("b"))
        event.set()
        first.result(DEADLINE)
    rank.run(rank.call("c"))
    assert rank.log == [("a", 1), ("c", 2)]


def test_a_failure_before_the_opening_is_told_to_the_peers_and_leaves_the_group_usable(rank):
    error = PayloadError("cannot be sent")
    with pytest.raises(PayloadError):
        rank.queue.run(rank.call("a"), (fail(error)() for _ in range(1)))
    rank.run(rank.call("b"))
    assert (rank.refusals, rank.log, rank.departures) == ([(1, error)], [("b", 2)], [])


def test_a_failure_in_an_open_call_breaks_the_group_and_is_announced_once(rank):
    rank.run(rank.call("a"))
    with pytest.raises(ZeroDivisionError):
        rank.run(rank.call("b"), then=lambda: 1 / 0)
    with pytest.raises(MeshError, match=r"broken.*gave up in b"):
        rank.run(rank.call("c"))
    (departure,) = rank.departures
    assert (departure.kind, departure.blamed) == (Departure.FAILED, [0])
    assert dict(departure.completed) == {rank.state.collectives: 1}


def test_a_failure_after_completion_is_this_ranks_alone(rank):
    call = rank.call("a")
    with pytest.raises(ZeroDivisionError):
        rank.run(call, then=lambda: (call.complete(), 1 / 0))
    rank.run(rank.call("b"))
    assert (rank.log, rank.departures) == ([("a", 1), ("b", 2)], [])


def test_the_next_blocking_call_raises_a_failure_that_nobody_has_read(rank):
    call = rank.call("a")
    rank.start(call, then=lambda: (call.complete(), 1 / 0))
    with pytest.raises(PayloadError, match=r"nobody has read .* async a"):
        rank.run(rank.call("b"))
    rank.run(rank.call("c"))
    assert rank.log == [("a", 1), ("c", 3)]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_abort_ends_the_wait_and_the_blame_is_passed_on(rank, is_async):
    rank.abort_waits(kind=Departure.FAILED, rank=1, blamed=[2], cause="was killed")
    with pytest.raises(PeerLostError, match=r"rank 2 .* was killed") as caught:
        if is_async:
            rank.start(rank.call("a"), never(), path=LinkPath.CLOSED).result(DEADLINE)
        else:
            rank.run(rank.call("a"), never(), path=LinkPath.CLOSED)
    (departure,) = rank.departures
    assert (caught.value.ranks, departure.rank, departure.blamed, departure.cause) == ([2], 0, [2], "was killed")
    until(lambda: not rank.waits)


def test_an_abort_is_dropped_if_the_call_can_go_on_by_then(rank):
    event = never()
    rank.abort_waits(kind=Departure.FAILED, rank=1, blamed=[1], cause="was killed")
    abort = rank.on_waits
    rank.on_waits = lambda waits: (abort(waits), event.set())
    rank.run(rank.call("a"), event, path=LinkPath.CLOSED)
    assert not rank.state.aborts and rank.state.error is None


@pytest.mark.parametrize(("kind", "breaks"), [(COLLECTIVE, True), (RECEIVE, False)])
def test_a_timeout_breaks_the_group_unless_it_is_a_receives(rank, kind, breaks):
    rank.abort_waits(kind=Departure.TIMED_OUT, rank=0, blamed=[1], cause="the time is up")
    call = rank.call("a", kind)
    call.timeout, call.deadline = 1, 1
    if kind is RECEIVE:
        call.timeout_mode = TimeoutMode.POLLS
    with pytest.raises(MeshTimeoutError, match="the time is up"):
        rank.run(call, never())
    assert rank.state.was_broken is breaks


def test_a_receive_whose_source_has_finished_fails_only_for_one_who_waits_for_it(rank):
    rank.abort_waits(kind=Departure.FINISHED, rank=1, blamed=[1], cause="has exited")
    future = rank.start(rank.call("a", RECEIVE), never(), path=LinkPath.CLOSED)
    until(future.done)
    rank.run(rank.call("b"))
    assert isinstance(future.exception(), PeerLostError)


def test_closing_fails_the_calls_that_are_left(rank):
    futures = [rank.start(rank.call(verb), never()) for verb in "ab"]
    rank.state.close()
    rank.queue.stop(wait=True)
    assert [str(future.exception(0)) for future in futures] == ["this group has been closed"] * 2


def run_with_handler(rank, handler, event):
    """Makes a blocking call, and has a signal handler run once while that sleeps."""
    call, main = rank.call("interrupted"), threading.get_ident()
    has_run = threading.Event()

    def when_parked(*_):
        if call.parked and not has_run.is_set():
            has_run.set()
            handler()

    def keep_signalling():
        until(lambda: has_run.is_set() or signal.pthread_kill(main, signal.SIGWINCH))

    before = signal.signal(signal.SIGWINCH, when_parked)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(keep_signalling)
            return rank.run(call, event)
    finally:
        signal.signal(signal.SIGWINCH, before)


def test_a_handlers_call_follows_the_one_that_it_interrupts_which_the_worker_finishes(rank):
    event = never()
    assert run_with_handler(rank, lambda: (event.set(), rank.run(rank.call("handler's"))), event) == WORKER_NAME
    assert rank.log == [("interrupted", 1), ("handler's", 2)]


def test_a_handlers_exception_arrives_as_itself_and_breaks_the_group(rank):
    with pytest.raises(KeyboardInterrupt):
        run_with_handler(rank, fail(KeyboardInterrupt()), never())
    (departure,) = rank.departures
    assert "was interrupted" in departure.cause
    assert rank.queue.is_stuck() and not rank.waits
