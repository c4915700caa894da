"""Gloo's messages, which torch does not record, reach the account and a trace from the hooks. torch is a stand-in."""

import sys
import types

import pytest

from meshkit.watching.torch import p2p_hooks
from meshkit.watching.torch.torch_calls import TorchCalls


class Work:
    def __init__(self):
        self.meanwhile = lambda: None

    def wait(self):
        self.meanwhile()


class ProcessGroup:
    def send(self, *arguments):
        return Work()

    recv = recv_anysource = send


p2p_hooks.wrap(ProcessGroup, Work)


@pytest.mark.parametrize("backend", ["gloo", "meshkit"])
def test_each_message_on_gloo_is_counted_and_traced_once_with_its_tag(monkeypatch, backend):
    group, tensors = ProcessGroup(), [types.SimpleNamespace(is_cpu=True)]
    world = types.SimpleNamespace(pg_backend_config={group: f"cpu:{backend}"})
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", types.SimpleNamespace(_world=world))
    calls = TorchCalls()
    log, traced = calls.log(), []
    sent = group.send(tensors, 1, 0)
    sent.wait(), sent.wait()
    group.recv_anysource(tensors, 9).wait()
    assert [calls.progress()[0], calls.progress()[0]] == [2 if backend == "gloo" else 0, 0]
    last = group.recv(tensors, 1, 7)
    last.meanwhile = lambda: traced.extend(log.close())
    last.wait()
    expected = [("send", False), ("recv (tag 9)", False), ("recv (tag 7)", True)]
    assert [(call.name, call.is_unfinished) for call in traced] == (expected if backend == "gloo" else [])
