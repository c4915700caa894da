"""Works out a launch's identity: a text that all its ranks share, and that differs between launches that may meet."""

from __future__ import annotations

import os
import secrets
import socket
import sys

from meshkit import addresses
from meshkit.addresses import Address, parse_host
from meshkit.errors import ConfigError
from meshkit.launch.key_value import KeyValueStore
from meshkit.launch.launch import Launch
from meshkit.launch.variables import variable
from meshkit.process import forks
from meshkit.protocol import short_digest
from meshkit.settings import Settings
from meshkit.transport.listener import host_id
from meshkit.v1 import master_pb2 as pb


def has_identity(launch: Launch) -> bool:
    """Returns False for a launch that is a part of a named job, since the name is all that the parts share."""
    return launch.is_whole or not launch.is_named


def identity_of(launch: Launch, settings: Settings, store: KeyValueStore | None) -> str:
    """Returns the launch's identity, or "" if it has none.

    Raises ConfigError if its ranks could then be taken for those of another launch.
    """
    if not has_identity(launch):
        return ""
    if store:
        return store.propose("meshkit/launch", f"store-{secrets.token_hex(8)}")
    # A rank's children may form a job of their own, on another port.
    port = f"port {launch.torch_port}" if launch.torch_port else None
    if launch.key:
        return _joined(launch.key, port)
    if not settings.master:  # only ranks that have worked out the same address meet there, by whatever name
        return _joined(launch.identity, port)
    named_host = variable("MASTER_ADDR", parse_host)
    rendezvous_address = str(Address(named_host, launch.torch_port)) if named_host and launch.torch_port else None
    # These say the same on every host, so the host itself must be added.
    domain = launch.domain or named_host
    is_local = (launch.is_local and not launch.domain) or (domain is not None and addresses.is_loopback(domain))
    host = f"on {socket.gethostname()} ({host_id():x})" if is_local else None
    if launch.identity or rendezvous_address or (host and launch.is_local):
        return _joined(launch.identity, launch.domain, rendezvous_address or port, host)
    if launch.is_named or addresses.is_loopback(settings.master.host):
        return _joined(port)
    raise ConfigError(
        f"nothing tells this launch ({launch.origin}) from others on the master at {settings.master}, so their ranks "
        "could mix. Give it a name of its own with MESHKIT_JOB or job=, the same on all its ranks"
    )


def descent_of(launch: Launch) -> pb.Descent | None:
    """Returns what tells this launch from a second one at the same address, if nothing but that address names it.

    It is a digest of multiprocessing's authkey, which the children of one parent share.
    """
    if launch.is_named or launch.identity or launch.key:
        return None
    descent = pb.Descent()
    # Where each parent is a rank, and has left that to a worker, the parents are the launch.
    is_handed_on = (launch.is_whole and forks.is_inherited(["RANK"])) or forks.is_inherited(["MESHKIT_RANK"])
    if forks.is_multiprocessing_child() and not is_handed_on:
        descent.family = short_digest(sys.modules["multiprocessing"].current_process().authkey)
    return descent


def job_variables() -> dict[str, str]:
    """Returns the variables that say which job and rank this process is.

    A process that serves several jobs in turn, as a pool's worker does, sets them anew for each.
    """
    names = ["MESHKIT_MASTER", "MESHKIT_JOB", "MESHKIT_RANK", "MESHKIT_WORLD_SIZE", "RANK", "WORLD_SIZE"]
    # Any other script may well choose a port for torch once it has joined.
    names += ["MASTER_PORT"] if forks.is_multiprocessing_child() else []
    return {name: os.environ[name] for name in names if name in os.environ}


def _joined(*parts: str | None) -> str:
    return " ".join(filter(None, parts))
