"""What the master says of a rank."""

from meshkit.master.member import Member
from meshkit.master.wording import SILENT, describe_member


def test_only_a_rank_that_has_been_asked_is_said_not_to_answer():
    member = Member(1, connection=1)
    assert describe_member(member) == "has not told its line yet"
    member.asked_at = 1.0
    assert describe_member(member) == SILENT
