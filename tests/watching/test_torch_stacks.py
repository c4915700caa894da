"""The check that torch's functions are where the watcher looks for them."""

import pytest

from meshkit.watching.torch import torch_stacks

torch = pytest.importorskip("torch")

unseen_waits = torch_stacks.unseen_waits.__wrapped__


def test_the_installed_torch_is_known():
    assert unseen_waits() == []


def test_a_dropped_function_is_noticed(monkeypatch):
    monkeypatch.delattr(torch.distributed.utils, "_sync_params_and_buffers")
    assert unseen_waits() == ["DistributedDataParallel"]


def test_a_function_that_has_moved_to_another_file_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.distributed.distributed_c10d, "new_group", torch.nn.Module.train)
    assert unseen_waits() == ["new_group"]


def test_a_function_that_lacks_an_attribute_is_noticed(monkeypatch):
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    monkeypatch.setattr(iterator, "__next__", iterator.__iter__)
    assert unseen_waits() == ["a DataLoader"]


def test_another_librarys_wrapper_is_no_change_of_torchs(monkeypatch):
    monkeypatch.setattr(torch.distributed.distributed_c10d, "init_process_group", lambda *arguments: None)
    assert unseen_waits() == []
