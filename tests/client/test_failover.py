"""Where ranks look for an embedded master that has died, and who starts the next."""

import pytest

from meshkit.client.failover import FailoverOrder
from meshkit.client.reachability import ProbeResult

HOSTS = {0: "a", 1: "a", 2: "b", 3: "b", 4: "c"}


def sweep(rank, away, living=tuple(HOSTS), found=None, can_move=True):
    """Returns the hosts at which the rank finds or starts a master. None is the first master's address."""
    order, found = FailoverOrder(rank, HOSTS, can_move), found or {}

    def look(epochs):
        return [found.get(order.host_at(epoch), ProbeResult.VACANT) for epoch in epochs]

    return [order.host_at(epoch) for epoch in order.sweep(living, away, look, start=lambda epoch: True)]


@pytest.mark.parametrize(("rank", "turn"), [(0, 0), (1, 1), (2, 2), (3, 3), (4, 4)])
def test_each_rank_starts_a_master_only_after_those_ahead_have_had_their_turn(rank, turn):
    assert (sweep(rank, turn - 0.1), sweep(rank, turn)) == ([], [HOSTS[rank]])


def test_a_host_that_is_silent_or_whose_ranks_have_left_gets_no_turn():
    assert sweep(2, 0, found={"a": ProbeResult.SILENT}) == sweep(2, 0, living=[2, 3, 4]) == ["b"]


def test_masters_that_answer_are_tried_in_the_same_order_by_all():
    found = {"c": ProbeResult.MASTER, "b": ProbeResult.MASTER}
    assert sweep(1, 0, found=found) == sweep(4, 0, found=found) == ["b", "c"]


def test_a_master_that_cannot_move_is_started_again_where_it_was():
    assert sweep(0, 0, can_move=False) == [None]
