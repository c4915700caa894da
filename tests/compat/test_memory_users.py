"""The count by which Horovod's buckets know that the script has kept a gradient."""

import pytest

torch = pytest.importorskip("torch")

from meshkit.compat.horovod.common.exceptions import UnsupportedError  # noqa: E402
from meshkit.compat.horovod.torch import _memory_users  # noqa: E402


@pytest.mark.parametrize("changed", [lambda storage: 1, None], ids=["it ignores views", "it cannot be called"])
def test_a_count_that_works_in_another_way_is_an_error(monkeypatch, changed):
    _memory_users.check_counting.__wrapped__()
    monkeypatch.setattr(torch._C, "_storage_Use_Count", changed)
    with pytest.raises(UnsupportedError, match="might overwrite it"):
        _memory_users.check_counting.__wrapped__()
