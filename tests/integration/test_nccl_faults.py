"""What happens when NCCL, or a rank that is inside it, fails or leaves."""

import os
import signal
import threading
import time

import pytest

import meshkit
from integration.test_nccl import failure_of

import gpus
from harness import heavy, hold_the_gil, until


def with_faults(*faults, **options):
    """Each rank makes one call with its fault. Returns its result or error, how long that took, and its events."""

    def work(rank):
        tensor = gpus.attach().ones(10).cuda()
        meshkit.init(nccl="on", stall_warning=0.7)
        gpus.set_fault(faults[rank])
        started = time.monotonic()
        try:
            outcome = meshkit.all_reduce_(tensor, **options).cpu()[0].item()
        except meshkit.MeshError as error:
            outcome = error
        return outcome, time.monotonic() - started, gpus.words()

    return work


@pytest.mark.parametrize("async_op", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_a_rank_killed_at_work_is_named_and_the_survivors_shrink(lab, either, async_op):
    def work(rank):
        from meshkit.nccl.binding import Library

        torch = gpus.attach()
        meshkit.init(nccl="on")
        assert meshkit.all_reduce(torch.ones(1000).cuda()).cpu()[0] == 3
        if rank == 1:  # after the opening round, so that the others' kernels wait for it
            Library.launch = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        if async_op:
            futures = [meshkit.all_reduce_(torch.ones(1000).cuda(), async_op=True) for _ in range(3)]
            errors = [failure_of(future.result, meshkit.PeerLostError) for future in futures]
        else:
            errors = [failure_of(lambda: meshkit.all_reduce_(torch.ones(1000).cuda()), meshkit.PeerLostError)]
        meshkit.shrink()
        return {tuple(error.ranks) for error in errors}, meshkit.all_reduce(torch.ones(1000).cuda()).cpu()[0].item()

    ranks = lab.ranks(work, 3, **either)
    assert [ranks[0].value(), ranks[2].value()] == [({(1,)}, 2)] * 2


def test_a_rank_may_close_and_exit_as_soon_as_its_call_returns(lab, either):
    def work(rank):
        tensor = gpus.attach().ones(100_000).cuda()
        if not gpus.is_real():
            gpus.set_fault("sends late" * (rank == 0))
        with meshkit.connect() as group:
            group.all_reduce_(tensor)
        until(lambda: "meshkit-nccl" not in [thread.name for thread in threading.enumerate()], deadline=20)
        return set(tensor.tolist()), gpus.is_real() or gpus.words() == ["init", "launch", "finalize", "destroy"]

    assert [(rank.value(), rank.stderr) for rank in lab.ranks(work, 2, **either)] == [(({2}, True), "")] * 2


def test_one_ranks_abort_gives_no_other_a_result(lab, stand_in):
    ranks = lab.ranks(with_faults("fails at work", "", ""), 3, **stand_in)
    for rank in ranks:
        error, _, words = rank.value()
        assert isinstance(error, meshkit.MeshError), f"the call returned {error}"
        assert (error.ranks, words) == ([0], ["init", "launch", "abort"])
        assert "remote error. NCCL's last message: Connection closed" in str(error)


@pytest.mark.heavy
def test_the_abort_of_a_later_call_gives_no_result_for_an_earlier_one(lab, flags, stand_in):
    def work(rank):
        torch = gpus.attach()
        group, tensors = meshkit.init(nccl="on"), [torch.ones(10).cuda() for _ in range(3)]
        group.all_reduce_(tensors[0])
        gpus.set_fault("stalls at work")
        futures = [group.all_reduce_(tensor, async_op=True) for tensor in tensors[1:]]
        until(lambda: gpus.words().count("launch") == 3)
        gpus.set_fault("reads only after a peer's abort" * rank)
        if rank == 0:  # its first call has ended well, and it has said so, when the script fails
            until(
                lambda: 1 in group._communicator._channels[2].senders and futures[0]._call.blocked_on[0].descriptor > 0
            )
            flags.set("ended")
            flags.wait("deaf")
            with pytest.raises(ValueError), group:
                raise ValueError("a bad batch")
            return None
        flags.wait("ended")
        flags.set("deaf")
        hold_the_gil(1)
        return futures[0].exception() or tensors[1].tolist()

    error = lab.values(work, 2, **stand_in)[1]
    assert isinstance(error, meshkit.PeerLostError) and "a bad batch" in str(error), error


@pytest.mark.parametrize("trouble", ["dies at work", "stalls at work"])
@pytest.mark.heavy
def test_a_thread_that_cuda_holds_up_behind_a_stuck_kernel_is_set_free(lab, stand_in, trouble):
    def work(rank):
        tensor = gpus.attach().ones(10).cuda()
        import fake_cuda

        meshkit.init(nccl="on")
        gpus.set_fault(trouble * rank)
        if rank == 0:
            fake_cuda.loading.set()  # the division comes behind NCCL's kernel
        timeout = 0.5 if (rank, trouble) == (0, "stalls at work") else None
        return failure_of(lambda: meshkit.all_reduce_(tensor, op="mean", timeout=timeout), meshkit.MeshError)

    error = lab.ranks(work, 2, **stand_in)[0].value(20)
    assert type(error) is (meshkit.PeerLostError if trouble == "dies at work" else meshkit.MeshTimeoutError)


@pytest.mark.heavy
def test_an_interrupt_aborts_and_tells_the_peers(lab, stand_in):
    def work(rank):
        tensor = gpus.attach().ones(10).cuda()
        meshkit.init(nccl="on")
        if rank:
            return failure_of(lambda: meshkit.all_reduce_(tensor), meshkit.PeerLostError)
        gpus.set_fault("stalls at work")

        def interrupt():
            until(lambda: "launch" in gpus.words())
            signal.raise_signal(signal.SIGINT)

        threading.Thread(target=interrupt).start()
        failure_of(lambda: meshkit.all_reduce_(tensor), KeyboardInterrupt)
        return gpus.words()

    words, error = lab.values(work, 2, **stand_in)
    assert words == ["init", "launch", "abort"]
    assert "was interrupted in all_reduce_() by KeyboardInterrupt" in str(error)


@pytest.mark.heavy
def test_nccl_before_2_27_runs_in_blocking_mode_and_a_death_still_ends_the_wait(lab, stand_in):
    def work(rank):
        from meshkit.nccl.binding import Library

        torch = gpus.attach()
        gpus.set_fault("is 2.26")
        tensors = [torch.full([10], rank + 1.0).cuda() for _ in range(3)]
        for future in [meshkit.all_reduce_(tensor, op="mean", async_op=True) for tensor in tensors]:
            future.result()
        if rank:  # the peer's first launch on a communicator blocks until this one's
            Library.launch = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        error = failure_of(lambda: meshkit.new_group([0, 1]).all_reduce(tensors), meshkit.PeerLostError)
        return [tensor.tolist()[0] for tensor in tensors], error.ranks, gpus.words()[-1]

    assert lab.ranks(work, 2, MESHKIT_NCCL="on", **stand_in)[0].value() == ([1.5] * 3, [1], "init")


@pytest.mark.gpu
def test_the_real_library_in_blocking_mode(lab):
    def work(rank):
        tensor = gpus.attach().full([100_000], rank + 1.0).cuda()
        return set(meshkit.all_reduce(meshkit.all_reduce_(tensor, async_op=True).result(), op="mean").tolist())

    assert lab.values(work, 2, NCCL_COMM_BLOCKING=1) == [{3}] * 2


def test_a_rank_that_is_late_with_the_id_is_named_and_waited_for(lab, stand_in):
    ranks = lab.ranks(with_faults("is late with the id", ""), 2, **stand_in)
    assert [rank.value()[0] for rank in ranks] == [2, 2]
    assert f"for rank 0:\n  rank 0 ({os.uname().nodename}, pid {ranks[0].pid}): at " in ranks[1].stderr


@pytest.mark.parametrize(
    ("faults", "kind", "words", "events"),
    [
        *heavy((("dies before the id", ""), meshkit.PeerLostError, "is gone", [])),
        (("has no id", ""), meshkit.ConfigError, "NCCL's last message: Bootstrap : no socket interface found", []),
        (
            ("cannot start", ""),
            meshkit.PeerLostError,
            "invalid usage. NCCL's last message: Error: network IB",
            ["init", "abort"],
        ),
        *heavy((("dies at work", "fails at work"), meshkit.PeerLostError, "is gone", ["init", "launch", "abort"])),
    ],
    ids=["no id comes", "no id can be made", "init fails", "NCCL sees the death first"],
)
def test_a_failure_on_rank_0_reaches_rank_1_with_its_cause(lab, stand_in, faults, kind, words, events):
    error, _, seen = lab.ranks(with_faults(*faults), 2, **stand_in)[1].value()
    assert (type(error), error.ranks, words in str(error), seen) == (kind, [0], True, events), str(error)


@pytest.mark.parametrize("other", ["", pytest.param("hangs in its end", marks=pytest.mark.heavy)])
def test_a_deadline_aborts_and_an_abort_that_hangs_holds_nobody(lab, stand_in, other):
    ranks = lab.ranks(with_faults("stalls at work", other, timeout=1), 2, **stand_in)
    for rank in ranks:
        error, seconds, events = rank.value()
        assert (type(error), events) == (meshkit.MeshTimeoutError, ["init", "launch", "abort"])
        assert 0.9 < seconds < 10
    assert ("NCCL does not finish aborting" in ranks[1].stderr) == bool(other)


@pytest.mark.heavy
def test_a_close_that_waits_for_a_peer_holds_nobody(lab, stand_in):
    def work(rank):
        with meshkit.connect() as group:
            total = group.all_reduce(gpus.attach().ones(100_000).cuda())
            gpus.set_fault("hangs in its end")
        return total[0].item(), gpus.words()[-1]

    assert [(rank.value(20), rank.stderr) for rank in lab.ranks(work, 2, **stand_in)] == [((2, "finalize"), "")] * 2


STAGED_VERBS = {
    "all_reduce": lambda group, x, **options: group.all_reduce(x, **options),
    "all_gather": lambda group, x, **options: group.all_gather({"loss": x}, **options),
    "broadcast_": lambda group, x, **options: group.broadcast_(x, root=1, **options),
    "broadcast": lambda group, x, **options: group.broadcast(x, **options),
    "all_to_all": lambda group, x, **options: group.all_to_all([x, x], **options),
    "assert_same": lambda group, x, **options: group.assert_same(x, **options),
    "send": lambda group, x, **options: group.send(x, 1, **options),
}


def test_a_call_through_the_host_keeps_its_timeout_and_sees_a_death_behind_a_stuck_kernel(lab, flags, stand_in):
    def work(rank):
        from integration.test_nccl_faults import STAGED_VERBS

        torch = gpus.attach()
        world, loss = meshkit.init(), torch.ones(1).cuda()
        groups = [world.new_group([0, 1]) for _ in STAGED_VERBS]
        world.barrier()
        if rank:
            flags.wait("timed out")
            os.kill(os.getpid(), signal.SIGKILL)
        gpus.keep_busy(3600)
        for group, verb in zip(groups, STAGED_VERBS.values(), strict=True):
            with pytest.raises(meshkit.MeshTimeoutError):
                verb(group, loss, timeout=0.05)
        flags.set("timed out")
        return failure_of(lambda: world.all_reduce(loss), meshkit.PeerLostError).ranks

    assert lab.ranks(work, 2, **stand_in)[0].value(40) == [1]


def test_a_world_of_one_copies_nothing_to_the_host(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        import fake_cuda

        x, counts = torch.arange(4.0).cuda(), torch.arange(4).cuda()
        results = [meshkit.all_reduce_(x, op="mean"), meshkit.all_reduce_([x], async_op=True).result()[0]]
        results += [meshkit.broadcast_(x), meshkit.all_reduce({"x": x})["x"], *meshkit.all_gather(x)]
        results += [meshkit.reduce_scatter(x), meshkit.all_reduce(counts, op="mean")]
        assert not fake_cuda.pinned_sizes
        assert [result.data_ptr() == x.data_ptr() for result in results] == [True] * 3 + [False] * 4
        assert all(result.is_cuda and result.tolist() == [0, 1, 2, 3] for result in results)
        assert results[-1].dtype is torch.float64
        failure_of(lambda: meshkit.all_reduce_([x, x]), meshkit.PayloadError)
        failure_of(lambda: meshkit.all_reduce_(counts, op="mean"), meshkit.PayloadError)

    lab.values(work, 1, **stand_in)


def test_limits_on_the_hosts_memory_hold_for_the_host_and_not_for_nccl(lab, stand_in):
    def work(rank):
        from meshkit.values import staging

        torch = gpus.attach()
        import fake_cuda

        group, large = meshkit.init(max_payload_size=1 << 20), torch.ones(300_000).cuda()
        totals = [group.all_reduce_(large), group.all_reduce(large), group.all_gather(large)[1]]
        assert [total.cpu()[0].item() for total in totals] == [2, 4, 2]
        failure_of(lambda: group.broadcast(large), meshkit.PayloadError)

        staging._MOST_PINNED, pieces = 1 << 16, [torch.ones(1025).cuda() for _ in range(20)]
        fake_cuda.pinned_sizes.clear()
        group.gather(pieces)
        return sum(fake_cuda.pinned_sizes)

    assert lab.values(work, 2, **stand_in) == [1 << 16] * 2


def test_a_pending_async_call_does_not_spoil_a_graph_capture(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        import fake_cuda

        group, tensor = meshkit.init(nccl="on"), torch.ones(10).cuda()
        group.all_reduce_(tensor)
        gpus.set_fault("stalls at work")
        future = group.all_reduce_(tensor, async_op=True)
        until(lambda: gpus.words().count("launch") == 2)
        with torch.cuda.graph(None):
            gpus.set_fault("")
            future.result()
        return fake_cuda.counts["spoilt captures"], tensor.tolist()[0]

    assert lab.values(work, 2, **stand_in) == [(0, 4)] * 2


def test_integers_on_nccl_are_exact_or_refused_and_graphs_are_guarded(lab, either):
    def work(rank):
        import meshkit.compat.horovod.torch as hvd

        torch = gpus.attach()
        hvd.init()

        def counts(number):
            return torch.full([100_000], number, dtype=torch.int32).cuda()

        assert meshkit.all_reduce(counts(1000)).cpu()[0] == 2000
        assert hvd.allreduce(counts(-3 * rank)).cpu()[0] == -1
        assert hvd.allreduce(counts(2**31 - 1), op=hvd.Sum).cpu()[0] == -2
        assert gpus.is_real() or gpus.words().count("launch") == 3
        assert meshkit.all_reduce_(counts(2_000_000_000 * rank), async_op=True).result().cpu()[0] == 2_000_000_000
        assert hvd.allreduce(counts(2_000_000_000)).cpu()[0] == 2_000_000_000
        with pytest.raises(meshkit.PayloadError, match="3,000,000,000, which int32 cannot hold"):
            meshkit.all_reduce_(counts(1_500_000_000))
        features = torch.ones(100_000).cuda().requires_grad_()
        return [result.grad_fn.is_guard for result in (meshkit.all_reduce(features), *meshkit.all_gather(features))]

    assert lab.values(work, 2, **either) == [[True] * 3] * 2
