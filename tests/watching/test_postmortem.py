"""A failed job gets its report however short its life is."""

import pytest

from meshkit.master.state_machine import Master
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.postmortem import Postmortems


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("launches", [1, 2])
def test_jobs_that_begin_and_fail_between_two_ticks_are_reported_once_each(watched, launches):
    master, filed = Master(1 << 20), []
    postmortems = Postmortems(master, lambda name, job, report: filed.append(report["first_cause"]["text"]))
    for pid in range(1, launches + 1):
        hello = pb.Hello(job="short", world_size=1, join_id=pid, host="h", pid=pid)
        hello.max_message_size, hello.liveness_timeout, hello.launch = 1 << 20, 5, f"launch {pid}"
        opening = {"watcher": pb.Watcher(hello=hello, stall_warning=30)} if watched else {"hello": hello}
        failure = pb.Departure(kind=pb.Departure.FAILED, blamed=[0], cause="raised ValueError")
        master.receive(pid, "there", pb.FromRank(**opening), 0)
        master.receive(pid, "there", pb.FromRank(peer_info=pb.PeerInfo(host="h")), 0)
        master.receive(pid, "there", pb.FromRank(departure=failure), 0)
        master.dropped(pid, 0)
    for now in (0.05, 0.1):
        master.tick(now)
        postmortems.tick(now)
    assert master.is_idle
    assert sorted(filed) == [f"rank 0 (h, pid {pid}) raised ValueError" for pid in range(1, launches + 1)]
