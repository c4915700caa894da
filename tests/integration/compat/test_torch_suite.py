"""The distributed tests that ship in torch's wheel: what passes on Gloo passes on meshkit, or is a listed limit."""

import collections
import json
import re

import pytest

from environments import environment
from harness import HERE, ROOT

RUNNER = HERE / "torch_suite.py"
SHARES = 2


@pytest.mark.heavy
@pytest.mark.timeout(2400)
def test_torchs_own_suite(lab, capsys):
    python = environment("torch-suite", "torch==2.13.0", "expecttest") / "python"
    master = lab.master()  # to start one for each test would double the time
    by_name = {}
    for size in (3, 4, 8):  # the larger worlds run only what asks for one
        names = [
            name for name, row in by_name.items() if row["gloo"][0] == "skipped" and "world size" in row["gloo"][1]
        ]
        reports = [lab.directory / f"report-{size}-{share}" for share in range(SHARES)]
        commands = [[python, RUNNER, report, size, f"{n}/{SHARES}", *names] for n, report in enumerate(reports)]
        for runner in [lab.start(command, MESHKIT_MASTER=master.address) for command in commands]:
            runner.succeed(1200)
        lines = [line for report in reports for line in report.read_text().splitlines()]
        by_name |= {row["test"]: row for row in map(json.loads, lines)}
    rows = by_name.values()
    counts = {backend: collections.Counter(row[backend][0] for row in rows) for backend in ("gloo", "meshkit")}
    with capsys.disabled():
        for backend, count in counts.items():
            print(f"\n{backend}: {count['passed']} passed, {count['failed']} failed, {count['skipped']} skipped")

    worse = {row["test"]: row["meshkit"][1] for row in rows if row["gloo"][0] == "passed" != row["meshkit"][0]}
    limits = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/migrating/torch-distributed.md").read_text()))
    assert counts["gloo"]["passed"] > 100, "the suite itself does not work here"
    assert worse.keys() == limits, "\n".join(f"{name}: {worse.get(name, 'passes')}" for name in worse.keys() ^ limits)
