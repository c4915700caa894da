"""The real observers and the real master, on entries shaped as NCCL's recorder gives them. Only torch is a stand-in."""

import pickle
import random
import sys
import types

import pytest

from meshkit.master.effects import SendMessage
from meshkit.master.state_machine import Master
from meshkit.v1 import master_pb2 as pb
from meshkit.watching.analysis.postmortem import Postmortems
from meshkit.watching.torch import p2p_hooks
from meshkit.watching.torch.observer import Observer

WARNING, TICK = 30.0, 0.25


class Work:
    def wait(self): ...


class ProcessGroup:
    """One rank's object for a group. The calls of a batch return no work."""

    _device_types = ("cuda",)

    def __init__(self, backend):
        self.backend, self.collectives, self.messages = backend, 0, 0

    def _get_backend(self, device):
        return types.SimpleNamespace(name=lambda: self.backend, _get_sequence_number_for_group=lambda: self.collectives)

    def send(self, tensors, peer, tag): ...

    def recv(self, tensors, peer, tag): ...

    def recv_anysource(self, tensors, tag): ...


p2p_hooks.wrap(ProcessGroup, Work)


class Rank:
    """A process whose Python runs ahead of its GPU, and spins while it waits for that."""

    def __init__(self, job, rank):
        self.job, self.rank, self.answers, self.reads = job, rank, True, 0
        self.entries, self.status, self.running, self.path = [], {}, [], f"/app/rank{rank}.py"
        self.groups = {name: ProcessGroup(job.backend) for name, ranks in job.groups.items() if rank in ranks}
        self.observer, self.told = Observer(self, WARNING, lambda: job.now), None

    def frame(self):
        return eval(compile("(each for each in ())", self.path, "eval")).gi_frame

    def wrapped_call(self):
        return None

    def cpu_time(self):
        return self.job.now

    def exception(self):
        return None

    def enqueue(self, name="all_reduce", group="0", shape=(8,), done=False, parts=0):
        """With `parts`, it is made of so many broadcasts, as an all_gather of uneven tensors is."""
        self.groups[group].collectives += 1
        for part in range(parts if self.job.backend == "nccl" else 0):
            self._record("_broadcast_oop", group, False, (part,))
        self._run(self._record("coalesced" if parts else name, group, False, shape), done)

    def message(self, verb, peer, group="0"):
        self.groups[group].messages += 1
        self._run(self._record_message(verb, peer, group), False)

    def batch(self, *calls, group="0", done=False):
        """The first backend never completes the calls' own entries. The second does so at once, and notes no more."""
        is_first_backend = self.job.backend == "nccl"
        self.groups[group].messages += is_first_backend
        for verb, peer in calls:
            self.groups[group].messages += not is_first_backend
            entry = self._record_message(verb, peer, group)
            if not is_first_backend:
                self._run(entry, True)
        if is_first_backend:
            self._run(self._record("coalesced", group, True, None), done)

    def _record_message(self, verb, peer, group):
        own, other = map(list(self.job.groups[group]).index, (self.rank, peer))
        getattr(self.groups[group], verb)([types.SimpleNamespace(is_cpu=False)], other, 0)
        return self._record(f"{verb} {own}{'->' if verb == 'send' else '<-'}{other}", group, True, (8,))

    def _record(self, name, group, is_p2p, shape):
        self.entries = self.entries[-1999:]
        self.entries.append({
            "pg_id": [*self.job.groups].index(group) + self.rank,  # its own number for the group
            "process_group": (group, "default_pg" if group == "0" else f"mesh_{group}"),
            "collective_seq_id": self.groups[group].collectives, "p2p_seq_id": self.groups[group].messages,
            "is_p2p": is_p2p, "profiling_name": f"{self.job.backend}:{name}", "retired": False, "state": "scheduled",
            "input_sizes": [list(shape)] if shape else [], "input_dtypes": ["BFloat16"] if shape else [],
            "time_created_ns": self.entries[-1]["time_created_ns"] + 1 if self.entries else 0,
        })  # fmt: skip
        return self.entries[-1]

    def _run(self, entry, done):
        self._count(entry, "last_enqueued_collective")
        self._complete(entry) if done else self.running.append(entry)

    def _complete(self, entry):
        entry.update(retired=True, state="completed")
        self._count(entry, "last_completed_collective")

    def _count(self, entry, counter):
        """The first backend's counters jump between its two sequences."""
        numbers = entry["collective_seq_id"], entry["p2p_seq_id"]
        counters = self.status.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
        counters[counter] = numbers[entry["is_p2p"]] if self.job.backend == "nccl" else sum(numbers)

    def complete_all(self):
        while self.running:
            self._complete(self.running.pop(0))

    def dump(self, recorder, with_entries, with_stacks, only_active):
        assert not with_stacks
        self.reads += with_entries
        status, entries = (self.status, self.entries) if recorder == self.job.recorder else ({}, [])
        return pickle.dumps({"pg_config": {}, "pg_status": status, **({"entries": entries} if with_entries else {})})

    def look(self, probe=None):
        self.job.native._dump_nccl_trace = lambda *flags: self.dump("nccl", *flags)
        if self.job.backend == "nccl2":
            self.job.native._dump_fr_trace = lambda *flags, backend="gloo": self.dump(backend, *flags)
            self.job.c10d._maybe_attach_flight_recorder = None
        self.job.c10d.GroupMember.WORLD = self.groups["0"]
        self.job.c10d._world = types.SimpleNamespace(
            pg_names={group: name for name, group in self.groups.items()},
            pg_group_ranks={group: self.job.groups[name] for name, group in self.groups.items()},
            pg_backend_config=dict.fromkeys(self.groups.values(), "cuda:nccl"),
        )
        wait = self.observer.look(self.rank, len(self.job.ranks))
        if probe and probe.with_recorded:
            self.observer.read_entries(probe.thorough)
        news = (wait and wait.call, self.observer.is_starved)
        if probe or news != (self.told or (None, False)):
            self.send(rank_state=self.observer.state(wait))
        self.told = news

    def send(self, **body):
        self.job.master.receive(self.rank, "", pb.FromRank(**body), self.job.now)


class Job:
    def __init__(self, monkeypatch, size, backend, **groups):
        """The backend "nccl" is torch's up to 2.14, and "nccl2" the one from 2.15."""
        self.backend = self.recorder = backend
        self.now, self.groups, self.warnings, self.reports = 0.0, {"0": range(size), **groups}, [], {}
        self.native = types.SimpleNamespace()
        self.c10d = types.SimpleNamespace(GroupMember=types.SimpleNamespace())
        torch = types.SimpleNamespace(_C=types.SimpleNamespace(_distributed_c10d=self.native))
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.delitem(sys.modules, "torch._dynamo", raising=False)  # an earlier test may have loaded the real one
        monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", self.c10d)
        self.ranks = [Rank(self, rank) for rank in range(size)]
        self.start_master()
        for rank in self.ranks:
            rank.enqueue(done=True)

    def start_master(self):
        self.master = Master(1 << 20)
        self.postmortems = Postmortems(self.master, lambda name, job, report: self.reports.update({name: report}))
        for rank in self.ranks:
            rank.told = None
            rank.send(watcher=self.opening(rank.rank))

    def opening(self, rank, **fields):
        hello = {"job": "job", "rank": rank, "world_size": len(self.ranks), "join_id": rank, "host": "h"}
        hello |= {"pid": 100 + rank, "liveness_timeout": 600, "max_message_size": 1 << 20}
        return pb.Watcher(hello=hello | fields, stall_warning=WARNING)

    def advance(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for rank in self.ranks:
                if rank.answers:
                    rank.look()
            self.master.tick(self.now)
            self.postmortems.tick(self.now)
            effects, self.master.effects[:] = list(self.master.effects), []
            for effect in effects:
                match effect:
                    case SendMessage(_, message) if message.HasField("stall_report"):
                        self.warnings.append(message.stall_report.text)
                    case SendMessage(rank, message) if message.HasField("state_request") and self.ranks[rank].answers:
                        self.ranks[rank].look(message.state_request)

    def kill(self, rank):
        self.ranks[rank].answers = False
        self.master.dropped(rank, self.now)

    def warning(self):
        self.advance(WARNING - 1)
        assert self.warnings == []
        self.advance(4)
        (warning,) = self.warnings
        return warning.splitlines()


@pytest.fixture(params=["nccl", "nccl2"])
def backend(request):
    return request.param


@pytest.fixture
def job(monkeypatch, backend):
    return Job(monkeypatch, 4, backend, tp=[2, 3])


def test_the_first_pending_call_is_named_however_far_python_has_run_ahead(job):
    for rank in job.ranks:
        for _ in range(2100):
            rank.enqueue(done=True)
    for rank in job.ranks[:3]:
        for _ in range(5 * rank.rank + 1):
            rank.enqueue()
    heading, culprit = job.warning()
    assert heading.startswith("3 of 4 ranks waited 30 s in all_reduce (call 2,102 of the default group) at /app/rank")
    assert culprit.startswith("  rank 3 (h, pid 103): at /app/rank3.py:1 in <genexpr>")
    job.advance(100)
    assert [text.split(" waited ")[1].split(" in ")[0] for text in job.warnings] == ["30 s", "61 s", "2 min"]
    assert [rank.reads for rank in job.ranks] == [1] * 4


def test_the_hang_that_causes_the_others_comes_first(job):
    job.ranks[2].enqueue("_all_gather_base", "tp")
    for rank in job.ranks[:2]:
        rank.enqueue()
    heading, culprit, also = job.warning()
    assert "1 of 2 ranks waited 30 s in _all_gather_base (call 1 of the group 'mesh_tp' of ranks 2, 3)" in heading
    assert culprit.startswith("  rank 3 ")
    assert also.startswith("also, 2 of 4 ranks waited") and also.endswith("for ranks 2, 3")


@pytest.mark.parametrize(
    ("odd", "words"),
    [({"name": "broadcast"}, "broadcast of BFloat16[8]"), ({"shape": (2, 4)}, "all_reduce of BFloat16[2, 4]")],
)
def test_different_calls(job, odd, words):
    for rank in job.ranks:
        rank.enqueue(**odd if rank.rank == 1 else {})
    assert job.warning() == [
        "4 of 4 ranks waited 30 s in call 2 of the default group, where the ranks' calls differ:",
        "  ranks 0, 2, 3: all_reduce of BFloat16[8] "
        + " and ".join(f"at /app/rank{rank}.py:1 (rank {rank})" for rank in (0, 2, 3)),
        f"  rank 1: {words} at /app/rank1.py:1",
    ]


def test_if_all_have_entered_nobody_is_blamed_though_their_splits_differ(job):
    for rank in job.ranks:
        rank.enqueue("all_to_all", shape=(rank.rank,))
    assert job.warning()[1].startswith("  every rank has entered the call, so none is to blame")


@pytest.mark.parametrize(("fate", "words"), [("frozen", "does not answer"), ("killed", "is gone")])
def test_a_rank_that_has_entered_and_then_frozen_or_died_is_named(job, fate, words):
    for rank in job.ranks:
        rank.enqueue()
    job.advance(3)
    job.kill(1) if fate == "killed" else setattr(job.ranks[1], "answers", False)
    job.advance(WARNING)
    assert f"for rank 1:\n  rank 1 (h, pid 101): {words}" in job.warnings[0]


def test_a_message_names_its_other_end_by_its_rank_in_the_job(job):
    job.ranks[2].message("recv", 3, "tp")
    assert job.warning()[0].endswith("in recv (in the group 'mesh_tp' of ranks 2, 3) at /app/rank2.py:1 for rank 3:")


def neighbours(rank, size):
    return [(verb, peer) for peer in (rank - 1, rank + 1) if 0 <= peer < size for verb in ("send", "recv")]


def test_a_healthy_pipeline_draws_nothing_however_long_it_pauses(job):
    for pause in (2, 2, 3 * WARNING, 2):
        for rank in job.ranks:
            rank.batch(*neighbours(rank.rank, 4))
            rank.enqueue("all_gather", parts=4)
            rank.complete_all()
        job.advance(pause)
    assert (job.warnings, job.reports) == ([], {})
    assert not job.master.jobs[0].is_troubled


@pytest.mark.parametrize("seed", range(12))
def test_a_chain_of_batches_leads_to_its_head(monkeypatch, backend, seed):
    """Each stage trades with both neighbours until it is held up. Those at the ends may go on to other things."""
    choose = random.Random(seed)
    size = choose.randint(3, 7)
    job, head = Job(monkeypatch, size, backend), choose.randrange(size)
    stages = sorted(job.ranks, key=lambda rank: choose.random())
    for rank in stages:
        distance = abs(rank.rank - head)
        for step in range(5 + distance):
            rank.batch(*neighbours(rank.rank, size), done=step < 4 + distance or not distance)
        job.advance(TICK * choose.randint(0, 1))
    job.advance(WARNING + 3)
    assert [hang.awaited for hang in job.master.jobs[0].hangs(job.now) if hang.awaited] in ([[head]], [[head]] * 2)
    heading, culprit, *_ = job.warnings[0].splitlines()
    assert "in batch_isend_irecv" in heading and heading.endswith(f" for rank {head}:")
    assert culprit.startswith(f"  rank {head} (h, pid {100 + head}): at /app/rank{head}.py:1")


def test_a_peer_that_has_done_its_part_of_a_batch_is_not_blamed(job):
    job.ranks[0].batch(("recv", 1), done=True)
    job.ranks[1].batch(("send", 0), ("recv", 2))
    heading, culprit = job.warning()
    assert heading.startswith("rank 1 waited 30 s in batch_isend_irecv") and heading.endswith(" for rank 2:")
    assert culprit.startswith("  rank 2 ")


def test_groups_that_are_entered_in_different_orders_are_not_put_down_to_the_network(job):
    for rank in job.ranks:
        for group in {2: ("0", "tp"), 3: ("tp", "0")}.get(rank.rank, ("0",)):
            rank.enqueue(group=group)
    heading, waiter, cycle, also = job.warning()
    assert heading.endswith("for rank 3:") and "waits in all_reduce (call 1 of the group 'mesh_tp'" in waiter
    assert cycle.startswith("  ranks wait for each other") and also.endswith("for rank 2")


def test_a_wait_for_the_first_communicator_is_seen_and_the_recorder_is_not_taken_for_off(monkeypatch):
    job = Job(monkeypatch, 2, "nccl")
    job.recorder, job.ranks[0].path = None, "/site-packages/torch/nn/parallel/distributed.py"
    heading, culprit = job.warning()
    assert heading.startswith("rank 0 waited 30 s in DistributedDataParallel") and culprit.startswith("  rank 1 ")
    assert [rank.observer.troubles for rank in job.ranks] == [[], []]


def test_a_recorder_that_notes_nothing_is_noticed(monkeypatch, backend):
    job = Job(monkeypatch, 2, backend)
    job.recorder = None
    job.ranks[0].enqueue()
    job.advance(1)
    (trouble,) = job.ranks[0].observer.troubles
    assert f"flight recorder for {backend} (it is off" in trouble


def test_a_gpu_that_is_always_behind_but_moves_draws_nothing_and_neither_does_a_long_silence(job):
    for _ in range(20):
        for rank in job.ranks:
            rank.complete_all(), rank.enqueue(), rank.enqueue()
        job.advance(2)
    for rank in job.ranks:
        rank.complete_all()
    job.advance(3 * WARNING)
    assert (job.warnings, job.reports) == ([], {})


def test_a_restarted_master_learns_the_wait_and_its_age(job):
    job.ranks[0].enqueue()
    job.advance(10)
    job.start_master()
    job.advance(22)
    assert job.warnings[0].startswith("1 of 4 ranks waited 30 s")


def test_the_watchdogs_abort_of_every_rank_leaves_the_stall_in_the_report(job):
    for rank in job.ranks[:3]:
        rank.enqueue()
    job.advance(3)
    for rank in range(4):
        job.kill(rank)
    job.advance(2)
    (report,) = job.reports.values()
    cause = "the job ended while ranks were waiting, as when it is cancelled or NCCL's watchdog times out"
    assert report["first_cause"]["text"] == cause
    assert report["first_cause"]["ranks"] == [3]
    assert "for rank 3:\n  rank 3 (h, pid 103): at /app/rank3.py:1" in report["conclusions"][1]
    assert [(rank["state"], rank["awaited"]) for rank in report["ranks"]] == [("lost", False)] * 3 + [("lost", True)]
    assert report["ranks"][0]["last_calls"][-1] == "all_reduce of BFloat16[8] (call 2 of the default group)"
    assert job.master.is_idle


def test_a_report_holds_nothing_of_a_stall_that_has_long_passed(job):
    job.ranks[0].enqueue()
    job.advance(5)
    for rank in job.ranks:
        rank.complete_all()
    job.advance(10)
    for rank in (2, 0, 1, 3):
        job.kill(rank)
        job.advance(TICK * (rank == 2))
    job.advance(2)
    (report,) = job.reports.values()
    assert report["first_cause"]["text"].startswith("all ranks ended without a word, and rank 2 ")
    assert [report["ranks"][2][field] for field in ("call", "last_calls", "stack")] == ["", [], []]


def test_a_rank_that_finishes_early_is_named_for_the_broken_connections_that_follow(job):
    broken = pb.Departure(kind=pb.Departure.FAILED, cause="raised RuntimeError: closed", secondary=True)
    job.ranks[2].send(departure=pb.Departure(cause="finished"))
    job.ranks[1].send(departure=broken), job.ranks[1].send(departure=broken)
    job.ranks[3].send(departure=pb.Departure(cause="finished"))
    job.advance(1)
    (report,) = job.reports.values()
    text = "rank 2 finished while others still made calls. Then rank 1 (h, pid 101) raised RuntimeError: closed"
    assert (report["first_cause"], job.warnings) == ({"text": text, "ranks": [2]}, [f"the job's first failure: {text}"])


def test_a_report_is_withdrawn_if_the_rank_was_only_cut_off(job):
    job.kill(1)
    job.advance(2)
    assert [report["first_cause"]["ranks"] for report in job.reports.values()] == [[1]]
    job.ranks[1].send(watcher=job.opening(1))
    job.advance(1)
    assert (list(job.reports.values()), job.postmortems.recent()) == ([None], [])


def test_a_rival_launch_is_refused_and_a_later_one_starts_afresh(job):
    first, newcomer = job.master.watched["job", "", 4], pb.FromRank(watcher=job.opening(0, join_id=77))
    job.master.receive(9, "", newcomer, job.now)
    assert "give each its own MESHKIT_JOB" in job.master.effects[-1].message.refusal.reason
    for rank in range(4):
        job.kill(rank)
    job.master.receive(10, "", newcomer, job.now)
    assert job.master.effects[-1].message.HasField("greeting")
    assert (job.master.watched["job", "", 4] is first, job.master.watched["job", "", 4].connected) == (False, 1)


def test_an_error_of_a_ranks_own_in_a_call_of_torchs_is_named_as_the_first_failure(job):
    for rank, text in ((2, "a variable has been modified"), (0, "closed")):
        raised = pb.Departure(kind=pb.Departure.FAILED, cause=f"raised RuntimeError: {text}", secondary=True)
        job.ranks[rank].send(departure=raised), job.ranks[rank].send(departure=raised)
        job.advance(TICK)
    (report,) = job.reports.values()
    text = "rank 2 (h, pid 102) raised RuntimeError: a variable has been modified"
    assert (report["first_cause"], job.warnings) == ({"text": text, "ranks": [2]}, [f"the job's first failure: {text}"])


def test_ranks_that_wait_for_one_peer_keep_their_own_lines(job):
    for rank in (0, 2):
        job.ranks[rank].message("recv", 1)
    assert job.warning()[0].endswith("at /app/rank0.py:1 (rank 0) and at /app/rank2.py:1 (rank 2) for rank 1:")


def test_a_rank_that_has_left_the_call_that_differs_is_shown_at_its_next_wait(job):
    for rank in job.ranks[:3]:
        rank.path = "/app/train.py"
        rank.enqueue(shape=(2,), done=True)
        rank.enqueue()
    job.ranks[3].enqueue()
    assert job.warning()[1] == "  ranks 0-2: all_reduce of BFloat16[2] before a wait at /app/train.py:1"


class Loader:
    """A DataLoader's iterator, in which a rank's thread sleeps."""

    def __init__(self, rank):
        self._num_yielded, names = 0, {}
        exec(compile("def __next__(self): yield", "/site-packages/torch/utils/data/dataloader.py", "exec"), names)
        self.fetch = names["__next__"](self)
        rank.frame, rank.cpu_time = lambda: self.fetch.gi_frame, lambda: 0


@pytest.mark.parametrize(("stuck", "seconds_each", "warnings"), [(4, 100, 1), (3, 100, 0), (4, 25, 0)])
def test_only_one_long_fetch_on_every_rank_draws_a_warning(job, stuck, seconds_each, warnings):
    loaders = [Loader(rank) for rank in job.ranks[:stuck]]
    for _ in range(100 // seconds_each):
        job.advance(seconds_each)
        for loader in loaders:
            loader._num_yielded += 1
    headings = [warning.splitlines()[0] for warning in job.warnings]
    assert headings == ["every rank has waited 30 s for one batch of data:"] * warnings
