"""Works out from the environment which rank this process is, and of what."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from meshkit import settings as parsers
from meshkit.addresses import Address, parse_address, parse_host, parse_port
from meshkit.errors import ConfigError
from meshkit.protocol import DEFAULT_JOB
from meshkit.settings import Settings

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Launch:
    # None asks the master for a rank.
    rank: int | None
    world_size: int
    # Where those two came from, for messages.
    origin: str
    local_rank: int | None = None
    local_world_size: int | None = None
    # The same on all ranks of one launch, and different between launches that may meet.
    identity: str | None = None
    job: str = DEFAULT_JOB
    # Rank 0's host, and the port that torch.distributed uses there.
    host: str | None = None
    torch_port: int | None = None
    # Where the launcher expects rank 0 to serve, or somebody else to.
    embedded_at: Address | None = None
    served_at: Address | None = None
    # False for a process that shows no sign of any launcher.
    detected: bool = True
    # Why rank 0 may not come under this launcher, and the cure.
    caveat: str = ""

    @property
    def one_host(self) -> bool:
        return self.local_world_size == self.world_size


def _variable(name: str, parse: Callable[[str], T]) -> T | None:
    value = os.environ.get(name)
    return parsers.read(name, value, parse) if parsers.tidy(value) else None


def _text(*names: str) -> str | None:
    return next(filter(None, (_variable(name, str) for name in names)), None)


def _local_rank(name: str) -> int | None:
    number = _variable(name, parsers.integer(-1, parsers.MAX_WORLD_SIZE))
    return None if number == -1 else number  # many scripts write -1 for "not distributed"


def torch_distributed() -> Any | None:
    """The module, if the script has a default process group."""
    module = sys.modules.get("torch.distributed")
    return module if module and hasattr(module, "is_initialized") and module.is_initialized() else None


class Launcher(NamedTuple):
    """A launcher that says all it knows in variables."""

    rank: str
    world_size: str
    local_rank: str = ""
    local_world_size: str = ""
    # The rest, as fields of Launch.
    more: Callable[[], dict[str, Any]] = dict
    # The launcher counts only where this variable is set too.
    only_with: str = ""


def _torchrun() -> dict[str, Any]:
    run_id = _text("TORCHELASTIC_RUN_ID")
    return {"identity": None if run_id == "none" else run_id}


def _xrt() -> dict[str, Any]:
    address = _variable("XRT_MESH_SERVICE_ADDRESS", parse_address)
    return {"embedded_at": address, "identity": address and f"xrt-{address.port}"}


def _horovod() -> dict[str, Any]:
    port = _text("HOROVOD_GLOO_RENDEZVOUS_PORT")
    return {"identity": port and f"horovod-{port}"}


def _open_mpi() -> dict[str, Any]:
    return {"identity": _text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")}


def _mpich() -> dict[str, Any]:
    """MPICH names no job, but the ranks of one host all talk to one proxy process."""
    if _text("MPI_LOCALNRANKS") != _text("PMI_SIZE"):
        return {}
    try:
        with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as proxy:
            (pid,) = struct.unpack("i", proxy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
    except (KeyError, ValueError, OSError, AttributeError):
        pid = os.getppid()
    return {"identity": f"mpich-{pid}"}


def first_slurm_host(nodes: str) -> str:
    """The first of a list such as `a[009-11]x,b[1,4-5]`."""
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", nodes)
    assert first is not None
    return parse_host(re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0]))


def _slurm_tasks_per_node(text: str) -> list[int]:
    """Expands `2(x3),1`."""
    parts = [re.fullmatch(r"(\d{1,7})(?:\(x(\d{1,7})\))?", part) for part in text.split(",")]
    if not all(parts):
        raise ValueError("expected counts such as 2(x3),1")
    return [int(part[1]) for part in parts if part for _ in range(int(part[2] or 1))]


def _slurm() -> dict[str, Any]:
    counts = _variable("SLURM_STEP_TASKS_PER_NODE", _slurm_tasks_per_node) or []
    node = _variable("SLURM_NODEID", parsers.rank_number)
    return {
        "identity": f"slurm-{_text('SLURM_JOB_ID')}.{_text('SLURM_STEP_ID')}",
        "host": _variable("SLURM_STEP_NODELIST", first_slurm_host),
        "local_world_size": counts[node] if node is not None and node < len(counts) else None,
    }


_TORCHRUN = Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", _torchrun)
# Launchers nest, as torchrun does under Slurm. The innermost comes first.
_CLUSTER_LAUNCHERS = [
    Launcher("XRT_SHARD_ORDINAL", "XRT_SHARD_WORLD_SIZE", "XRT_SHARD_LOCAL_ORDINAL", more=_xrt),
    Launcher("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", _horovod),
    Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        _open_mpi,
    ),
    Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", _mpich, only_with="MPI_LOCALRANKID"),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process. Only srun sets the step's.
    Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", more=_slurm, only_with="SLURM_STEP_NUM_TASKS"),
    Launcher("PMI_RANK", "PMI_SIZE"),
    Launcher("JOB_COMPLETION_INDEX", "WORLD_SIZE", only_with="JOB_COMPLETION_INDEX"),
]


class _Detector:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # What is missing from the first launcher that is only half there.
        self.complaint: str | None = None

    def find(self) -> Launch | None:
        found = self._read(_TORCHRUN) or self._from_torch_distributed() or self._from_lightning()
        found = found or self._from_dmlc()  # its trackers start it through MPI or Slurm
        for launcher in _CLUSTER_LAUNCHERS:
            found = found or self._read(launcher)
        return found or self._from_sagemaker()

    def _read(self, launcher: Launcher) -> Launch | None:
        if launcher.only_with and not _text(launcher.only_with):
            return None
        rank = _local_rank(launcher.rank)
        size = _variable(launcher.world_size, parsers.rank_count)
        if rank is None and size in (None, 1):
            return None
        origin = f"{launcher.rank}={rank}, {launcher.world_size}={size}"
        if rank is None and self._settings.rank is not None:
            rank, origin = self._settings.rank, f"{launcher.world_size}={size}"
        if size is None and self._settings.world_size is not None:
            size, origin = self._settings.world_size, f"{launcher.rank}={rank}"
        if rank is None or size is None:
            present, missing = (
                (launcher.world_size, launcher.rank) if rank is None else (launcher.rank, launcher.world_size)
            )
            self.complaint = self.complaint or f"{present} is set, but {missing} is not"
            return None
        fields = {
            "local_rank": _local_rank(launcher.local_rank),
            "local_world_size": _variable(launcher.local_world_size, parsers.rank_count),
            **launcher.more(),
        }
        return Launch(rank, size, origin, **fields)

    def _from_torch_distributed(self) -> Launch | None:
        if (module := torch_distributed()) is None:
            return None
        return Launch(module.get_rank(), module.get_world_size(), "torch.distributed", _local_rank("LOCAL_RANK"))

    def _from_lightning(self) -> Launch | None:
        """It sets no RANK, and does not say how many ranks a node has. That leaves only node 0's ranks known."""
        local_rank, size = _local_rank("LOCAL_RANK"), _variable("WORLD_SIZE", parsers.rank_count)
        if local_rank is None or size is None or _text("NODE_RANK") != "0":
            return None
        origin = f"LOCAL_RANK={local_rank}, NODE_RANK=0, WORLD_SIZE={size}"
        caveat = "Lightning's first process is alone until it starts the others: call meshkit only once fit() has begun"
        return Launch(local_rank, size, origin, local_rank, caveat=caveat)

    def _from_dmlc(self) -> Launch | None:
        size = _variable("DMLC_NUM_WORKER", parsers.rank_count)
        if size is None:
            return None
        host, port = _variable("DMLC_PS_ROOT_URI", parse_host), _variable("DMLC_PS_ROOT_PORT", parse_port)
        if not (host and port) and size > 1 and self._settings.master is None:
            missing = "DMLC_PS_ROOT_PORT" if host else "DMLC_PS_ROOT_URI"
            self.complaint = self.complaint or f"DMLC_NUM_WORKER is set, but {missing} is not"
            return None
        return Launch(None, size, f"DMLC_NUM_WORKER={size}", served_at=Address(host, port) if host and port else None)

    def _from_sagemaker(self) -> Launch | None:
        hosts, own = _variable("SM_HOSTS", _host_list), _text("SM_CURRENT_HOST")
        if not hosts or len(hosts) == 1:
            return None
        if own not in hosts:
            self.complaint = self.complaint or "SM_HOSTS is set, but SM_CURRENT_HOST is not one of them"
            return None
        identity = _text("TRAINING_JOB_NAME") or "sagemaker"
        return Launch(hosts.index(own), len(hosts), f"SM_CURRENT_HOST={own}, SM_HOSTS", 0, 1, identity, host=hosts[0])


def _host_list(text: str) -> list[str]:
    hosts = json.loads(text)
    if not isinstance(hosts, list):
        raise ValueError("expected a JSON list of host names")
    return [parse_host(str(host)) for host in hosts]


def detect(settings: Settings) -> Launch:
    """Settings beat the launcher. A half-set environment is an error, and never a world of one."""
    detector = _Detector(settings)
    launch = _overridden(detector.find(), settings, detector.complaint)
    if launch.rank is not None and launch.rank >= launch.world_size:
        raise ConfigError(f"there is no rank {launch.rank} in a world of {launch.world_size} ({launch.origin})")
    if launch.world_size == 1:
        return dataclasses.replace(launch, rank=0, local_rank=0, local_world_size=1)
    host, port = _variable("MASTER_ADDR", parse_host), _variable("MASTER_PORT", parse_port)
    # An embedded master has a port to itself. Only on a shared one need the host tell jobs apart.
    place = port and (Address(host, port) if host and settings.master else f"port-{port}")
    identity = "@".join(str(part) for part in (launch.identity, place) if part) or None
    job = settings.job or identity or DEFAULT_JOB
    return dataclasses.replace(launch, identity=identity, job=job, host=host or launch.host, torch_port=port)


def _overridden(launch: Launch | None, settings: Settings, complaint: str | None) -> Launch:
    given = ", ".join(
        f"{settings.sources[name]}={getattr(settings, name)}"
        for name in ("rank", "world_size")
        if name in settings.sources
    )
    if launch is not None:
        size = settings.world_size or launch.world_size
        rank = settings.rank if settings.rank is not None or size == 1 else launch.rank
        origin = f"{given}; {launch.origin}" if given else launch.origin
        if (rank, size) != (launch.rank, launch.world_size):
            launch = dataclasses.replace(launch, local_rank=None, local_world_size=None)
        return dataclasses.replace(launch, rank=rank, world_size=size, origin=origin)
    if settings.world_size is not None and (settings.rank is not None or settings.master or settings.world_size == 1):
        return Launch(settings.rank, settings.world_size, given)
    if settings.world_size is not None:
        complaint = f"{settings.sources['world_size']} is set, but MESHKIT_RANK is not"
    elif not complaint and (settings.rank is not None or settings.master):
        complaint = (
            f"{settings.sources['master' if settings.rank is None else 'rank']} is set, but MESHKIT_WORLD_SIZE is not"
        )
    elif not complaint and _local_rank("LOCAL_RANK"):
        complaint = "LOCAL_RANK is set, but RANK is not"
    if complaint:
        raise ConfigError(
            f"{complaint}, so this process may be one of several. Set it, or set MESHKIT_WORLD_SIZE=1 to run alone"
        )
    return Launch(0, 1, "no launcher", detected=False)
