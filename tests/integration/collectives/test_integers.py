"""Integer reductions against Python's integers, on every path that a call can take."""

import random

import numpy as np
import pytest
from values.test_integers import DTYPES, OPS, draw, exactly

import meshkit
from integration.collectives.test_plans import regrouped
from integration.compat.test_horovod import on_ranks

from harness import heavy


@pytest.mark.parametrize(
    ("size", "transport", "hosts"), [(2, "auto", None), (3, "auto", None), *heavy((4, "tcp", "abab"))]
)
def test_every_verb_is_exact_or_raises_on_all_ranks_and_changes_nothing(pool, size, transport, hosts):
    def check(group):
        group, dice, refused = regrouped(group, hosts), random.Random(size), 0
        rank = group.rank()
        for dtype in DTYPES:
            for op in [*OPS, "sum", "prod"]:
                # With tiny sizes, these lengths take a plan, the order of small arrays, and the ring.
                numbers, length = draw(dice, dtype, op, size), dice.choice([1, 11, 90, 900])
                at, wanted, wrap = dice.randrange(length), exactly(op, dtype, numbers), dice.choice([list, tuple])
                array = np.zeros(2 * length, dtype)[:: dice.choice([1, 2])][:length]
                array[at] = numbers[rank]
                verbs = [group.all_reduce, group.reduce, group.reduce_scatter, *[group.all_reduce_] * (op != "mean")]
                for verb in verbs:
                    if wanted is None:
                        refused += 1
                        with pytest.raises(meshkit.PayloadError, match=r"of value\[0\] comes to .* cannot hold"):
                            verb(wrap([array]), op=op)
                        assert array[at] == numbers[rank]
                        continue
                    result = verb(wrap([array]), op=op)
                    if verb == group.reduce_scatter:
                        result = [group.mesh_reduce("", result[0], meshkit.CONCAT)]
                    assert result is None or result[0][at].item() == wanted, (verb, op, dtype, numbers)
        return refused

    assert min(pool.run(size, check, transport=transport, tiny=True)) > 10


def test_the_adapters_averages_never_wrap_and_only_their_plain_sums_do(pool):
    def rank(hvd, torch):
        import datetime

        from torch.distributed import ReduceOp

        from meshkit.compat.torch.process_group import ProcessGroup

        backend = ProcessGroup(None, meshkit.new_group([0, 1]), datetime.timedelta(seconds=60))

        def by_torch(op, *tensors):
            backend.allreduce_coalesced(list(tensors), op).wait()
            return tensors[0].item()

        for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64):
            limits = torch.iinfo(dtype)
            for pair in [(limits.max, limits.max - 1), (limits.min, limits.min + 1)]:
                own = torch.tensor([pair[hvd.rank()]], dtype=dtype)
                average, total = (exactly(op, own.numpy().dtype, pair) for op in OPS[:-3:-1])
                assert hvd.allreduce(own).item() == hvd.reducescatter(own.repeat(2)).item() == average
                assert by_torch(ReduceOp.AVG, own.clone(), torch.ones(1)) == average
                assert by_torch(ReduceOp.AVG, own.clone(), torch.ones(1).bool()) == average
                assert hvd.allreduce(own, op=hvd.Sum).item() == by_torch(ReduceOp.SUM, own.clone()) == total
            large = torch.tensor([limits.max // 2], dtype=dtype)
            for call in (
                lambda x: hvd.allreduce(x, op=hvd.Product),
                lambda x: by_torch(ReduceOp.PRODUCT, x),
                lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2),
                lambda x: hvd.allreduce(x, op=hvd.Sum, postscale_factor=2),
            ):
                with pytest.raises(meshkit.PayloadError, match="cannot hold"):
                    call(large.clone())
        assert hvd.allreduce(torch.tensor([2**60 + 1]), op=hvd.Sum, postscale_factor=3).item() == 6 * (2**60 + 1)
        backend.shutdown()

    on_ranks(pool, 2, rank)
