"""How the master asks ranks where they are."""

import pytest

from meshkit.master.member import Member
from meshkit.master.surveys import Surveys
from meshkit.v1 import master_pb2 as pb


@pytest.fixture
def members():
    """Rank 3 has no stream."""
    return [Member(rank, connection=None if rank == 3 else rank) for rank in range(4)]


@pytest.fixture
def asked():
    return []


@pytest.fixture
def surveys(members, asked):
    return Surveys(members, lambda member, message: asked.append(member.rank))


def test_a_rank_is_silent_only_once_no_answer_has_come_for_a_second(surveys, members, asked):
    survey = surveys.start(members, pb.StateRequest(), 0)
    for rank, now in [(0, 0.9), (1, 1.8)]:
        surveys.on_answer(members[rank], pb.RankState(), now)
    assert (asked, survey.is_pending(2.7), members[2].is_silent) == ([0, 1, 2], True, False)
    assert (survey.is_pending(2.8), [member.is_silent for member in members]) == (False, [False, False, True, False])
    surveys.on_answer(members[2], pb.RankState(), 3)
    assert not members[2].is_silent


def test_an_answer_about_another_sequence_does_not_count_and_a_timeout_ends_the_survey(surveys, members):
    survey = surveys.start(members[:2], pb.StateRequest(sequence=5), 0, timeout=0.5, same_sequence=True)
    surveys.on_answer(members[0], pb.RankState(sequence=5, entered=3), 0.1)
    surveys.on_answer(members[1], pb.RankState(), 0.1)
    assert (survey.is_pending(0.4), survey.is_pending(0.5)) == (True, False)
    assert {rank: state.entered for rank, state in survey.answers.items()} == {0: 3}


def test_a_job_is_surveyed_again_only_while_it_is_in_trouble(surveys, asked):
    surveys.schedule_refresh(1)
    times = []
    for now in range(200):
        surveys.tick(now, now < 70, pb.StateRequest())
        if asked:
            times.append(now)
            asked.clear()
    assert times == [1, 31, 61]
