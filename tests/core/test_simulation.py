"""The short form of `make simulate`, and proof that it finds the faults that it is there for."""

import pytest

from meshkit.client.actions import SendToMaster
from meshkit.client.membership import Membership
from meshkit.master import attempt, member

import simulation


def test_seeded_histories_end_with_right_results_right_culprits_and_one_list_of_survivors():
    tally, failures = simulation.play([*range(250), 960])
    assert failures == []
    assert min(tally[event] for event in ("kill", "freeze", "restarts", "views", "PeerLostError")) > 30
    assert tally["MeshTimeoutError"] and tally["MismatchError"]


def first_failure(*likely):
    """The `likely` seeds only save time."""
    return next((failure for seed in [*likely, *range(3000)] for failure in simulation.play([seed])[1]), "none")


@pytest.fixture
def departures_before_views(monkeypatch):
    """The order in which a master that did not wait for a rank's last word would go wrong."""
    connected = Membership.connected

    def in_that_order(membership):
        connected(membership)
        membership._actions.sort(
            key=lambda action: isinstance(action, SendToMaster) and action.message.HasField("next_view")
        )

    monkeypatch.setattr(Membership, "connected", in_that_order)


def test_the_master_gives_one_list_to_ranks_that_repeat_their_departures_first(departures_before_views):
    assert simulation.play(range(100))[1] == []


def test_it_finds_the_second_list_of_a_master_that_does_not_wait_for_them(departures_before_views, monkeypatch):
    monkeypatch.setattr(member.Member, "caught_up", property(lambda _: True, lambda *_: None))
    assert "SECOND LIST OF SURVIVORS" in first_failure(1811, 2009, 2031)


def test_it_finds_the_hang_of_a_master_that_loses_nobody(monkeypatch):
    monkeypatch.setattr(attempt.Attempt, "_find_losses", lambda *_: None)
    assert "HANG" in first_failure()
