"""The whole NCCL path, in several processes. A test marked `gpu` uses a real GPU; the rest use the stand-ins."""

import os
import signal
import time

import pytest

import meshkit

import gpus
from samples import assert_same


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    return gpus.build_stand_in(tmp_path_factory.mktemp("nccl"))


@pytest.fixture
def stand_in(lab, stand_in_library):
    return {"STAND_IN_DIRECTORY": lab.directory, "STAND_IN_LIBRARY": stand_in_library}


@pytest.fixture(params=["stand_in", pytest.param("real", marks=[pytest.mark.gpu, pytest.mark.timeout(600)])])
def either(request):
    if request.param == "real":
        import torch

        assert torch.cuda.is_available(), "these tests need a GPU and a CUDA build of torch"
        return gpus.ONE_REAL_GPU
    return request.getfixturevalue("stand_in")


def failure_of(call, kind):
    with pytest.raises(kind) as caught:
        call()
    return caught.value


@pytest.mark.parametrize("size", [2, 3])
def test_every_verb_dtype_and_op_means_what_it_means_on_the_cpu(lab, either, size):
    def work(rank):
        torch = gpus.attach()
        group = meshkit.init(nccl="on")

        def check(call, *values):
            """Once on the CPU and once on the GPU."""
            arguments = [value.clone().to("cuda:0") for value in values]
            wanted, got = call([value.clone() for value in values]), call(arguments)
            assert all(tensor.is_cuda for tensor in got or [])
            for tensor, reference in zip(got or [], wanted or [], strict=True):
                torch.testing.assert_close(tensor.cpu(), reference, equal_nan=True)
            assert (got is None) == (wanted is None)
            return [tensor.cpu() for tensor in arguments]

        names = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
        for dtype in [getattr(torch, name) for name in names.split()]:
            base = ((torch.arange(42) + rank) % 3).reshape(7, 6).to(dtype)
            if dtype.is_floating_point and rank == 1:
                base[2, 2] = float("nan")
            values = (base, base.T, base[:0], base[:1])
            for op in ["sum", "mean"] + ["min", "max", "prod"] * (not dtype.is_complex):
                assert_same(check(lambda xs, op=op: group.all_reduce(xs, op=op), *values), list(values))
                assert_same(check(lambda xs, op=op: group.reduce(xs, op=op, root=1), *values), list(values))
                assert_same(check(lambda xs, op=op: group.reduce_scatter(xs, op=op), *values), list(values))
                if meshkit.all_reduce(base[:0], op=op).dtype == dtype:
                    check(lambda xs, op=op: group.all_reduce_(xs, op=op), *values)
            check(lambda xs: group.broadcast_(xs, root=size - 1), *values)
            check(lambda xs: group.all_gather(xs[0]), base.T)
        check(lambda xs: group.broadcast_(xs), torch.full([3], rank, dtype=torch.int16), torch.tensor(rank))
        check(lambda xs: list(group.all_reduce({"a": xs[0], "b": (xs[1],)})["b"]), torch.ones(2), torch.tensor(1.5))
        check(lambda xs: group.all_gather(xs[0]), torch.ones(rank))  # ragged, and so through the host

        odd = torch.ones(3 + rank // (size - 1)).to("cuda:0")
        assert f"rank {size - 1}: a float32 tensor of shape (4,)" in str(
            failure_of(lambda: group.all_reduce_(odd), meshkit.MismatchError)
        )
        assert odd.cpu().tolist() == [1] * len(odd)
        same = torch.ones(3).to("cuda:0")
        assert "share memory" in str(failure_of(lambda: group.all_reduce_([same, same]), meshkit.PayloadError))
        return group._communicator._nccl._communicator is not None

    ranks = lab.ranks(work, size, **either)
    assert [(rank.value(500), rank.stderr) for rank in ranks] == [(True, "")] * size


def test_work_is_ordered_on_the_callers_stream(lab, either):
    def work(rank):
        torch = gpus.attach()
        results = []
        for setting in ("on", "off"):
            with meshkit.connect(nccl=setting) as group, torch.cuda.stream(torch.cuda.Stream()):
                for async_op in (False, True):
                    tensor = torch.zeros(1000).to("cuda:0")
                    gpus.fill_late(tensor, rank + 1)
                    result = group.all_reduce_(tensor, async_op=async_op)
                    results.append((result.result() if async_op else result).cpu().unique().tolist())
        return results

    assert lab.values(work, 2, deadline=300, **either) == [[[3.0]] * 4] * 2


def test_two_ranks_on_one_gpu_are_diagnosed(lab, either):
    def work(rank):
        torch = gpus.attach(own_gpu=False)
        large = torch.ones(100_000).to("cuda:0")
        with meshkit.connect(nccl="on") as group:
            error = failure_of(lambda: group.all_reduce_(large), meshkit.ConfigError)
            group.barrier()
        return error, [meshkit.all_reduce(large).cpu()[0].item() for _ in range(2)]

    ranks = lab.ranks(work, 2, **either)
    finding = f"ranks 0 and 1 both use GPU 0 on {os.uname().nodename}: call torch.cuda.set_device(meshkit.local_rank())"
    for rank in ranks:
        error, totals = rank.value(300)
        assert (error.ranks, finding in str(error), totals) == ([0, 1], True, [2, 2])
    assert (
        ranks[0].stderr + ranks[1].stderr
        == f"meshkit: all_reduce() goes through the host and not NCCL, which is slower: {finding}\n"
    )


def test_a_rank_killed_at_work_is_named_and_the_survivors_shrink(lab, either):
    def work(rank):
        from meshkit.nccl.communicator import NcclCommunicator

        torch = gpus.attach()
        meshkit.init(nccl="on")
        assert meshkit.all_reduce(torch.ones(1000).to("cuda:0")).cpu()[0] == 3
        if rank == 1:  # after the opening round, so that the others' kernels wait for it
            NcclCommunicator.run = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        error = failure_of(lambda: meshkit.all_reduce_(torch.ones(1000).to("cuda:0")), meshkit.PeerLostError)
        meshkit.shrink()
        return error.ranks, meshkit.all_reduce(torch.ones(1000).to("cuda:0")).cpu()[0].item()

    ranks = lab.ranks(work, 3, **either)
    assert [ranks[0].value(300), ranks[2].value(300)] == [([1], 2)] * 2


def test_tensors_arrive_on_the_cpu_and_a_receiver_never_touches_cuda(lab, either):
    def work(rank):
        import torch

        value = None
        if rank == 0:
            gpus.attach()
            value = {"logits": [torch.ones(100_000).to("cuda:0")], "loss": torch.tensor(2.0).to("cuda:0")}
        for received in (
            meshkit.mesh_reduce("", value, list)[0],
            meshkit.all_gather(value)[0],
            meshkit.broadcast(value),
        ):
            assert_same(received, {"logits": [torch.ones(100_000)], "loss": torch.tensor(2.0)})
            assert received["loss"].is_cpu and received["logits"][0].is_cpu
        return torch.cuda.is_initialized()

    assert lab.values(work, 2, deadline=300, **either) == [True, False]


def test_auto_stages_what_is_small_and_makes_one_communicator_for_each_group_and_attempt(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        small = {"loss": torch.tensor(1.0).to("cuda:0"), "counts": torch.ones(10).to("cuda:0"), "steps": 1}
        total = meshkit.all_reduce(small)
        assert (total["loss"].is_cuda, total["counts"].is_cuda, total["loss"].cpu(), total["steps"]) == (
            True,
            True,
            2,
            2,
        )
        assert meshkit.mesh_reduce("", torch.ones(100_000).to("cuda:0"), meshkit.SUM).is_cpu
        assert gpus.events() == []
        many = [torch.ones(10_000).to("cuda:0") for _ in range(10)]
        meshkit.all_reduce_(many), meshkit.all_reduce_(many)
        with meshkit.new_group([0, 1]) as pair:
            pair.all_reduce_(many)
        meshkit.shutdown()
        assert meshkit.all_reduce_(many)[9].cpu()[0] == 16
        return gpus.events()

    first, second = lab.values(work, 2, **stand_in)
    assert first == second
    assert [event.split()[0] for event in first] == "init group group init group abort abort init group".split()  # noqa: SIM905
    assert len({event for event in first if event.startswith("init")}) == 3


def test_where_nccl_cannot_serve_auto_warns_once_and_on_raises(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        large = torch.ones(200_000)
        cases = [
            large.short().to("cuda:0"),
            large.to("cuda:0") if rank == 0 else large,
            [large.to("cuda:0"), large],
        ]
        errors = []
        # One rank that insists is enough.
        with meshkit.connect(nccl="on" if rank == 0 else "auto") as strict:
            for value in cases:
                errors.append(str(failure_of(lambda value=value: strict.all_reduce(value), meshkit.ConfigError)))
        for value in cases * 2:
            total = meshkit.all_reduce(value)
            for result, own in zip(*([v] if torch.is_tensor(v) else v for v in (total, value)), strict=True):
                assert (result.is_cuda, result.cpu()[0]) == (own.is_cuda, 2)
        os.environ["STAND_IN_FAULT"] = "is older" * rank
        assert meshkit.all_reduce(large.to("cuda:0")).cpu()[0] == 2
        return errors, gpus.events()

    ranks = lab.ranks(work, 2, **stand_in)
    errors, events = ranks[0].value()
    assert (errors, events) == (ranks[1].value()[0], [])
    reasons = [
        "cannot take the sum of int16",
        "and not rank 1",
        "value[1] is not a dense tensor on GPU 0",
        "version differs",
    ]
    warnings = (ranks[0].stderr + ranks[1].stderr).splitlines()
    assert all(reason in warning for reason, warning in zip(reasons, warnings, strict=True))
    assert all(reason in error for reason, error in zip(reasons[:3], errors, strict=True))


def test_without_a_library_tensors_are_staged(lab):
    def work(rank):
        return meshkit.all_reduce_(gpus.attach().ones(100_000).to("cuda:0")).cpu()[0].item()

    ranks = lab.ranks(work, 2, STAND_IN_DIRECTORY=lab.directory)
    assert [rank.value() for rank in ranks] == [2, 2]
    assert "on ranks 0, 1, torch has loaded no libnccl.so.2" in ranks[0].stderr


def with_faults(*faults, **options):
    """Each rank makes one call with its fault. Returns its result or error, how long that took, and its events."""

    def work(rank):
        tensor = gpus.attach().ones(10).to("cuda:0")
        meshkit.init(nccl="on", stall_warning=1)
        os.environ["STAND_IN_FAULT"] = faults[rank]
        started = time.monotonic()
        try:
            outcome = meshkit.all_reduce_(tensor, **options).cpu()[0].item()
        except meshkit.MeshError as error:
            outcome = error
        return outcome, time.monotonic() - started, [event.split()[0] for event in gpus.events()]

    return work


def test_a_rank_that_is_late_with_the_id_is_named_and_waited_for(lab, stand_in):
    ranks = lab.ranks(with_faults("is late with the id", ""), 2, **stand_in)
    assert [rank.value()[0] for rank in ranks] == [2, 2]
    assert f"for rank 0:\n  rank 0 ({os.uname().nodename}, pid {ranks[0].pid}): at " in ranks[1].stderr


@pytest.mark.parametrize(
    ("faults", "kind", "words", "events"),
    [
        (("dies before the id", ""), meshkit.PeerLostError, "is gone", []),
        (("has no id", ""), meshkit.ConfigError, "NCCL's last message: Bootstrap : no socket interface found", []),
        (
            ("cannot start", ""),
            meshkit.PeerLostError,
            "invalid usage. NCCL's last message: Error: network IB",
            ["init", "abort"],
        ),
        (("dies at work", "reports a remote error"), meshkit.PeerLostError, "is gone", ["init", "group", "abort"]),
    ],
    ids=["no id comes", "no id can be made", "init fails", "NCCL sees the death first"],
)
def test_a_failure_on_rank_0_reaches_rank_1_with_its_cause(lab, stand_in, faults, kind, words, events):
    error, _, seen = lab.ranks(with_faults(*faults), 2, **stand_in)[1].value()
    assert (type(error), error.ranks, words in str(error), seen) == (kind, [0], True, events), str(error)


def test_a_deadline_aborts_and_an_abort_that_hangs_holds_nobody(lab, stand_in):
    ranks = lab.ranks(with_faults("stalls at work", "hangs in abort", timeout=1), 2, **stand_in)
    for rank in ranks:
        error, seconds, events = rank.value()
        assert (type(error), events) == (meshkit.MeshTimeoutError, ["init", "group", "abort"])
        assert 0.9 < seconds < 10
    assert "NCCL does not finish aborting" in ranks[1].stderr
