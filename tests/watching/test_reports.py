"""The stored format, and the folder."""

import json
import stat
from datetime import datetime, timedelta, timezone

import pytest

from meshkit import MeshError
from meshkit.watching import reports

from harness import ROOT

# As 0.2.0 wrote it. Every later release must show it.
FORMAT_1 = {
    "format": 1, "meshkit": "0.2.0", "time": "2026-03-01T02:03:04.000005+00:00", "job": "nightly", "stage": "watched",
    "world_size": 1, "first_cause": {"text": "rank 0 (a, pid 7) raised E", "ranks": [0]}, "conclusions": ["first"],
    "ranks": [{
        "rank": 0, "host": "a", "pid": 7, "state": "failed", "call": "barrier()", "awaited": False, "late_by": 0.0,
        "transports": [], "stack": ["a.py:1 in f"], "last_calls": ["barrier()"], "ending": "raised E",
    }],
}  # fmt: skip


def test_format_1_opens_is_what_is_written_and_is_described():
    report = reports.decode(json.dumps(FORMAT_1 | {"a later field": 1}).encode(), "")
    details = [reports.RankDetails(["barrier()"], "raised E")]
    made = reports.make(reports.as_status(report), reports.time_of(report), "rank 0 (a, pid 7) raised E", [0], details)
    assert made | {"meshkit": "0.2.0"} == FORMAT_1 | {"owner": ""}
    manual = (ROOT / "docs/watching.md").read_text()
    assert [name for name in [*made, *made["ranks"][0]] if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "is damaged"), ("[]", "is damaged"), ('{"format": 1}', "is damaged"), ('{"format": 2}', "upgrade it")],
)
def test_a_report_that_cannot_be_read_says_why(text, words):
    with pytest.raises(MeshError, match=f"^the file .*{words}"):
        reports.decode(text.encode(), "the file")


def test_only_the_last_twenty_stay_and_only_their_user_can_read_them(tmp_path):
    folder, start = tmp_path / "reports", datetime(2026, 1, 1, tzinfo=timezone.utc)
    for day in range(23):
        reports.write(folder / reports.name_for(start + timedelta(day)), FORMAT_1 | {"job": str(day)})
        (folder / "report-of-mine.json").touch(0o600)
    assert (len(list(folder.iterdir())), reports.newest(folder)["job"]) == (21, "22")
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    for state, expected in [("/state", "/state/meshkit"), ("relative", "/home/someone/.local/state/meshkit")]:
        monkeypatch.setenv("XDG_STATE_HOME", state)
        assert str(reports.folder(None)) == expected


def test_a_report_that_is_withdrawn_while_the_folder_is_read_is_passed_over(tmp_path, monkeypatch):
    kept = tmp_path / reports.name_for(reports.time_of(FORMAT_1))
    reports.write(kept, FORMAT_1)
    monkeypatch.setattr(reports, "_reports_in", lambda folder: [kept, folder / "withdrawn.json"])
    assert reports.newest(tmp_path) == FORMAT_1
