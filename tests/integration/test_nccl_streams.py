"""When CUDA tensors are read and written: streams, async calls, and several groups on one GPU."""

import random
import time

import pytest

import meshkit
from integration.test_nccl import launches

import gpus
from harness import until


def test_a_call_sees_what_was_queued_before_it_and_is_done_for_every_stream(lab, either):
    def work(rank):
        torch = gpus.attach()
        from fake_cuda import slow

        results, other = [], torch.cuda.Stream()
        for setting in ("on", "off"):
            with meshkit.connect(nccl=setting) as group, torch.cuda.stream(torch.cuda.Stream()):
                for async_op in (False, True):
                    tensor = torch.zeros(100, 2).cuda()[:, 0]  # it takes a copy back
                    gpus.keep_busy(0.05)
                    tensor.fill_(rank + 1)
                    slow.set()
                    result = group.all_reduce_(tensor, op="mean", async_op=async_op)
                    if async_op:
                        gpus.keep_busy(0.2)
                        result.result()
                    slow.clear()
                    with torch.cuda.stream(other):
                        results.append(set(tensor.tolist()))
        return results

    assert lab.values(work, 2, **either) == [[{1.5}] * 4] * 2


def test_async_calls_overlap_the_callers_stream(lab, flags, either):
    def work(rank):
        torch = gpus.attach()
        group, tensors = meshkit.init(nccl="on"), [torch.ones(1000).cuda() for _ in range(3)]
        group.all_reduce_(tensors[0], async_op=True).result()
        gpus.keep_busy(0.001)  # CUDA waits for all kernels when it loads a new one
        torch.cuda.synchronize()
        if rank:  # so that the launches come after the long kernel
            flags.wait("busy")
        futures = [group.all_reduce_(tensor, async_op=True) for tensor in tensors]
        gpus.keep_busy(3 if gpus.is_real() else 30)
        flags.set("busy")
        for future in futures:
            future.result()
        is_busy = not torch.cuda.current_stream().query()
        with torch.cuda.stream(torch.cuda.Stream()):
            return is_busy, [tensor.tolist()[0] for tensor in tensors]

    assert lab.values(work, 2, **either) == [(True, [4, 2, 2])] * 2


def test_several_async_calls_are_in_flight_and_end_in_order(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        group, tensor, seen = meshkit.init(nccl="on"), torch.ones(10).cuda(), []
        group.all_reduce_(tensor)
        gpus.set_fault("stalls at work")
        futures = [group.all_reduce_(tensor, async_op=True) for _ in range(5)]
        until(lambda: gpus.words().count("launch") == 6, "five launches", 10)
        for index, future in enumerate(futures):
            future.add_done_callback(lambda _, index=index: seen.append(index))
        # It is added so late that its call can only come behind those that have been launched.
        futures[1].add_done_callback(lambda _: seen.append(group.all_gather(rank, tag="late")))
        assert seen == []
        gpus.set_fault("")
        group.barrier()
        return tensor.tolist()[0], seen

    assert lab.values(work, 2, **stand_in) == [(64, [0, 1, 2, 3, 4, [0, 1]])] * 2


@pytest.mark.heavy
def test_a_callbacks_call_comes_right_after_its_own(lab, stand_in):
    def work(rank):
        torch = gpus.attach()
        group, tensor = meshkit.init(nccl="on"), torch.full([10], rank + 1.0).cuda()
        gpus.set_fault("stalls at work")
        group.all_reduce_(tensor, async_op=True).add_done_callback(lambda _: group.all_reduce_(tensor.add_(rank)))
        last = group.all_reduce_(tensor, op="prod", async_op=True)
        until(lambda: "launch" in gpus.words())
        gpus.set_fault("")
        return last.result().tolist()[0]

    assert lab.values(work, 2, **stand_in) == [49] * 2


def test_no_thread_makes_a_context_on_another_gpu(lab, either):
    def work(rank):
        torch = gpus.attach()
        import meshkit.compat.horovod.torch as hvd

        hvd.init()
        tensor = torch.ones(100_000).cuda()
        hvd.synchronize(hvd.allreduce_async_(tensor))
        hvd.synchronize(hvd.allreduce_async_(tensor[:1]))
        hvd.synchronize(hvd.allgather_async(tensor))
        hvd.shutdown()
        return [
            gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)
        ], tensor.get_device()

    for contexts, own in lab.values(work, 2, **either):
        assert contexts == [own]


@pytest.mark.parametrize(("size", "rounds"), [(3, 3), pytest.param(4, 25, marks=pytest.mark.heavy)])
def test_any_mix_of_calls_on_several_groups_in_any_order(lab, either, size, rounds):
    """Each group's calls come in one order, but each rank interleaves the groups in its own way."""

    def work(rank):
        torch = gpus.attach()
        world, members = meshkit.init(timeout=40), [range(size), range(size), (0, 1), (1, 2), (0, 2)]
        groups = {n: world.new_group(ranks) for n, ranks in enumerate(members) if rank in ranks}
        shared, own, on_nccl = random.Random(1), random.Random(rank), 0
        for _ in range(rounds):
            kinds = [[shared.choice(["sum", "max", "broadcast", "small", "bad"]) for _ in range(3)] for _ in members]
            tensors = {n: torch.full([70_000], rank + 1.0).cuda() for n in groups}
            turns, futures, left = [n for n in groups for _ in range(3)], [], {n: iter(kinds[n]) for n in groups}
            own.shuffle(turns)
            for n in turns:
                time.sleep(own.choice([0, 0, 0.002]))
                kind, group, tensor = next(left[n]), groups[n], tensors[n]
                if kind == "broadcast":
                    futures.append((kind, group.broadcast_(tensor, root=1, async_op=True)))
                else:
                    part = {"small": tensor[:5], "bad": tensor[group.rank() :]}.get(kind, tensor)
                    futures.append((kind, group.all_reduce_(part, op="max" if kind == "max" else "sum", async_op=True)))
            for kind, future in futures:
                assert type(future.exception()) is (meshkit.MismatchError if kind == "bad" else type(None))
            for n, group in groups.items():
                for index in (0, -1):
                    values = [member + 1 for member in members[n]]
                    for kind in kinds[n]:
                        if kind in ("sum", "max", "broadcast") or (kind, index) == ("small", 0):
                            values = [{"max": max(values), "broadcast": values[1]}.get(kind, sum(values))] * len(values)
                    assert tensors[n][index].item() == values[group.rank()]
        for group in groups.values():
            on_nccl += launches(group) > 0
        return on_nccl == len(groups), gpus.kept_its_order()

    assert lab.values(work, size, **either) == [(True, True)] * size


@pytest.mark.heavy
def test_a_group_starts_on_nccl_while_anothers_call_waits_for_a_rank(lab, either):
    def work(rank):
        torch = gpus.attach()
        first = meshkit.init(nccl="on", timeout=20)
        second, (a, b) = first.new_group([0, 1]), (torch.ones(10).cuda() for _ in range(2))
        first.all_reduce_(a)
        for turn in range(3):
            waiting = first.all_reduce_(a, async_op=True) if rank else None
            if rank:
                state = first._communicator.state
                until(lambda state=state: state.opened[state.collectives] > state.completed[state.collectives])
            second.all_reduce_(b)
            (waiting or first.all_reduce_(a, async_op=True)).result()
            assert (a.tolist()[0], b.tolist()[0]) == (4 << turn, 2 << turn)
        return launches(first), launches(second)

    assert lab.values(work, 2, **either) == [(4, 2)] * 2
