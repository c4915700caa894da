"""The launcher's decisions, without processes."""

import itertools

import pytest

from meshkit.launch.notes import Note
from meshkit.launch.supervisor import RankProcess, Supervisor

LIVENESS = 30


class Launch:
    """Two ranks that have begun steps()."""

    def __init__(self, budget, is_part=False):
        self.supervisor, self._pids = Supervisor(2, budget, is_part, LIVENESS), itertools.count(100)
        self._views = itertools.count()
        self.ranks = [self.start(local_rank) for local_rank in range(2)]
        self.view(*self.ranks)

    def start(self, local_rank):
        self.supervisor.started(process := RankProcess(local_rank, next(self._pids), True))
        return process

    def view(self, *members):
        view = {"job": "a", "number": next(self._views), "pids": [m.pid for m in members], "size": len(members)}
        for member in members:
            self.tell(member, Note.VIEW, member=member.pid - 100, **view)

    def tell(self, process, note, **fields):
        self.supervisor.on_note(process, note, fields, now=0)

    def finish(self, *members, is_early=False):
        for member in members:
            self.tell(member, Note.FINISHED, is_early=is_early)
            assert not self.supervisor.on_end(member, 0)


@pytest.mark.parametrize("status", [0, 1, -9])
def test_a_member_that_ends_in_mid_job_is_replaced_and_does_not_fail_a_job_that_finishes(status):
    launch = Launch(budget=1)
    assert launch.supervisor.on_end(launch.ranks[1], status)
    launch.view(launch.ranks[0], replacement := launch.start(1))
    launch.finish(launch.ranks[0], replacement)
    assert launch.supervisor.is_over() and launch.supervisor.final_failure() is None


def test_a_loss_behind_the_last_commit_fails_the_launch_and_is_not_replaced():
    launch = Launch(budget=5)
    launch.finish(launch.ranks[1])
    assert not launch.supervisor.on_end(launch.ranks[0], -9)
    assert launch.supervisor.final_failure().status == -9


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_rank_that_leaves_behind_the_last_commit_fails_the_launch_unless_all_do(is_alone):
    launch = Launch(budget=1)
    launch.finish(launch.ranks[0], is_early=True)
    launch.finish(launch.ranks[1], is_early=not is_alone)
    assert ("after the last commit" in str(launch.supervisor.final_failure())) == is_alone


@pytest.mark.parametrize("how", ["too slow", "frozen"])
def test_a_rank_that_is_given_up_behind_the_last_commit_fails_the_launch(how):
    launch = Launch(budget=5)
    launch.finish(launch.ranks[1])
    if how == "frozen":
        launch.supervisor.on_stopped(launch.ranks[0], LIVENESS, now=0)
    else:
        launch.tell(launch.ranks[1], Note.GIVEN_UP, pid=launch.ranks[0].pid)
    assert launch.supervisor.is_over() and "given up after the last commit" in launch.supervisor.final_failure().text


def test_a_script_that_steps_refuses_ends_the_launch_at_once():
    supervisor, ranks = (
        Supervisor(2, 5, False, LIVENESS),
        [RankProcess(local_rank, 100 + local_rank, True) for local_rank in range(2)],
    )
    list(map(supervisor.started, ranks))
    supervisor.on_note(ranks[1], Note.REFUSED, {}, now=0)
    assert not supervisor.on_end(ranks[1], 1)
    assert supervisor.is_over() and supervisor.final_failure().rank == 1


def test_an_exception_behind_any_commit_fails_the_launch_however_the_job_goes_on():
    launch = Launch(budget=1)
    launch.tell(launch.ranks[0], Note.RAISED)
    assert launch.supervisor.on_end(launch.ranks[0], 1)
    launch.view(launch.ranks[1], replacement := launch.start(0))
    launch.finish(launch.ranks[1], replacement)
    assert (
        "rank 0" in launch.supervisor.final_failure().text
        and "after a commit" in launch.supervisor.final_failure().text
    )


@pytest.mark.parametrize(
    ("waits", "words"),
    [({"at_least": 2, "for_founder": False}, "1 of the 2 ranks"), ({"at_least": 1, "for_founder": True}, "rank 0")],
)
@pytest.mark.parametrize("is_part", [False, True])
def test_it_waits_for_no_replacement_that_only_it_could_start(waits, words, is_part):
    launch = Launch(budget=0, is_part=is_part)
    assert not launch.supervisor.on_end(launch.ranks[0], 1)
    assert launch.supervisor.dead_end() is None
    launch.tell(launch.ranks[1], Note.WAITS, **waits)
    dead_end = launch.supervisor.dead_end()
    assert dead_end is None if is_part else words in dead_end


def test_a_process_that_stays_stopped_is_killed_and_not_waited_for():
    launch = Launch(budget=0)
    frozen = launch.ranks[1]
    for seconds in (LIVENESS - 1, None, LIVENESS - 1):
        launch.supervisor.on_stopped(frozen, seconds, now=7)
    assert frozen.is_in_the_job
    launch.supervisor.on_stopped(frozen, 1, now=7)
    assert frozen.kill_at == 7
    launch.view(launch.ranks[0])
    launch.finish(launch.ranks[0])
    assert launch.supervisor.is_over() and launch.supervisor.final_failure() is None
