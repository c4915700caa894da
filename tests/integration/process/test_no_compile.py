"""Keeping `torch.compile` out of meshkit's wrappers."""

import sys

import pytest


@pytest.mark.heavy
def test_the_verbs_are_skipped_although_they_are_loaded_after_the_first_call(lab):
    script = """
        import torch, torch._dynamo, meshkit

        meshkit.watch()
        all_reduce = meshkit.all_reduce
        print(torch.compile(lambda x: all_reduce(x * 2) + 1, backend="eager")(torch.ones(1)).item())
    """
    process = lab.start([sys.executable, lab.script(script)])
    assert (process.succeed(), process.stderr) == ("3.0\n", "")
