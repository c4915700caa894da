"""`meshkit.compat.xla` in a world of one."""

import pytest
import torch

import meshkit
import meshkit.compat.xla as xm


def test_alone_it_answers_the_defaults_and_still_calls_the_function():
    try:
        assert (xm.get_ordinal(), xm.get_local_ordinal(), xm.xrt_world_size()) == (0, 0, 1)
        assert (xm.get_ordinal(7), xm.get_local_ordinal(-1), xm.xrt_world_size(defval=8)) == (7, -1, 8)
        assert xm.is_master_ordinal() and xm.rendezvous(None, b"x") == [b"x"]
        assert xm.mesh_reduce("tag", 3, reduce_fn=lambda values: values) == [3]
        assert xm.all_reduce(xm.REDUCE_SUM, torch.ones(1), scale=0.5).item() == 1
    finally:
        meshkit.shutdown()


def test_what_is_left_out_or_wrong_says_so():
    ones = torch.ones(3)
    with pytest.raises(AttributeError, match="from torch_xla itself"):
        xm.xla_device()
    try:
        for text, call in {
            "needs torch_xla": xm.install,
            "join=False": lambda: xm.spawn(print, join=False),
            "one of sum, mul": lambda: xm.all_reduce("mean", ones),
            "is bitwise": lambda: xm.all_reduce(xm.REDUCE_OR, ones),
            "cannot be scaled": lambda: xm.all_reduce(xm.REDUCE_SUM, ones.long(), 0.5),
            "not float": lambda: xm.all_reduce(xm.REDUCE_SUM, 1.0),
            "each ordinal from 0 to 0 once": lambda: xm.all_gather(ones, groups=[[0, 1]]),
            "cannot be cut into 3": lambda: xm.all_to_all(ones, 0, 0, 3),
            "but the result is": lambda: xm.all_gather(ones, output=torch.ones(4)),
            "at most once on each side": lambda: xm.collective_permute(ones, [[0, 0], [0, 0]]),
            "has no gradient": lambda: xm.all_gather(torch.ones(1, requires_grad=True), output=torch.ones(1)),
            "no root_ordinal 1": lambda: xm.collective_broadcast([ones], 1),
        }.items():
            with pytest.raises(meshkit.MeshError, match=text):
                call()
    finally:
        meshkit.shutdown()
