"""A rank's lease, on a simulated clock."""

import math

from meshkit.client.lease import Lease
from meshkit.v1 import master_pb2 as pb


def test_a_lease_counts_from_the_request_and_is_short_in_its_last_quarter():
    lease = Lease()
    assert (lease.allows_commit(0), lease.seconds_left(0)) == (False, -math.inf)
    lease.on_answer(pb.Lease(asked_at=100, seconds=20))
    assert [lease.allows_commit(now) for now in (101, 119.9, 120)] == [True, True, False]
    assert [lease.is_short(now) for now in (114.9, 115)] == [False, True]
    assert lease.renewal_interval(101) == 5 > 1 > lease.renewal_interval(115)


def test_a_denial_keeps_the_lease_that_runs_but_is_no_renewal():
    lease = Lease()
    lease.on_answer(pb.Lease(asked_at=100, seconds=20))
    lease.on_answer(pb.Lease(asked_at=105, reason="not yet"))
    assert (lease.denial, lease.allows_commit(106), lease.allows_commit(106, renewed_since=105)) == (
        "not yet",
        True,
        False,
    )
