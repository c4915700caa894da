"""What the verbs mean for CUDA tensors. A test marked `gpu` uses real GPUs; the rest use the stand-ins."""

import os

import pytest

import meshkit

import gpus
from samples import assert_same


def failure_of(call, kind):
    with pytest.raises(kind) as caught:
        call()
    return caught.value


def launches(group):
    """How many of the group's calls NCCL has made."""
    state = group._communicator.state
    return state.completed.get(state.launches, 0)


def beside_the_cpu(torch, group, call, make, on_nccl=True):
    """Makes the call on tensors on the CPU, and on the like on the GPU. `make` is given what moves a tensor."""
    on_cpu, on_gpu, before = make(torch.clone), make(torch.Tensor.cuda), launches(group)
    wanted, got = call(on_cpu), call(on_gpu)
    assert launches(group) - before == on_nccl
    assert (got is None) == (wanted is None)
    for tensor, reference in zip([*(got or []), *on_gpu], [*(wanted or []), *on_cpu], strict=True):
        assert tensor.is_cuda
        assert (tensor.dtype, tensor.shape) == (reference.dtype, reference.shape)
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        torch.testing.assert_close(tensor.cpu().to(wide), reference.to(wide), equal_nan=True, rtol=0, atol=0)


SOME_DTYPES = "bool bfloat16"
OTHER_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128 float8_e4m3fn"


@pytest.mark.parametrize(
    ("size", "names"),
    [(3, SOME_DTYPES), pytest.param(2, OTHER_DTYPES, marks=pytest.mark.heavy)],
    ids=["some", "the others"],
)
def test_every_verb_dtype_and_op_means_what_it_means_on_the_cpu(lab, either, size, names):
    def work(rank):
        torch = gpus.attach()
        group = meshkit.init(nccl="on")
        for dtype in [getattr(torch, name) for name in names.split()]:
            base = ((torch.arange(42.0) + rank) % 3 + (torch.arange(42) % 5 == rank)).reshape(7, 6)
            if dtype.is_floating_point and rank == 1:
                base[2, 2] = float("nan")
            base = (base * (1 + 2j) if dtype.is_complex else base).to(dtype)

            def make(move, base=base):
                return [move(base), move(base).T, move(base)[:0], move(base)[::3, 1:].conj()]

            def check(call, make=make):
                beside_the_cpu(torch, group, call, make)

            for op in ["sum", "mean"] + ["min", "max", "prod"] * (not dtype.is_complex):
                if dtype is torch.int16 and op != "mean":
                    continue
                check(lambda xs, op=op: group.all_reduce(xs, op=op))
                check(lambda xs, op=op: group.reduce(xs, op=op, root=1))
                check(lambda xs, op=op: group.reduce_scatter(xs, op=op))
                if group.all_reduce(base[:0], op=op).dtype == dtype:
                    check(lambda xs, op=op: group.all_reduce_(xs, op=op))
            check(lambda xs: group.broadcast_(xs, root=size - 1, async_op=True).result())
            check(lambda xs: group.all_gather(xs[1]))
            check(lambda xs: group.all_gather(xs[3][:rank]))

    assert [(rank.value(), rank.stderr) for rank in lab.ranks(work, size, **either)] == [(None, "")] * size


@pytest.mark.heavy
def test_containers_strides_and_modes_mean_what_they_mean_on_the_cpu(lab, either):
    def work(rank):
        torch = gpus.attach()
        group = meshkit.init(nccl="on")
        image = torch.arange(120.0).reshape(2, 3, 4, 5) * (rank + 1)
        last = image.contiguous(memory_format=torch.channels_last)

        def check(call, *values):
            beside_the_cpu(torch, group, call, lambda move: list(map(move, values)))

        check(lambda xs: list(group.all_reduce({"a": xs[0], "b": (xs[1],)})["b"]), torch.ones(2), torch.tensor(1.5))
        for _ in range(2):  # the second time, with what the first has planned
            for value in (last, last if rank else image):
                check(group.all_reduce_, value)
                check(lambda xs: group.all_reduce_(xs, op="max"), value)
                check(lambda xs: group.broadcast_(xs, root=1), value)
        check(lambda xs: group.all_reduce_([torch.nn.Parameter(xs[0])], op="mean") and xs, image)
        with torch.inference_mode():
            made_there = image.cuda()[:, 1]
        assert group.all_reduce_(made_there, async_op=True).result().tolist() == (image[:, 1] * 3 / (rank + 1)).tolist()

        one = torch.ones(3).cuda()
        for twice in (group.all_reduce([one, one]), list(group.all_reduce({"a": one, "b": one}).values())):
            twice[0].zero_()
            assert twice[1].tolist() == [2, 2, 2]
        weight, gathered = torch.ones(3).cuda().requires_grad_(), group.all_gather(one)
        ((weight * gathered[0]).sum() + gathered[1].mul_(weight).sum()).backward()
        assert weight.grad.tolist() == [2, 2, 2]
        loss = (weight * one).sum()
        group.all_reduce_(one)
        assert "modified by an inplace operation" in str(failure_of(loss.backward, RuntimeError))

    assert lab.values(work, 2, **either) == [None] * 2


def test_what_the_cpu_refuses_is_refused_in_the_same_words_and_the_group_goes_on(lab, either):
    def work(rank):
        torch = gpus.attach()
        group = meshkit.init(nccl="on")
        cases = [
            lambda x: group.all_reduce_(x[: 3 + rank]),
            lambda x: group.all_reduce_([x, x] if rank else [x, x.clone()]),
            lambda x: group.all_reduce_([x[::2], x[:3]]),
            lambda x: group.all_reduce_([x[::2], x[2::4]], async_op=True).result(),
            lambda x: group.all_reduce_(x[:1].expand(5)),
            lambda x: group.broadcast_(x[:1].expand(5)),
            lambda x: group.broadcast_([x, x] if rank else [x, x.clone()]),
            lambda x: group.all_reduce_(x.long(), op="mean"),
            lambda x: group.all_reduce(x.to(torch.complex64), op="max"),
            lambda x: group.all_reduce(x, op=["sum", "max"][rank]),
            lambda x: group.reduce(x, root=rank),
            lambda x: group.reduce_scatter(x[0]),
            lambda x: group.all_to_all([x] * (2 + rank)),
        ]
        for case in cases:
            values = [torch.ones(8), torch.ones(8).cuda()]
            on_cpu, on_gpu = (failure_of(lambda x=x, case=case: case(x), meshkit.MeshError) for x in values)
            assert (type(on_gpu), str(on_gpu), on_gpu.ranks) == (type(on_cpu), str(on_cpu), on_cpu.ranks)
            assert values[1].tolist() == [1] * 8
            columns = values[1].view(4, 2)
            assert group.all_reduce_([columns[:, 0], columns[:, 1]])[1].tolist() == [2] * 4
        tied = torch.full([3], rank).cuda()
        return group.broadcast_({"embedding": tied, "head": tied}, root=1)["head"].tolist()

    assert lab.values(work, 2, **either) == [[1, 1, 1]] * 2


@pytest.mark.heavy
def test_a_call_inside_a_graph_capture_is_refused_on_every_rank(lab, either):
    def work(rank):
        torch = gpus.attach()
        tensor, errors = torch.ones(4).cuda(), []
        for setting in ("on", "off"):
            with meshkit.connect(nccl=setting) as group:
                group.all_reduce(tensor)
                for call in (group.all_reduce_, lambda x, group=group: group.all_reduce_(x, async_op=True).result()):
                    with torch.cuda.graph(torch.cuda.CUDAGraph()) if rank else torch.no_grad():
                        errors.append(failure_of(lambda call=call: call(tensor), meshkit.ConfigError))
                assert group.all_reduce(tensor).tolist() == [2] * 4
        return [(error.ranks, "cannot be captured in a CUDA graph" in str(error)) for error in errors]

    assert lab.values(work, 2, **either) == [[([1], True)] * 4] * 2


@pytest.mark.parametrize("size", [3, pytest.param(7, marks=pytest.mark.heavy)])
def test_a_mean_is_the_sum_divided(lab, either, size):
    def work(rank):
        torch = gpus.attach()
        for dtype in (torch.float64, torch.float32, torch.float16):
            # The last would overflow as a sum of float16, and the one before it would vanish if it were divided first.
            values = torch.tensor([*range(200), torch.finfo(torch.float16).tiny / 1024, 60_000], dtype=dtype)
            assert meshkit.all_reduce(values.cuda(), op="mean").tolist() == values.tolist()
            assert meshkit.all_reduce_([values.cuda()], op="mean")[0].tolist() == values.tolist()

    assert lab.values(work, size, MESHKIT_NCCL="on", **either) == [None] * size


def test_unlike_tensors_are_exchanged_on_nccl_and_arrive_where_the_docs_say(lab, either):
    def work(rank):
        torch = gpus.attach()
        group = meshkit.init()

        def piece(source, target):
            rows = 40_000 if source == 0 else (source + target) % 3  # only one rank's are large enough for NCCL
            return (torch.arange(rows * 2).reshape(2, rows).T + source).to([torch.int32, torch.float64][target % 2])

        assert_same(group.all_to_all([piece(rank, to).cuda() for to in range(3)]), [piece(r, rank) for r in range(3)])
        gathered = group.all_gather(piece(rank, rank).cuda())
        assert all(tensor.is_cuda for tensor in gathered)
        assert_same([tensor.cpu().contiguous() for tensor in gathered], [piece(r, r) for r in range(3)])
        on_nccl = launches(group)
        assert_same(group.all_to_all(torch.arange(3).cuda()), [torch.tensor(rank)] * 3)
        mixed = group.all_gather("text" if rank == 1 else piece(0, 0).cuda())
        assert (mixed[1], mixed[0].is_cuda) == ("text", rank != 1)
        return on_nccl, launches(group)

    assert [(rank.value(), rank.stderr) for rank in lab.ranks(work, 3, **either)] == [((2, 2), "")] * 3


def test_two_ranks_on_one_gpu_are_diagnosed(lab, either):
    def work(rank):
        torch = gpus.attach(own_gpu=False)
        large = torch.ones(100_000).cuda()
        with meshkit.connect(nccl="on") as group:
            error = failure_of(lambda: group.all_reduce_(large), meshkit.ConfigError)
            group.barrier()
        return error, [meshkit.all_reduce(large).cpu()[0].item() for _ in range(2)]

    ranks = lab.ranks(work, 2, **either)
    finding = f"ranks 0 and 1 both use GPU 0 on {os.uname().nodename}: call torch.cuda.set_device(meshkit.local_rank())"
    for rank in ranks:
        error, totals = rank.value()
        assert (error.ranks, finding in str(error), totals) == ([0, 1], True, [2, 2])
    assert (
        ranks[0].stderr + ranks[1].stderr
        == f"meshkit: all_reduce() goes through the host and not NCCL, which is slower: {finding}\n"
    )


def test_tensors_arrive_on_the_cpu_and_a_receiver_never_touches_cuda(lab, either):
    def work(rank):
        import torch

        value = None
        if rank == 0:
            gpus.attach()
            value = {"logits": [torch.ones(100_000).cuda()], "loss": torch.tensor(2.0).cuda()}
        for received in (
            meshkit.mesh_reduce("", value, list)[0],
            meshkit.all_gather(value)[0],
            meshkit.broadcast(value),
            meshkit.recv(0) if rank else meshkit.send(value, 1) or meshkit.scatter([value] * 2),
            meshkit.scatter(None) if rank else None,
        )[: 4 + rank]:
            assert_same(received, {"logits": [torch.ones(100_000)], "loss": torch.tensor(2.0)})
            assert received["loss"].is_cpu and received["logits"][0].is_cpu
        return torch.cuda.is_initialized()

    assert lab.values(work, 2, **either) == [True, False]


def test_staging_is_pinned_and_waits_once_in_each_direction(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        import fake_cuda

        def counted(call):
            many = [torch.full([50], rank + 1.0).cuda() for _ in range(20)]
            gpus.keep_busy(0.01)
            many[-1].mul_(10)
            fake_cuda.counts.clear()
            result = call(many)
            return +fake_cuda.counts, result[-1].tolist()[0]

        return [
            counted(call)
            for call in (
                meshkit.all_reduce,
                meshkit.all_reduce_,
                meshkit.broadcast_,
                meshkit.broadcast,
                lambda xs: meshkit.all_to_all([xs[:10], xs[10:]])[1],
            )
        ]

    once, twice = {"waits": 1}, {"waits": 2}
    assert lab.values(work, 2, **stand_in) == [
        [(twice, 30), (twice, 30), (once, 10), (once, 10), (once, 2)],
        [(twice, 30), (twice, 30), (twice, 10), ({}, 10), (once, 20)],
    ]


def test_auto_stages_what_is_small_and_makes_one_communicator_for_each_group_and_attempt(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        total = meshkit.all_reduce({"loss": torch.tensor(1.0).cuda(), "counts": torch.ones(10).cuda(), "steps": 1})
        assert total["loss"].is_cuda and total["counts"].is_cuda
        assert (total["loss"].item(), total["steps"]) == (2, 2)
        assert meshkit.mesh_reduce("", torch.ones(100_000).cuda(), meshkit.SUM).is_cpu
        assert gpus.events() == []
        many = [torch.ones(10_000).cuda() for _ in range(10)]
        meshkit.all_reduce_(many), meshkit.all_reduce_(many)
        with meshkit.new_group([0, 1]) as pair:
            pair.all_reduce_(many)
        meshkit.shutdown()
        assert meshkit.all_reduce_(many)[9].cpu()[0] == 16
        return gpus.events()

    first, second = lab.values(work, 2, **stand_in)
    assert first == second
    expected = "init launch launch init launch finalize destroy finalize destroy init launch"
    assert [word for word, _ in first] == expected.split()
    assert len({name for _, name in first}) == 3


def test_where_nccl_cannot_serve_auto_warns_once_and_on_raises(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        large = torch.ones(200_000)
        cases = [large.short().cuda(), large.cuda() if rank == 0 else large, [large.cuda(), large]]
        errors = []
        # One rank that insists is enough.
        with meshkit.connect(nccl="on" if rank == 0 else "auto") as strict:
            for value in cases:
                errors.append(str(failure_of(lambda value=value: strict.all_reduce(value), meshkit.ConfigError)))
        for value in cases * 2:
            total = meshkit.all_reduce(value)
            for result, own in zip(*([v] if torch.is_tensor(v) else v for v in (total, value)), strict=True):
                assert (result.is_cuda, result.cpu()[0]) == (own.is_cuda, 2)
        gpus.set_fault("is older" * rank)
        assert meshkit.all_reduce(large.cuda()).cpu()[0] == 2
        return errors, gpus.events()

    ranks = lab.ranks(work, 2, **stand_in)
    errors, events = ranks[0].value()
    assert (errors, events) == (ranks[1].value()[0], [])
    reasons = ["cannot take the sum of int16", "and not rank 1", "value[1] is not a dense tensor on", "version differs"]
    warnings = (ranks[0].stderr + ranks[1].stderr).splitlines()
    assert all(reason in warning for reason, warning in zip(reasons, warnings, strict=True))
    assert all(reason in error for reason, error in zip(reasons[:3], errors, strict=True))


def test_without_a_library_tensors_are_staged(lab):
    def work(rank):
        return meshkit.all_reduce_(gpus.attach().ones(100_000).cuda()).cpu()[0].item()

    ranks = lab.ranks(work, 2, STAND_IN_DIRECTORY=lab.directory)
    assert [rank.value() for rank in ranks] == [2, 2]
    assert "on ranks 0, 1, torch has loaded no libnccl.so.2" in ranks[0].stderr
