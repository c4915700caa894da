"""What a forked child is told if it cannot have a gRPC of its own."""

import types

import pytest

from meshkit.process import grpc_forks


def test_a_core_that_cannot_be_loaded_again_gives_an_error_with_a_hint(tmp_path):
    core = types.ModuleType("core")
    core.__file__ = tmp_path / "cygrpc.so"
    core.__file__.write_text("no library")
    with pytest.raises(ImportError, match=r"forked from a rank.*'spawn' method, or set TMPDIR"):
        grpc_forks._LazyCore(core).Channel  # noqa: B018
