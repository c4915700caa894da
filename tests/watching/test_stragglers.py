"""The real master's account, fed by simulated jobs whose injected delays are the oracle."""

import re

import numpy as np
import pytest

from meshkit.master import job_status
from meshkit.master.effects import SendMessage
from meshkit.master.state_machine import Master
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis import lateness_chart

from harness import heavy

SLOT, PERIOD, REPORT = 0.02, 0.25, 6.5
LOAD, COMPUTE = "train.py:31 in load_batch", "model.py:8 in forward"


class Job:
    """Each step loads, computes, waits for the last rank, and transfers. Waits are sampled, as a watcher's are.

    `delay(step, time)` gives each rank's extra seconds of loading.
    """

    def __init__(self, seed, size, seconds, delay, step=0.1, transfer=0.002, unevenness=0.01):
        self.random = random = np.random.default_rng(seed)
        starts, loads, works, delays = [0.0], [], [], []
        while starts[-1] < seconds + 2 * REPORT:
            delays.append(np.zeros(size) + delay(len(loads), starts[-1]))
            loads.append(0.2 * step + delays[-1])
            works.append(loads[-1] + 0.8 * step * random.lognormal(0, unevenness, size))
            starts.append(starts[-1] + works[-1].max() + transfer)
        self.starts, self.loads, self.works, self.delays = map(np.array, (starts, loads, works, delays))
        self.master, self.now, self.warnings = Master(1 << 20), 0.0, []
        self.periods = [self._periods(rank) for rank in range(size)]
        self.reported, self.due = [0] * size, random.uniform(0, REPORT, size)
        for rank in range(size):
            hello = pb.Hello(job="job", rank=rank, world_size=size, join_id=rank, host=f"node{rank}", pid=1 + rank)
            hello.liveness_timeout, hello.max_message_size = 60, 1 << 20
            self.master.receive(rank, "", pb.FromRank(watcher=pb.Watcher(hello=hello, stall_warning=30)), 0)

    def _periods(self, rank):
        """The ends of the periods, and the running totals there: of calls, and of samples in each part of a step."""
        slots = np.arange(int(self.starts[-1] / SLOT))
        times = SLOT * (slots + self.random.random(len(slots)))
        steps = np.searchsorted(self.starts, times, "right") - 1
        into = times - self.starts[steps]
        parts = (into >= self.loads[steps, rank]).astype(int) + (into >= self.works[steps, rank])
        checks = slots[self.random.integers(10) :: round(PERIOD / SLOT)]
        ends = checks[1:][np.diff(steps[checks]) > 0]
        return times[ends], steps[ends], *(SLOT * np.cumsum(parts == part)[ends] for part in range(3))

    def report(self, rank):
        ends, calls, loading, computing, waiting = self.periods[rank]
        first, last = self.reported[rank], np.searchsorted(ends, self.now) - 1
        if last > first:
            self.reported[rank], span = last, slice(first, last + 1)
            timings = pb.Timings(seconds=np.diff(ends[span]), waited=np.diff(waiting[span]), age=self.now - ends[last])
            timings.calls.extend(np.diff(calls[span]).tolist())
            timings.locations.add(frame=LOAD, seconds=loading[last] - loading[first])
            timings.locations.add(frame=COMPUTE, seconds=computing[last] - computing[first])
            self.master.receive(rank, "", pb.FromRank(timings=timings), self.now)

    def run_until(self, time):
        while self.due.min() <= time:
            rank = int(self.due.argmin())
            self.now, self.due[rank] = self.due[rank], self.due[rank] + REPORT
            self.report(rank)
            for effect in self.master.effects:
                assert not (isinstance(effect, SendMessage) and effect.message.HasField("refusal")), effect
                if isinstance(effect, SendMessage) and effect.message.warning:
                    self.warnings.append((self.now, effect.message.warning))
            self.master.effects.clear()
        self.now = time

    def status_at(self, time):
        self.run_until(time)
        for rank in range(len(self.periods)):
            self.report(rank)
        (job,) = job_status.report(self.master, False, time)
        return job

    def share_lost(self, since, until):
        """To the injected delays."""
        steps = (self.starts[:-1] >= since) & (self.starts[1:] <= until)
        return self.delays[steps].max(axis=1).sum() / np.diff(self.starts)[steps].sum()


def slow(rank, size, by, since=0, until=np.inf):
    return lambda step, time: by * (np.arange(size) == rank) * (since <= time < until)


def named(job):
    return job.waiting.straggler if job.waiting.HasField("straggler") else None


@pytest.mark.parametrize("onset", [0, 100])
@pytest.mark.parametrize(("size", "step"), [(2, 0.1), (3, 0.02), (4, 0.3), (8, 2.0), (32, 0.1), *heavy((256, 0.5))])
def test_a_rank_that_is_a_tenth_slower_is_named_within_a_minute(size, step, onset):
    for seed in range(5):
        rank = seed % size
        job = Job(seed, size, onset + 60, slow(rank, size, step / 10, since=onset), step, transfer=step / 50)
        seen = job.status_at(onset + 58)
        assert (named(seen), seen.waiting.location) == (rank, LOAD), seen.conclusions
        assert seen.waiting.cost == pytest.approx(job.share_lost(onset, onset + 58), rel=0.2)
        assert [each.rank for each in seen.ranks if each.late_by] == [rank]
        assert seen.ranks[rank].late_by == pytest.approx(step / 10, rel=0.2)


def test_the_sentence():
    (text,) = Job(0, 8, 90, slow(5, 8, 0.03)).status_at(90).conclusions
    assert re.fullmatch(
        rf"waiting cost 2[1-4]% of the last minute; rank 5 \(node5\) came last throughout, mostly at {LOAD}", text
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_time_of_transfers_counts_against_nobody(seed):
    job = Job(seed, 4, 60, slow(1, 4, 0.06), step=0.3, transfer=0.2)
    seen = job.status_at(60)
    assert (named(seen), seen.waiting.cost) == (1, pytest.approx(job.share_lost(0, 60), rel=0.2))
    assert re.search("all ranks waited a further 3.%$", seen.conclusions[0])


@pytest.mark.parametrize("seed", range(5))
def test_a_rank_that_has_just_become_slow_is_judged_by_the_time_since(seed):
    job = Job(seed, 3, 80, slow(1, 3, 0.03, since=70))
    seen = job.status_at(80)
    assert (named(seen), seen.waiting.seconds) == (1, pytest.approx(10, abs=4))
    assert seen.waiting.cost == pytest.approx(job.share_lost(70, 80), rel=0.25)


def test_a_rank_that_has_recovered_is_forgotten_and_the_next_is_named():
    first, second = slow(0, 4, 0.03, until=100), slow(2, 4, 0.03, since=200)
    job = Job(0, 4, 260, lambda *when: first(*when) + second(*when))
    assert [named(job.status_at(time)) for time in (100, 165, 260)] == [0, None, 2]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("earlier_delay", [0.05, 0.3])
def test_a_rank_that_stays_late_is_named_whoever_was_late_before(seed, earlier_delay):
    first, second = slow(1, 3, earlier_delay, since=29, until=60), slow(2, 3, 0.05, since=60)
    job = Job(seed, 3, 110, lambda *when: first(*when) + second(*when))
    for time in range(82, 110, 4):
        seen = job.status_at(time)
        assert (named(seen), seen.waiting.location) == (2, LOAD), (time, seen.conclusions)
        assert seen.waiting.cost == pytest.approx(job.share_lost(60, time), rel=0.2)


def test_a_job_that_makes_no_more_calls_is_not_described_by_its_past():
    job = Job(0, 3, 70, slow(1, 3, 0.03))
    job.status_at(70)
    for rank, line in enumerate([LOAD, LOAD, COMPUTE]):
        job.master.receive(rank, "", pb.FromRank(rank_state=pb.RankState(own_frames=[line])), 110)
    present, past = job_status.report(job.master, False, 110)[0].conclusions
    assert present.splitlines() == [
        "the job's last call was seen 40 s ago:",
        f"  ranks 0, 1 (rank 0 is node0, pid 1): at {LOAD}",
        f"  rank 2 (node2, pid 3): at {COMPUTE}",
    ]
    assert re.match(r"waiting cost 2\d% of the minute up to the job's last call; rank 1 ", past)


@pytest.mark.parametrize("size", [2, 3, 4, 32])
@pytest.mark.parametrize("steps_each", [1, 7, 50, 100])
def test_a_delay_that_rotates_is_no_one_ranks(size, steps_each):
    job = Job(size, size, 120, lambda step, time: 0.03 * (np.arange(size) == step // steps_each % size))
    for time in range(45, 120, 7):
        seen = job.status_at(time)
        assert seen.conclusions[0].endswith("no one rank is the cause"), (time, seen.conclusions)
        # The late rank of the moment does not wait, and each is that in turn.
        assert seen.waiting.share == pytest.approx(job.share_lost(0, time) * (1 - 1 / size), abs=0.07)


def test_a_slow_host_is_named_with_all_its_ranks():
    seen = Job(0, 8, 60, lambda step, time: 0.03 * (np.arange(8) >= 4)).status_at(60)
    assert [rank.rank for rank in seen.ranks if rank.late_by] == [4, 5, 6, 7]
    assert seen.conclusions[0].endswith("also late")


def test_a_checkpoint_is_told_from_a_slow_rank():
    job = Job(0, 4, 100, lambda step, time: 8 * (np.arange(4) == 0) * (step == 700))
    assert f"rank 0 (node0) came last now and then, mostly at {LOAD}" in job.status_at(100).conclusions[0]


@pytest.mark.parametrize("step", [0.1, 3, 20])
def test_five_minutes_at_a_tenth_draw_one_warning(step):
    job = Job(0, 4, 1000, slow(3, 4, 0.15 * step, since=100), step)
    job.run_until(1000)
    ((time, text),) = job.warnings
    assert 100 + 285 <= time <= 100 + 320 + 2 * step
    assert re.fullmatch(rf"waiting cost 1[2-4]% of the last 5 min; rank 3 \(node3\) came last .* at {LOAD}", text)


@pytest.mark.parametrize(("by", "until"), [(0.08, np.inf), (1, 250)])
def test_less_or_for_a_shorter_time_draws_none(by, until):
    job = Job(0, 4, 700, slow(3, 4, by * 0.5, since=10, until=until), step=0.5)
    job.run_until(700)
    assert job.warnings == []


@pytest.mark.parametrize("seeds", [range(20), *heavy(range(20, 1000))], ids=str)
def test_healthy_runs_draw_no_warning(seeds):
    """Half have uneven work, and half a checkpoint on rank 0 that may well cost more than a tenth."""
    blamed = 0
    for seed in seeds:
        random = np.random.default_rng(seed)
        size, step = random.choice([2, 3, 4, 8]), random.choice([0.2, 0.5, 1, 5])
        every, saving = max(round(random.uniform(40, 200) / step), 12), random.uniform(1, 15) * (seed % 2)

        def checkpoint(number, time, size=size, every=every, saving=saving):
            return saving * (np.arange(size) == 0) * (number % every == every - 1)

        unevenness = random.uniform(0.1, 0.5) if seed % 4 < 2 else 0.01
        job = Job(seed, size, 420, checkpoint, step, step * random.uniform(0, 0.5), unevenness)
        blamed += "throughout" in job.status_at(420).conclusions[-1]
        assert job.warnings == [], seed
    assert blamed <= len(seeds) / 100


def test_the_picture_shows_when_each_rank_was_late_and_keeps_a_large_jobs_latest():
    job = Job(0, 40, 100, slow(33, 40, 0.1, since=50))
    job.status_at(101)
    drawn = lateness_chart.lateness_of(job.master.jobs[0], 101)
    assert (len(drawn.rows), drawn.left_out) == (16, 24)
    late = {(rank, cell.column) for rank, cells in drawn.rows.items() for cell in cells if cell.lateness > 0.3}
    assert late == {(33, column) for column in range(50, 60)}


@pytest.mark.parametrize(
    "timings",
    [
        {},
        {"seconds": [1, 1], "waited": [0], "calls": [1, 1]},
        {"seconds": [np.nan], "waited": [0], "calls": [1]},
        {"seconds": [1], "waited": [-1], "calls": [1]},
        {"seconds": [1], "waited": [0], "calls": [1], "age": np.inf},
    ],
)
def test_malformed_timings_are_refused_and_harm_no_status(timings):
    job = Job(0, 3, 20, slow(1, 3, 0.03))
    job.run_until(10)
    job.master.receive(2, "", pb.FromRank(timings=pb.Timings(**timings)), 10)
    assert "its timings are malformed" in job.master.effects[-1].message.refusal.reason
    assert named(job_status.report(job.master, False, 10)[0]) == 1
