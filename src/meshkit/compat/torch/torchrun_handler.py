"""torchrun's rendezvous handler, on the master's own membership. No call that a running agent makes can fail."""

from __future__ import annotations

import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any

from torch.distributed.elastic.rendezvous import api

from meshkit import addresses, internal, protocol, settings
from meshkit.compat.torch.store import Store
from meshkit.errors import ConfigError
from meshkit.settings import Settings
from meshkit.text import WarningSchedule, format_duration, printable, warn
from meshkit.v1 import master_pb2 as pb

__all__: list[str] = []

# torchrun adds `timeout` by itself. The others tune c10d's heartbeats, which meshkit's pings replace.
_NOT_OURS = ("timeout", "rank", "is_host", "read_timeout", "close_timeout", "heartbeat_timeout", "keep_alive_")
_SECRETS = {"token", "token_file", "auth"}


class _RoundStore(Store):
    """The store of one round's agents. They only set keys and count, so they can rebuild it on a restarted master."""

    _rewrites = True


def _free_port() -> int:
    with socket.socket() as trial:
        trial.bind(("", 0))
        return int(trial.getsockname()[1])


def _run_name(parameters: Any, master: addresses.Address) -> str:
    """Returns the name under which the agents meet. Without --rdzv-id, torchrun calls every job `none`."""
    if parameters.run_id != "none":
        return str(parameters.run_id)
    if parameters.max_nodes == 1:
        return f"alone-{secrets.token_hex(8)}"
    if parameters.min_nodes < parameters.max_nodes or not addresses.is_loopback(master.host):
        raise ConfigError("a job of several nodes needs --rdzv-id, or the nodes of any other job could join it")
    return protocol.DEFAULT_JOB


def _pass_to_workers(given: Settings) -> None:
    """Sets the variables by which the workers' own meshkit calls use this master too, unless they have another."""
    if settings.master_in_environment() not in (None, given.master):
        return
    # A secret from --rdzv-conf beats one from a variable. Once it is a variable itself, the others must go.
    secrets_in_use = {name for name in _SECRETS if given.sources.get(name) == name} or _SECRETS
    for name in _SECRETS - secrets_in_use:
        os.environ.pop(f"MESHKIT_{name.upper()}", None)
    for name in ("master", *secrets_in_use, "tls_ca", "tls_cert", "tls_key", "use_proxy"):
        if name in given.sources:
            os.environ[f"MESHKIT_{name.upper()}"] = str(getattr(given, name))


class TorchrunHandler(api.RendezvousHandler):
    """The rendezvous of one torchrun agent. The master forms the rounds, and this only waits for them."""

    def __init__(self, parameters: Any) -> None:
        config = {key: value for key, value in parameters.config.items() if not key.startswith(_NOT_OURS)}
        last_call = settings.read("last_call_timeout", config.pop("last_call_timeout", 30), settings.duration_or_zero)
        self._run_id = str(parameters.run_id)
        self._config = config
        self._settings = Settings.load({**config, "master": parameters.endpoint})
        if self._settings.master is None:
            raise ConfigError("give the address of a meshkit-master as --rdzv-endpoint=HOST:PORT")
        _pass_to_workers(self._settings)
        self._agent = internal.open_agent(
            self._settings,
            run=_run_name(parameters, self._settings.master),
            min_nodes=parameters.min_nodes,
            max_nodes=parameters.max_nodes,
            last_call=last_call,
            host=parameters.local_addr,
            port=_free_port(),
            waiting=True,
        )
        self._store: Store | None = None

    def get_backend(self) -> str:
        return "meshkit"

    def get_run_id(self) -> str:
        return self._run_id

    def next_rendezvous(self) -> api.RendezvousInfo:
        agent, state = self._agent, self._agent.state
        if not state.waiting:
            state.port = _free_port()
            state.waiting = True
            agent.tell()
        state.round.CopyFrom(self._await_round())
        state.waiting = False
        os.environ[protocol.ROUND_VARIABLE] = f"round-{state.round.id:x}"  # the workers start with a copy
        agent.tell()
        if self._store is not None:
            self._store.close()
        name = f"torchrun/{state.round.id:x}"
        timeout = timedelta(seconds=self._join_timeout)
        self._store = _RoundStore(str(self._settings.master), name, timeout=timeout, **self._config)
        # Node 0 reaches the master by loopback if it is the master's host. That is then the host to dial.
        host = agent.master_host if addresses.is_loopback(state.round.host) else state.round.host
        return api.RendezvousInfo(
            self._store, state.round.rank, state.round.size, api.RendezvousStoreInfo(host, state.round.port)
        )

    @property
    def _join_timeout(self) -> float:
        return min(self._settings.join_timeout or settings.DEFAULT_JOIN_TIMEOUT, 1e9)

    def _await_round(self) -> pb.Round:
        """Waits for a round that this agent has not been in yet, and returns it."""
        agent = self._agent
        started = time.monotonic()
        warnings = WarningSchedule(self._settings.stall_warning)
        while True:
            agent.changed.clear()
            status = agent.round_status
            waited = time.monotonic() - started
            if status.round.id not in (0, agent.state.round.id):
                return status.round
            if agent.fatal:
                raise api.RendezvousConnectionError(str(agent.fatal))
            if status.closed:
                raise api.RendezvousClosedError(f"the run '{printable(self._run_id)}' has ended")
            reason = printable(status.reason) if agent.disconnected_since is None else agent.outage_reason
            if waited >= self._join_timeout:
                raise api.RendezvousTimeoutError(f"gave up after {format_duration(waited)} (join_timeout): {reason}")
            if warnings.is_due(waited):
                warn(f"still joining after {format_duration(waited)}: {reason}")
            agent.changed.wait(0.1)

    def num_nodes_waiting(self) -> int:
        return self._agent.round_status.changes if self._agent.disconnected_since is None else 0

    def is_closed(self) -> bool:
        return self._agent.state.closed or self._agent.round_status.closed

    def set_closed(self) -> None:
        self._agent.close()

    def shutdown(self) -> bool:
        self.set_closed()
        return True
