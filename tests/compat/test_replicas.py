"""A module's tensors by name, as `DistributedDataParallel` keeps them from step to step."""

import pytest

torch = pytest.importorskip("torch")

from meshkit.compat.torch.replicas import NamedTensors  # noqa: E402


def test_an_interrupted_update_is_made_again(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    module = torch.nn.Linear(2, 2)
    named = NamedTensors(module, "parameters")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "named_parameters", interrupt)
        named.current()
    assert list(named.current()) == ["weight", "bias"]
