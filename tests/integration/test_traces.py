"""`meshkit trace` on real jobs. The times that the ranks note themselves are the oracle."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import meshkit

from .test_service import MARKUP
from .test_slow_jobs import STATUS, communication, for_torch, spin
from environments import environment
from harness import BIN, HERE, heavy, until

DELAY = 0.02


def start_job(lab, kind="verbs", size=3, work=time.sleep, **options):
    """Each rank comes 20 ms after the one before, and returns when it began each call, by the wall clock."""
    flags = lab.flags

    def train(rank):
        end_step, starts, interval = communication(kind), [], sys.getswitchinterval()
        for number in itertools.count():
            work(DELAY * (1 + rank))
            stop = flags.is_set("stop")
            starts.append(time.time())
            if end_step(stop):
                return starts, sys.getswitchinterval() == pytest.approx(interval, rel=0.01)
            if number == 5:
                flags.set("running")

    ranks = lab.ranks(train, size, **for_torch(), **options)
    flags.wait("running")
    return ranks


def await_all(lab, master, size):
    """A watcher may connect after the first calls."""

    def connected():
        jobs = json.loads(lab.start([*STATUS, master.address]).succeed())["jobs"]
        return sum(rank["state"] != "absent" for job in jobs for rank in job["ranks"])

    until(lambda: connected() == size)


def trace(lab, master, *flags, **variables):
    return lab.start([BIN / "meshkit", "trace", "--master", master.address, *flags], **variables)


def read(lab, name="meshkit-trace.json"):
    whole = json.loads((lab.directory / name).read_text())
    return [event for event in whole["traceEvents"] if event["ph"] == "X"], whole["otherData"]


def clocks_apart(size):
    prefixes = [["unshare", "--time", "--monotonic", str(7 * rank)] for rank in range(size)]
    if subprocess.run([*prefixes[1], "true"], capture_output=True).returncode:
        pytest.skip("this user can make no time namespace")
    return [[*prefix, "--fork", "--kill-child"] for prefix in prefixes]


@pytest.mark.parametrize(
    ("kind", "work"), [("verbs", time.sleep), *heavy(("verbs", spin), ("watched", time.sleep), ("backend", time.sleep))]
)
def test_ranks_whose_clocks_differ_by_seconds_line_up(lab, flags, kind, work):
    master, size = lab.master(), 2 if work is spin else 3
    ranks = start_job(lab, kind, size, work, master=master, prefixes=clocks_apart(size))
    await_all(lab, master, size)
    command = trace(lab, master, "--seconds", 1.5)
    command.succeed()
    flags.set("stop")
    truth, intervals_are_back = zip(*(rank.value() for rank in ranks), strict=True)
    events, about = read(lab)
    assert {(event["pid"], "all_reduce" in event["name"]) for event in events} == {(rank, True) for rank in range(size)}
    assert (about["notes"], about["clock_error_us"] < 2000, all(intervals_are_back)) == ([], True, True)
    assert f"has {len(events)} calls of {size} ranks" in command.stderr
    offsets, lengths = [], []
    for rank in range(size):
        own = [event for event in events if event["pid"] == rank][1:-1]  # the first and the last may be cut
        numbers = [event["args"]["call"] for event in own]
        assert numbers == list(range(numbers[0], numbers[0] + len(own))) and len(own) > 10
        offsets.append(np.median([truth[rank][n - 1] - e["ts"] / 1e6 for n, e in zip(numbers, own, strict=True)]))
        lengths.append(np.median([event["dur"] / 1e6 for event in own]))
    assert np.ptp(offsets) < 0.002
    assert np.diff(lengths) == pytest.approx([-DELAY] * (size - 1), abs=0.005)


@pytest.mark.heavy
def test_overlapping_and_hanging_calls_a_frozen_rank_and_users_text(lab, flags):
    def work(rank):
        group = meshkit.init()
        if rank == 0:
            hanging = group.irecv(1, tag="never")
            flags.set("running")
            while not hanging.done():
                group.recv(1, tag=MARKUP)
        while rank == 1:
            time.sleep(0.01)
            group.send(1, 0, tag=MARKUP)
        time.sleep(100)

    master = lab.master()
    ranks = lab.ranks(work, 3, master=master, MESHKIT_JOB=MARKUP)
    flags.wait("running")
    ranks[2].signal(signal.SIGSTOP)
    command = trace(lab, master, "--seconds", 1, "--output", "other.json")
    command.succeed()
    events, about = read(lab, "other.json")
    assert about["notes"] == ["rank 2: it did not answer: it holds the GIL in native code, or is frozen"]
    assert (about["notes"][0] in command.stderr, (lab.directory / "other.json").stat().st_mode & 0o77) == (True, 0)
    (hanging,) = [event for event in events if event["name"] == "irecv('never')"]
    assert (hanging["args"]["unfinished"], hanging["dur"] > 0.9e6) == (True, True)
    assert f"send('{ascii(MARKUP)[1:-1]}')" in {event["name"] for event in events}
    for track in {event["tid"] for event in events}:
        spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in events if event["tid"] == track)
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


@pytest.mark.heavy
def test_what_is_refused_and_a_job_that_ends_meanwhile(lab, flags):
    def refusal(*arguments, **variables):
        command = trace(lab, master, *arguments, **variables)
        assert command.wait() != 0
        return command.stderr

    master = lab.master()
    ranks = start_job(lab, size=2, master=master)
    (lab.directory / "kept.json").write_text("kept")
    first = trace(lab, master, "--seconds", 100, "--job", "job")
    until(lambda: list(lab.directory.glob(".draft*")))
    assert "the token is wrong" in refusal("--output", "kept.json", MESHKIT_TOKEN="another's")
    assert "no job called 'other' is running" in refusal("--job", "other")
    assert "at most 600 s" in refusal("--seconds", "1h")
    assert "cannot write absent/trace.json" in refusal("--output", "absent/trace.json")
    assert "is being traced already" in refusal("--output", "kept.json")
    assert (lab.directory / "kept.json").read_text() == "kept"
    flags.set("stop")
    first.succeed(20)
    events, about = read(lab)
    assert max(event["args"]["call"] for event in events) == len(ranks[0].value()[0])
    assert about["notes"] == ["ranks 0, 1: its process left the job during the trace"]
    assert not list(lab.directory.glob(".draft*"))


@pytest.mark.heavy
def test_an_interrupted_trace_leaves_the_job_as_it_was(lab, flags):
    master = lab.master()
    ranks = start_job(lab, size=2, master=master)
    first = trace(lab, master, "--seconds", 100)
    until(lambda: list(lab.directory.glob(".draft*")))
    time.sleep(0.5)  # any moment would do, and this one is in the midst of it
    first.signal(signal.SIGINT)
    assert first.wait(5) == 130
    until(lambda: trace(lab, master, "--seconds", 0.1).wait() == 0)
    flags.set("stop")
    assert [(rank.value()[1], rank.stderr) for rank in ranks] == [(True, "")] * 2


@pytest.mark.heavy
def test_of_several_jobs_one_must_be_chosen(lab, flags):
    master = lab.master()
    for name in ("first", "second"):
        start_job(lab, size=2, master=master, MESHKIT_JOB=name)
    until(lambda: master.stderr.count("formed") == 2)
    command = trace(lab, master)
    assert (command.wait(), command.stderr.split()[-3:]) == (1, ["--job:", "first", "second"])
    trace(lab, master, "--seconds", 0.5, "--job", "second").succeed()
    assert read(lab)[1]["jobs"] == ["second"]


@pytest.mark.heavy
def test_a_watched_script_that_calls_meshkit_too_is_found_unaided_and_traced_whole(lab, flags):
    def work(rank):
        torchs, own = communication("watched ddp"), communication("verbs")
        for number in itertools.count():
            torchs(False)
            own(False)
            if number == 500:
                flags.set("running")

    lab.ranks(work, 2, MESHKIT_JOB=(name := f"both-{lab.directory.name}"), **for_torch())
    flags.wait("running")
    until(
        lambda: (
            (seen := lab.start([BIN / "meshkit", "status", "--job", name]).succeed()).count("waiting cost") == 2
            and "absent" not in seen
        )
    )
    lab.start([BIN / "meshkit", "trace", "--seconds", 6, "--job", name]).succeed()
    events, about = read(lab)
    assert (sorted(about["jobs"]), about["notes"]) == ([name, f"{name}/torch"], [])
    for rank, verb in itertools.product((0, 1), ("all_reduce", "all_reduce()")):
        numbers = sorted(event["args"]["call"] for event in events if (event["pid"], event["name"]) == (rank, verb))
        assert numbers == list(range(numbers[0], numbers[-1] + 1)) and len(numbers) > 100


@pytest.mark.heavy
def test_a_trace_of_very_many_calls_is_cut_short_and_says_so(lab, flags):
    def work(rank):
        alone = meshkit.new_group([rank])  # so a busy machine makes it no slower
        flags.set("running")
        while True:
            alone.barrier()

    master = lab.master()
    lab.ranks(work, 2, master=master)
    flags.wait("running")
    trace(lab, master, "--seconds", 100).succeed()
    events, about = read(lab)
    assert (len(events), about["notes"]) == (400_000, ["ranks 0, 1: only its first 200,000 calls are in the trace"])


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_perfettos_own_trace_processor_finds_every_call(lab):
    if not shutil.which("node"):
        pytest.skip("node is not on the PATH")
    python = environment("perfetto", "perfetto==0.59.1", "viztracer==1.1.1") / "python"
    master = lab.master()
    start_job(lab, "watched ddp", master=master)  # its buckets overlap
    await_all(lab, master, 3)
    trace(lab, master, "--seconds", 2).succeed()
    calls = (
        "select printf('%d %s %d %d', pid, slice.name, ts / 1000, dur / 1000) from slice "
        "join thread_track on track_id = thread_track.id join thread using (utid) join process using (upid)"
    )
    problems = "select name from stats where value > 0 and severity != 'info'"
    found = lab.start([python, HERE / "trace_processor.py", "meshkit-trace.json", calls, problems]).succeed()
    written = [f"{event['pid']} {event['name']} {event['ts']} {event['dur']}" for event in read(lab)[0]]
    assert (list(map(sorted, json.loads(found))), len(written) > 30) == ([sorted(written), []], True)
