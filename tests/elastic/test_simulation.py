"""The short form of the simulation of steps(), and proof that it finds the faults that it is there for."""

import pytest

from meshkit.elastic.progress import StepProgress
from meshkit.master import view_history

import simulated_steps


def test_seeded_histories_have_one_verdict_every_step_once_and_one_live_version():
    tally, failures = simulated_steps.play([*range(80), 575, 7224, 8667, 13778, 14110, 19005])
    assert failures == []
    assert min(tally[event] for event in ("kill", "cut", "arrivals", "moves", "restarts", "jobs finished")) > 10


def first_failure():
    return next((failure for seed in range(3000) for failure in simulated_steps.play([seed])[1]), "none")


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_it_finds_the_second_version_of_a_master_without_a_fence(monkeypatch):
    monkeypatch.setattr(view_history.ViewHistory, "shortfall", lambda *_: None)
    assert "TWO LIVE VERSIONS" in first_failure()


def test_it_finds_the_split_verdict_of_ranks_that_ignore_each_others_commits(monkeypatch):
    regroup = StepProgress._regroup

    def forgetful(progress, cause, **options):
        view = yield from regroup(progress, cause, **options)
        return type(view)(step=progress.step)

    monkeypatch.setattr(StepProgress, "_regroup", forgetful)
    assert "SPLIT VERDICT" in first_failure()
