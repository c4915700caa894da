"""What a rank remembers, repeats and passes on, without I/O."""

import pytest

from meshkit.client.actions import Gossip, SendToMaster
from meshkit.client.membership import Membership
from meshkit.core.view import View, first_view
from meshkit.protocol import WHOLE_JOB, pack_ranks
from meshkit.v1 import master_pb2 as pb

GROUP = 77


@pytest.fixture
def actions():
    return []


@pytest.fixture
def membership(actions):
    """Rank 1 of 4, without a master."""
    membership = Membership(actions, 0.0)
    membership.rank, membership.view = 1, first_view(4)
    return membership


def death(rank, group=WHOLE_JOB):
    return pb.Departure(rank=rank, group=group, kind=pb.Departure.DIED, blamed=[rank])


def sent(actions):
    return [action.message for action in actions if isinstance(action, SendToMaster)]


def gossiped(actions):
    return [action.departure for action in actions if isinstance(action, Gossip)]


def test_a_new_master_is_told_the_views_and_then_the_departures(membership, actions):
    own, view = pb.Departure(rank=1, group=GROUP), pb.NextView(group=GROUP, survivors=pack_ranks([0, 1]))
    membership.on_departure(death(3))
    membership.on_departure(death(3))
    membership.leave_group(own)
    membership.on_next_view(view)
    actions.clear()
    membership.connected()
    assert sent(actions) == [pb.FromRank(next_view=view), pb.FromRank(departure=death(3)), pb.FromRank(departure=own)]


def test_only_the_first_failure_in_a_group_is_passed_on_to_neighbours(membership, actions):
    finished = pb.Departure(rank=0)
    for departure in [finished, death(3), death(3), death(2), death(2, GROUP)]:
        membership.on_gossip(departure)
    assert gossiped(actions) == [death(3), death(2, GROUP)]
    assert [message.departure for message in sent(actions)] == [finished, death(3), death(2), death(2, GROUP)]
    assert membership.living == [1]


@pytest.mark.parametrize("has_master", [False, True])
def test_its_own_failure_is_gossiped_only_without_a_master(membership, actions, has_master):
    if has_master:
        membership.connected()
    failure = pb.Departure(rank=1, group=GROUP, kind=pb.Departure.FAILED, blamed=[1])
    membership.leave_group(failure)
    assert gossiped(actions) == ([] if has_master else [failure])
    assert membership.first_own_failure() == [failure]


def test_a_goodbye_has_the_exception_and_the_calls_of_closed_groups(membership):
    membership.leave_group(pb.Departure(rank=1, group=GROUP, completed={5: 9}))
    goodbye = membership.goodbye([{6: 2}], ValueError("bad"), "finished")
    assert (goodbye.group, goodbye.kind, goodbye.cause) == (WHOLE_JOB, pb.Departure.FAILED, "raised ValueError: bad")
    assert dict(goodbye.completed) == {5: 9, 6: 2}
    assert membership.goodbye([], None, "finished").kind == pb.Departure.FINISHED


def test_a_departure_threatens_only_its_ranks_groups_except_in_a_step(membership):
    membership.on_departure(death(3))
    pair = View(GROUP, 0, (0, 1))
    assert (membership.threatens(View.first(4)), membership.threatens(pair)) == (True, False)
    membership.is_in_step = True
    assert (membership.threatens(pair), membership.failure_notice) == (True, death(3))


def test_an_elastic_view_ends_all_news_of_the_one_before(membership, actions):
    membership.on_departure(death(3))
    view = pb.NextView(id=9, group=membership.view.id, survivors=pack_ranks([0, 1, 2, 4]), is_elastic=True)
    membership.on_next_view(view)
    membership.on_gossip(death(3))
    assert (membership.view, membership.departures, actions) == (view, [], [])
    assert set(membership.neighbours(4)) == {0, 2, 4}


def test_neighbours_are_at_powers_of_two_on_both_sides(membership):
    assert sorted(membership.neighbours(100)) == sorted((1 + way * 2**n) % 100 for way in (1, -1) for n in range(7))
