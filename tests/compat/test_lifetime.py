"""The reference counts that are read from torch's objects."""

import pytest

from meshkit import ConfigError

torch = pytest.importorskip("torch")

from meshkit.compat.torch import lifetime  # noqa: E402


def test_a_store_is_held_for_as_long_as_a_prefix_store_uses_it():
    lifetime.check_layout()
    store = torch.distributed.HashStore()
    holder = torch.distributed.PrefixStore("prefix", store)
    assert lifetime.is_held(store)
    del holder
    assert not lifetime.is_held(store)


@pytest.mark.parametrize("changed", [lambda: 1.5, lambda: 2**20], ids=["float", "int"])
def test_objects_of_another_layout_are_an_error_and_no_crash(monkeypatch, changed):
    monkeypatch.setattr(lifetime, "Work", changed)
    with pytest.raises(ConfigError, match="laid out in a new way"):
        lifetime.check_layout.__wrapped__()
