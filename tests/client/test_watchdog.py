"""What a rank does about its waits, on a simulated clock."""

import dataclasses
import math
import types

import pytest

from meshkit.client.actions import AbortWait, ProbePeer, SendToMaster, Warn
from meshkit.client.membership import Membership
from meshkit.client.watchdog import TICK, Watchdog
from meshkit.core.call import COLLECTIVE
from meshkit.core.group_state import GroupState, Wait
from meshkit.core.view import View, first_view
from meshkit.settings import Settings
from meshkit.transport.link import LinkPath
from meshkit.v1 import master_pb2 as pb

SEQUENCE, NUMBER, PEER, LIVENESS = 7, 10, 2, 8.0


@dataclasses.dataclass(eq=False)
class WaitingCall:
    kind = COLLECTIVE
    peers = ()
    site = "train.py:3"
    timeout: float = math.inf

    def __str__(self):
        return "barrier()"


class Rank:
    """Rank 0 of 3, which has waited for rank 2 in call 10 since time 0. It records each action with its time."""

    def __init__(self, has_master=True, is_local=True, port_is_open=True, **wait):
        self.now, self.log, self.port_is_open, self._actions = 0.0, [], port_is_open, []
        self.membership = Membership(self._actions, 0.0)
        self.membership.rank, self.membership.view = 0, first_view(3)
        settings = Settings(stall_warning=2.0, liveness_timeout=LIVENESS)
        self.watchdog = Watchdog(self.membership, settings, lambda peer: is_local, self._actions)
        if has_master:
            self.membership.connected()
        call, state = WaitingCall(timeout=3), GroupState(View.first(3), 0)
        self.wait = Wait(state, call, call, SEQUENCE, NUMBER, 0.0, PEER, LinkPath.DIRECT)._replace(**wait)
        self.watchdog.set_waits(state.view.id, [self.wait])

    def run_until(self, end):
        while self.now <= end:
            self.watchdog.tick(self.now, None)
            for action in self._actions:
                self.log.append(types.SimpleNamespace(at=self.now, action=action))
                if isinstance(action, ProbePeer):
                    self.watchdog.on_probe(action.peer, self.port_is_open, self.now)
            self._actions.clear()
            self.now += TICK
        return self

    def of_kind(self, kind):
        return [(entry.at, entry.action) for entry in self.log if isinstance(entry.action, kind)]

    def sent(self, field):
        messages = [(at, action.message) for at, action in self.of_kind(SendToMaster)]
        return [(at, getattr(message, field)) for at, message in messages if message.HasField(field)]

    def aborts(self):
        return [(at, action.departure.kind, list(action.departure.blamed)) for at, action in self.of_kind(AbortWait)]


def test_a_slow_peer_is_reported_once_asked_about_at_doubling_times_and_waited_for():
    rank = Rank().run_until(40)
    assert [(at, wait.number, wait.seconds) for at, wait in rank.sent("wait")] == [(0.5, NUMBER, 0.5)]
    assert [at for at, _ in rank.sent("stall_query")] == [2, 4, 8, 16, 32]
    assert rank.aborts() == rank.of_kind(ProbePeer) == []


def test_a_new_master_is_told_the_wait_again():
    rank = Rank().run_until(1)
    rank.watchdog.connected()
    assert [wait.seconds for _, wait in rank.run_until(1.5).sent("wait")] == [0.5, 1.25]


def test_an_ended_link_is_reported_at_once_and_a_closed_port_on_the_next_tick():
    rank = Rank(port_is_open=False, path=LinkPath.CLOSED).run_until(5)
    reports = [(at, wait.closed_peer, wait.peer_is_gone) for at, wait in rank.sent("wait")]
    assert reports == [(0, PEER, False), (TICK, PEER, True)]
    assert rank.aborts() == [], "with a master, it is the master that names the cause"


@pytest.mark.parametrize(("completed", "is_aborted"), [(NUMBER - 1, True), (NUMBER, False)])
def test_a_departure_aborts_only_a_call_that_the_leaver_had_not_completed(completed, is_aborted):
    rank = Rank()
    rank.membership.on_departure(pb.Departure(rank=1, blamed=[1], completed={SEQUENCE: completed}))
    assert rank.run_until(1).aborts() == ([(0, pb.Departure.FINISHED, [1])] if is_aborted else [])


def test_of_two_departures_the_first_heard_is_the_reason():
    rank = Rank()
    for number in (2, 1):
        rank.membership.on_departure(pb.Departure(rank=number, kind=pb.Departure.DIED, blamed=[number]))
    assert rank.run_until(1).aborts() == [(0, pb.Departure.DIED, [2])]


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_timeout_gives_the_master_a_second_to_say_who_is_missing(is_answered):
    rank = Rank(overdue=True).run_until(0)
    assert [query.final for _, query in rank.sent("stall_query")] == [True]
    if is_answered:
        rank.watchdog.on_stall_report(pb.StallReport(sequence=SEQUENCE, final=True, missing=[1], text="rank 1"))
    expected = (TICK, pb.Departure.TIMED_OUT, [1]) if is_answered else (1 + TICK, pb.Departure.TIMED_OUT, [])
    assert rank.run_until(5).aborts() == [expected]


@pytest.mark.parametrize(
    ("situation", "abort"),
    [
        ({"path": LinkPath.CLOSED, "port_is_open": False}, (0.5, pb.Departure.DIED, [PEER])),
        ({"path": LinkPath.UNOPENED, "port_is_open": False}, (0.5, pb.Departure.DIED, [PEER])),
        ({"path": LinkPath.CLOSED}, (2, pb.Departure.DISCONNECTED, [0, PEER])),
        ({"path": LinkPath.RELAYED}, (LIVENESS, pb.Departure.DISCONNECTED, [])),
        (
            {"path": LinkPath.UNOPENED, "port_is_open": False, "is_local": False},
            (LIVENESS, pb.Departure.DISCONNECTED, []),
        ),
        (
            {"sending": True, "port_is_open": None, "is_local": False},
            (0.75 * LIVENESS, pb.Departure.DISCONNECTED, [0, PEER]),
        ),
    ],
    ids=["dead", "dead before a link", "cut off", "relayed", "perhaps a firewall", "silent host"],
)
def test_without_a_master_a_rank_decides_alone(situation, abort):
    assert Rank(has_master=False, **situation).run_until(2 * LIVENESS).aborts() == [abort]


def test_without_a_master_a_slow_peer_draws_warnings_and_no_error():
    rank = Rank(has_master=False).run_until(10 * LIVENESS)
    warnings = rank.of_kind(Warn)
    assert ([at for at, _ in warnings], rank.aborts()) == ([2, 4, 8, 16, 32, 64], [])
    assert "rank 0 waited 2 s in barrier() at train.py:3 for data from rank 2" in warnings[0][1].text
