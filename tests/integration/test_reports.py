"""What a job that uses meshkit's own calls leaves behind when it fails, and that it leaves nothing otherwise."""

import json
import os
import re
import subprocess
import time

import pytest

import meshkit
from meshkit.transport import sockets

from .test_service import MARKUP, Elements, fetch
from harness import BIN, heavy, until

HOSTILE = "<b>\x1b[2J\nforged"


def last(lab, *flags, **variables):
    return lab.start([BIN / "meshkit", "status", "--last", *flags], **variables)


def ended(lab):
    until(lambda: not lab.living(), "the job and its master to end")


def fail_on_rank_1(rank):
    meshkit.barrier()
    if rank == 1:
        raise ValueError("no")
    meshkit.barrier()


def test_an_exception_under_meshkit_run_with_hostile_text_everywhere(lab):
    script = f"""
        import meshkit
        def check():
            raise ValueError({HOSTILE!r})
        meshkit.all_gather("the payload", tag={HOSTILE!r})
        check() if meshkit.rank() == 1 else meshkit.barrier()
    """
    run = [BIN / "meshkit", "run", "-n", 2, lab.script(script, f"{HOSTILE}.py")]
    assert lab.start(run, MESHKIT_TOKEN="hunter2").wait() == 1
    ended(lab)
    (report,) = lab.reports()
    escaped, culprit = ascii(HOSTILE)[1:-1], report["ranks"][1]
    assert report["first_cause"] == {
        "text": f"rank 1 ({os.uname().nodename}, pid {culprit['pid']}) raised ValueError: {escaped}",
        "ranks": [1],
    }
    assert (culprit["stack"][0], culprit["last_calls"]) == (f"{escaped}.py:4 in check", [f"all_gather('{escaped}')"])
    assert not re.search("hunter2|the payload", json.dumps(report))
    text = last(lab, "--stacks").succeed()
    assert (text.count(escaped) >= 3, "\x1b" in text, "\nforged" in text) == (True, False, False)
    assert json.loads(last(lab, "--json").succeed()) == report
    unread = lab.start(["sh", "-c", f"{BIN / 'meshkit'} status --last | true"])
    assert (unread.wait(), unread.stderr) == (0, "")


def test_the_page_lists_a_failed_job_and_keeps_its_text_as_text(lab):
    master = lab.master("--http-port", 0)
    code = compile(f"meshkit.barrier({MARKUP!r}); raise ValueError({MARKUP!r})", f"/{MARKUP}.py", "exec")
    for rank in lab.ranks(lambda rank: exec(code, {"meshkit": meshkit}), 2, master=master, MESHKIT_JOB=MARKUP):
        rank.error(ValueError)

    def final_page():
        page = Elements(fetch(master.page))
        # The job's name, the exception, and the path in the stack that both ranks share.
        return page.text.partition("Recently failed")[2].count(ascii(MARKUP)[1:-1]) == 3 and page

    until(lambda: "is over" in master.stderr)
    page = until(final_page, "the next tick to file the report", deadline=10)
    assert not {"img", "script"} & {tag for tag, _ in page.found}
    assert sorted(each["class"] for _, each in page.found if "title" in each) == ["awaited", "failed"]
    assert [MARKUP[:-4] in attributes["title"] for _, attributes in page.found if "title" in attributes] == [True] * 2


@pytest.mark.parametrize("fault", ["sigterm", *(pytest.param(f, marks=pytest.mark.heavy) for f in ("kill", "timeout"))])
def test_a_stalled_job_that_ends_badly(lab, flags, fault):
    def load_shard():
        flags.set("stalled")
        time.sleep(4 if fault == "timeout" else 100)

    def work(rank):
        meshkit.init()
        load_shard() if rank == 1 else meshkit.barrier("step", timeout=2.5 if fault == "timeout" else None)

    ranks = lab.ranks(work, 2)
    flags.wait("stalled")
    time.sleep(2.5)  # to ask the master whether it has the stacks would be to fetch them
    for process in {"kill": [ranks[1].popen], "sigterm": lab.living()}.get(fault, []):
        process.kill() if fault == "kill" else process.terminate()
    [rank.wait() for rank in ranks], ended(lab)
    (report,) = lab.reports()
    cause = {"kill": "is gone", "timeout": "the timeout of 2.5 s", "sigterm": "was sent SIGTERM"}[fault]
    assert (cause in report["first_cause"]["text"], report["first_cause"]["ranks"]) == (True, [1])
    assert re.search(r"in barrier\('step'\) .* for rank 1:\n  rank 1 .* in load_shard", last(lab).succeed())
    assert report["ranks"][1]["stack"][0].endswith(" in load_shard")


def test_the_stall_is_kept_if_a_peer_notices_a_death_before_the_master_does(lab):
    def load_shard():
        time.sleep(2.5)
        sockets.release_in_child()  # all but the stream to the master
        time.sleep(100)

    def work(rank):
        meshkit.barrier()
        load_shard() if rank == 1 else meshkit.barrier("step")

    ranks = lab.ranks(work, 2)
    ranks[0].error(meshkit.PeerLostError)
    ranks[1].popen.kill(), ended(lab)
    (report,) = lab.reports()
    assert re.search(r"waited [\d.]+ s in barrier\('step'\) .* for rank 1:", report["conclusions"][1])


HANDLES = "try: {}['key']\nexcept KeyError: meshkit.shutdown(); "


@pytest.mark.parametrize(
    "ending",
    [
        HANDLES + "sys.exit(0)",
        HANDLES + "os._exit(0)",
        HANDLES + "assert meshkit.all_reduce(1) == 2",
        *heavy(
            HANDLES + "until(lambda: threading.active_count() == 1)",
            "try:\n try: {}['key']\n finally: meshkit.shutdown()\nexcept KeyError: pass",
            "try: raise KeyboardInterrupt\nexcept KeyboardInterrupt: group.close(); meshkit.shutdown()",
            "for step in meshkit.steps({}, total=1):\n with step: pass\n" + HANDLES,
        ),
    ],
)
def test_a_job_that_shuts_down_beside_an_exception_and_gets_over_it_leaves_nothing(lab, ending):
    start = "import os, sys, threading, meshkit\nfrom harness import until\ngroup = meshkit.init()\nmeshkit.barrier()\n"
    job = lab.start([BIN / "meshkit", "run", "-n", 2, lab.script(start + ending)])
    assert (job.succeed(), job.stderr) == ("", "")
    ended(lab)
    assert lab.reports() == []


def test_an_exception_that_ends_all_ranks_behind_a_shutdown_is_reported(lab):
    def work(rank):
        try:
            meshkit.barrier()
            {}["key"]
        finally:
            meshkit.shutdown()

    for rank in lab.ranks(work, 2):
        rank.error(KeyError)
    ended(lab)
    (report,) = lab.reports()
    assert report["first_cause"]["text"].endswith("raised KeyError: 'key'")
    assert [rank["state"] for rank in report["ranks"]] == ["failed", "failed"]


def test_an_exception_that_was_got_over_hides_no_later_failure(lab, flags):
    def work(rank):
        meshkit.barrier()
        if rank == 0:
            flags.wait("left")
            raise OSError("disk full")
        try:
            {}["key"]
        except KeyError:
            meshkit.shutdown()
        flags.set("left")

    failing, sound = lab.ranks(work, 2)
    failing.error(OSError), sound.value(), ended(lab)
    (report,) = lab.reports()
    assert report["first_cause"]["text"].endswith("raised OSError: disk full")


def test_a_job_that_gets_over_a_loss_leaves_nothing(lab):
    def work(rank):
        try:
            fail_on_rank_1(rank)
        except meshkit.PeerLostError:
            until(lab.reports)
            return meshkit.shrink().all_reduce(1)

    ranks = lab.ranks(work, 3)
    assert (ranks[0].value(), ranks[2].value()) == (2, 2)
    ended(lab)
    nothing = last(lab)
    assert (lab.reports(), nothing.wait(), "there is no report in" in nothing.stderr) == ([], 1, True)


@pytest.mark.parametrize(
    "folder", ["full", *(pytest.param(f, marks=pytest.mark.heavy) for f in ("none", "a file", "read-only"))]
)
def test_a_master_that_cannot_write_serves_on_and_still_tells_the_last_report(lab, folder):
    prefix, path = (), lab.directory / "reports"
    if folder == "a file":
        path.touch()
    elif folder != "none":
        path.mkdir()
        options, fill = ("size=4k", f"cat /dev/zero > {path}/all") if folder == "full" else ("ro", "true")
        prefix = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs -o {options} none {path} && ({fill}; "$@")', "sh"]
        if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
            pytest.skip("this needs the right to mount")
    master = lab.master("--report-dir", "none" if folder == "none" else path, prefix=prefix)
    lab.ranks(fail_on_rank_1, 2, master=master)[0].error(meshkit.PeerLostError)
    until(lambda: folder == "none" or "its report cannot be written" in master.stderr)
    assert "raised ValueError: no" in last(lab, "--master", master.address).succeed()
    assert lab.values(lambda rank: meshkit.all_reduce(1), 2, master=master, MESHKIT_JOB="next") == [2, 2]
    assert (lab.reports(), "Traceback" in master.stderr) == ([], False)
