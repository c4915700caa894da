"""The table of launchers that describe a rank in environment variables."""

from __future__ import annotations

import enum
import functools
import os
import re
import socket
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from meshkit import settings as parsers
from meshkit.addresses import Address, loopback_host, parse_address, parse_host
from meshkit.errors import ConfigError
from meshkit.launch import rundir
from meshkit.launch.variables import count_in, rank_in, text, variable
from meshkit.process import interrupts
from meshkit.protocol import ROUND_VARIABLE

_PMI_TIMEOUT = 30.0


class Layer(enum.IntEnum):
    """The kinds of launcher, in the order in which they usually nest, from the inside out."""

    # A library that the script itself has set up: torch.distributed or jax.distributed.
    SCRIPT = enum.auto()
    LIGHTNING = enum.auto()
    TORCHRUN = enum.auto()
    # RANK and WORLD_SIZE from no known launcher: set by hand for each process, or by a platform for each pod.
    PLAIN = enum.auto()
    DMLC = enum.auto()
    XRT = enum.auto()
    HOROVOD = enum.auto()
    MPI = enum.auto()
    SCHEDULER = enum.auto()
    # Many of the above set PMI's variables too.
    PMI = enum.auto()
    # One process on each host.
    PLATFORM = enum.auto()


class Launcher(NamedTuple):
    """One launcher's row: the names of its variables, and functions for what has no variable of its own."""

    layer: Layer
    rank: str
    world_size: str
    local_rank: str = ""
    local_world_size: str = ""
    # Returns whatever else the launcher tells, as fields of Launch.
    more: Callable[[], dict[str, Any]] = dict
    # The launcher counts only where this variable is set too.
    only_with: str = ""
    # Finds the size where that is in no variable of the launcher's.
    ask_size: Callable[[], int | None] = lambda: None


def _identity(launcher: str, *names: str) -> str | None:
    """Returns a launch's identity, from the first of the named variables that is set."""
    value = text(*names)
    return f"{launcher}-{value}" if value else None


def _named(launcher: str, *names: str) -> Callable[[], dict[str, Any]]:
    """Returns the `more` of a launcher that tells only its identity."""
    return lambda: {"identity": _identity(launcher, *names)}


def _torchrun() -> dict[str, Any]:
    run_id = text("TORCHELASTIC_RUN_ID")
    key = text(ROUND_VARIABLE) if run_id else rundir.launch_key()
    return {"identity": None if run_id == "none" else run_id, "key": key}


def _horovod() -> dict[str, Any]:
    return {
        "identity": _identity("horovod", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
        "domain": text("HOROVOD_GLOO_RENDEZVOUS_ADDR"),
    }


def _xrt() -> dict[str, Any]:
    address = variable("XRT_MESH_SERVICE_ADDRESS", parse_address)
    if address is None:
        return {}
    return {"embedded_at": address, "identity": f"xrt-{address.port}", "domain": address.host}


def _open_mpi() -> dict[str, Any]:
    # Up to version 4, mpirun gives each job a random key for its transports.
    password = text("OMPI_MCA_orte_precondition_transports")
    return {"identity": text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"), "password": password}


def _mpich() -> dict[str, Any]:
    # MPICH names no job, but the ranks of one host all talk to one proxy process.
    if text("MPI_LOCALNRANKS") != text("PMI_SIZE"):
        return {}
    try:
        with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as proxy:
            (pid,) = struct.unpack("i", proxy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
    except (KeyError, ValueError, OSError, AttributeError):
        pid = os.getppid()
    return {"identity": f"mpich-{pid}"}


def _mpich_by_port() -> dict[str, Any]:
    proxy = variable("PMI_PORT", parse_address)
    return {"identity": f"mpich-{proxy.port}"} if proxy and count_in("MPI_LOCALNRANKS") == _pmi_size() else {}


def _pmi_size() -> int | None:
    proxy, rank = variable("PMI_PORT", parse_address), rank_in("PMI_ID")
    return None if proxy is None or rank is None else _ask_pmi(proxy, rank)


@functools.cache
def _ask_pmi(proxy: Address, rank: int) -> int:
    """Asks MPICH's proxy on this host for the number of ranks. With `-pmi-port`, nobody else knows it.

    The proxy ends a job whose rank just hangs up, so the exchange ends with `finalize`.
    """
    try:
        with socket.create_connection((loopback_host(), proxy.port), _PMI_TIMEOUT) as link, link.makefile("rw") as talk:
            print(f"cmd=initack pmiid={rank}", file=talk, flush=True)
            answer = "".join(talk.readline() for _ in range(4))
            print("cmd=finalize", file=talk, flush=True)
            talk.readline()
    except OSError as error:
        interrupts.reraise_interrupt(error)
        answer = str(error)
    if size := re.search(r"cmd=set size=(\d+)", answer):
        return int(size[1])
    raise ConfigError(
        f"MPICH's proxy at PMI_PORT={proxy} does not tell the number of ranks ({answer!r:.200}). "
        "Set MESHKIT_WORLD_SIZE, or leave out -pmi-port"
    )


def _flux() -> dict[str, Any]:
    here = count_in("FLUX_JOB_SIZE") if text("FLUX_JOB_NNODES") == "1" else None
    return {"identity": _identity("flux", "FLUX_JOB_ID"), "local_world_size": here}


def first_slurm_host(nodes: str) -> str:
    """Returns the first host of a list such as `a[009-11]x,b[1,4-5]`."""
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", nodes)
    assert first is not None
    return parse_host(re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0]))


def _slurm_tasks_per_node(counts: str) -> list[int]:
    """Expands a list such as `2(x3),1` to one count for each node."""
    expanded = []
    for part in counts.split(","):
        match = re.fullmatch(r"(\d{1,7})(?:\(x(\d{1,7})\))?", part)
        if match is None:
            raise ValueError("expected counts such as 2(x3),1")
        expanded += [int(match[1])] * int(match[2] or 1)
    return expanded


def _slurm() -> dict[str, Any]:
    # The lists are sorted by name. In a heterogeneous or arbitrary step, ranks and node ids are in another order.
    first_host = variable("SLURM_STEP_NODELIST", first_slurm_host)
    own_host = text("SLURMD_NODENAME")
    job = text("SLURM_JOB_ID")
    return {
        "identity": f"slurm-{job}.{text('SLURM_STEP_ID')}" if job else None,
        "domain": first_host,
        "host": first_host,
        "on_host": own_host == first_host if own_host and first_host else None,
        "local_world_size": _slurm_tasks_here(),
    }


def _slurm_tasks_here() -> int | None:
    counts = variable("SLURM_STEP_TASKS_PER_NODE", _slurm_tasks_per_node) or []
    node = variable("SLURM_NODEID", parsers.rank_number)
    if tasks := text("SLURM_GTIDS"):
        return len(tasks.split(","))
    return counts[node] if node is not None and node < len(counts) else None


def _leader_worker_set() -> dict[str, Any]:
    leader = variable("LWS_LEADER_ADDRESS", parse_host)
    return {"identity": f"lws-{leader}" if leader else None, "host": leader, "local_rank": 0, "local_world_size": 1}


def _aws_batch() -> dict[str, Any]:
    # The main node may have any index, and is not told its own address. A node's job id ends in `#index`.
    is_main = text("AWS_BATCH_JOB_NODE_INDEX") == (text("AWS_BATCH_JOB_MAIN_NODE_INDEX") or "0")
    main = socket.gethostname() if is_main else variable("AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS", parse_host)
    job = (text("AWS_BATCH_JOB_ID") or "").partition("#")[0]
    return {
        "identity": f"batch-{job}" if job else None,
        "host": main,
        "on_host": is_main,
        "local_rank": 0,
        "local_world_size": 1,
    }


def _with_prefix(layer: Layer, prefix: str, more: Callable[[], dict[str, Any]]) -> Launcher:
    return Launcher(layer, f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE", more)


TORCHRUN = Launcher(Layer.TORCHRUN, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", _torchrun)
_MPICH = Launcher(Layer.MPI, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", _mpich, "MPI_LOCALRANKID")
OTHERS = [
    Launcher(Layer.XRT, "XRT_SHARD_ORDINAL", "XRT_SHARD_WORLD_SIZE", "XRT_SHARD_LOCAL_ORDINAL", more=_xrt),
    _with_prefix(Layer.HOROVOD, "HOROVOD", _horovod),
    _with_prefix(Layer.MPI, "OMPI_COMM_WORLD", _open_mpi),
    _MPICH,
    _MPICH._replace(rank="PMI_ID", world_size="", more=_mpich_by_port, only_with="PMI_PORT", ask_size=_pmi_size),
    _with_prefix(Layer.MPI, "MV2_COMM_WORLD", _named("mvapich", "MPIRUN_ID")),
    _with_prefix(Layer.MPI, "MVP_COMM_WORLD", _named("mvapich", "MPIRUN_ID")),
    Launcher(Layer.SCHEDULER, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", more=_flux),
    _with_prefix(Layer.SCHEDULER, "JSM_NAMESPACE", _named("jsrun", "PMIX_NAMESPACE", "LSB_JOBID")),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process. Only srun sets the step's.
    Launcher(
        Layer.SCHEDULER,
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        more=_slurm,
        only_with="SLURM_STEP_NUM_TASKS",
    ),
    # With PMIx in place of Cray's PMI, PALS gives no size.
    Launcher(
        Layer.SCHEDULER,
        "PALS_RANKID",
        "PMI_SIZE",
        "PALS_LOCAL_RANKID",
        "PALS_LOCAL_SIZE",
        _named("pals", "PALS_APID"),
        only_with="PALS_RANKID",
        ask_size=lambda: count_in("WORLD_SIZE"),
    ),
    Launcher(Layer.PMI, "PMI_RANK", "PMI_SIZE"),
    Launcher(Layer.PLATFORM, "JOB_COMPLETION_INDEX", "WORLD_SIZE", only_with="JOB_COMPLETION_INDEX"),
    Launcher(Layer.PLATFORM, "LWS_WORKER_INDEX", "LWS_GROUP_SIZE", more=_leader_worker_set),
    Launcher(Layer.PLATFORM, "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES", more=_aws_batch),
]
