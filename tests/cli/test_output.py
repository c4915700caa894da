"""The commands' logic that needs no master."""

import pytest

from meshkit.cli import doctor, status
from meshkit.v1 import master_pb2 as pb


@pytest.mark.parametrize("size", range(2, 8))
def test_the_doctor_measures_each_pair_of_neighbours_once_and_no_rank_twice_in_a_turn(size):
    pairs = []
    for turn in range(3):
        in_turn = [{rank, (rank + 1) % size} for rank in range(size) if doctor._turn_of(rank, size) == turn]
        assert len(set().union(*in_turn)) == 2 * len(in_turn)
        pairs += in_turn
    assert len(pairs) == (1 if size == 2 else size)


def test_status_gives_alike_ranks_one_row_only_in_a_large_job():
    def rows(size):
        ranks = [pb.RankStatus(rank=rank, state="lost" if rank == 0 else "running") for rank in range(size)]
        return status._show_job(pb.JobStatus(job="job", stage="running", ranks=ranks)).splitlines()[1:]

    assert rows(3) == ["  rank 0: lost", "  rank 1: running", "  rank 2: running"]
    assert rows(100) == ["  rank 0: lost", "  ranks 1-99: running"]
