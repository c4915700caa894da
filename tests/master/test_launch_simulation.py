"""The short form of the simulation of several launches, and proof that it finds the faults that it is there for."""

import pytest

from meshkit.client.lease import Lease
from meshkit.master import lobby, names
from meshkit.master.attempt import Attempt

import simulated_launches


def test_seeded_histories_never_mix_two_launches_nor_commit_in_two_versions():
    # In the next two a lease runs out during a task, and in the last a rank is cut off before its Formed comes.
    tally, failures = simulated_launches.play([*range(60), 320, 658, 6997])
    assert failures == []
    events = ("replace all", "restarts", "pauses", "refusals", "arrivals", "versions that follow another")
    assert min(tally[event] for event in events) > 10
    assert tally["ranks superseded"] and tally["dismissals"]


def finds(words, likely):
    """The `likely` seed only saves time."""
    return any(words in failure for seed in [likely, *range(1000)] for failure in simulated_launches.play([seed])[1])


def test_it_finds_the_mixing_of_a_master_that_knows_only_names(monkeypatch):
    monkeypatch.setattr(lobby, "_key", lambda holder: holder.job)
    assert finds("TWO LAUNCHES IN ONE CALL", 41)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "seed"),
    [
        (Lease, "seconds_left", lambda *_: 1.0, 183),
        (names.Names, "_earlier_leases_end", lambda *_: 0.0, 39),
        (Attempt, "is_over", lambda attempt, now: not attempt.connected, 399),
    ],
    ids=["a rank ignores its lease", "a new master ignores the last one's", "a master ignores its own"],
)
def test_it_finds_the_second_version(monkeypatch, owner, name, fault, seed):
    monkeypatch.setattr(owner, name, fault)
    assert finds("TWO VERSIONS COMMIT", seed)
