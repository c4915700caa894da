"""What a process is told about a master's address at which there is none."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import meshkit
from meshkit.addresses import Address, Endpoint
from meshkit.client.reachability import ProbeResult, SilentListenerError, find_server, probe_master
from meshkit.settings import Settings

import proxies
from harness import free_port


def at(port, **fields):
    return Endpoint((Address("127.0.0.1", port),), False, "a hint", **fields)


def test_with_no_master_the_error_says_how_to_start_one():
    port = free_port()
    with pytest.raises(
        meshkit.JoinError, match=f"nothing is listening on 127.0.0.1:{port}.*meshkit-master --port {port}"
    ):
        meshkit.init(f"127.0.0.1:{port}", rank=0, world_size=2, join_timeout=0.5)


def test_another_grpc_service_is_no_master():
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with pytest.raises(meshkit.JoinError, match="some other gRPC"):
        meshkit.connect(f"127.0.0.1:{port}", rank=0, world_size=2)
    server.stop(0).wait()


def test_a_closed_port_is_vacant_and_a_web_server_is_no_master():
    assert probe_master(at(free_port()), Settings()) is ProbeResult.VACANT
    with proxies.Server(proxies.answer_http) as web:
        assert probe_master(at(web.port), Settings()) is ProbeResult.SILENT
        with pytest.raises(meshkit.JoinError, match="is not a meshkit master: it answered 'HTTP/1"):
            find_server(at(web.port), Settings())


@pytest.mark.parametrize(
    ("start_here", "words"), [(None, "is frozen or busy"), (lambda: False, "is not a meshkit master")]
)
def test_silence_is_put_down_to_a_stranger_only_where_nobody_has_said_that_a_master_runs(start_here, words):
    with proxies.Server(proxies.stay_silent) as silent, pytest.raises(SilentListenerError, match=words):
        find_server(at(silent.port, start_here=start_here), Settings(), patience=0.05)
