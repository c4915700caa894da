"""Collects every launcher and library that has something to say about this process's rank."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshkit.addresses import Address, parse_host, parse_port
from meshkit.launch import rundir
from meshkit.launch.key_value import jax_distributed, torch_distributed
from meshkit.launch.launch import Launch
from meshkit.launch.launchers import OTHERS, TORCHRUN, Launcher, Layer
from meshkit.launch.variables import count_in, generations, rank_in, text, variable
from meshkit.process import procfs
from meshkit.settings import Settings

_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")
_SHELLS = {"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh"}
_INTERACTIVE_FLAGS = {"-i", "-l", "-il", "-li", "--login", "--noprofile", "--norc"}
_LIGHTNING_PROBLEM = (
    "Lightning tells a later node's processes their ranks only through torch.distributed. "
    "Call meshkit once fit() has set that up, as in setup()"
)
_NO_SIZE = "its launcher does not tell the number of ranks. Set MESHKIT_WORLD_SIZE"
_LIGHTNING_CAVEAT = (
    "Lightning's first process is alone until it starts the others: call meshkit only once fit() has begun"
)


class Source(NamedTuple):
    """What one launcher or library says about this process."""

    layer: Layer
    launch: Launch
    # Why it cannot give the rank and the size, although it has started this process.
    problem: str = ""


class Sources(list[Source]):
    """All the sources that this process has, in the order of their layers."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        # What is missing from the first launcher that is only half there.
        self.missing: str | None = None
        is_torchrun = bool(text("TORCHELASTIC_RUN_ID", rundir.VARIABLE))
        plain = self._read(TORCHRUN if is_torchrun else TORCHRUN._replace(layer=Layer.PLAIN))
        if plain and not is_torchrun and _is_lightnings_node(plain.launch.rank):
            plain = None
        dmlc = self._dmlc()
        others = list(filter(None, map(self._read, OTHERS)))
        if _is_under_slurms_shell():  # what is typed there runs once, however many tasks the step has
            others = [_alone(source) if source.layer in (Layer.SCHEDULER, Layer.PMI) else source for source in others]
        lightning = None if plain else _lightning(others)
        self += filter(None, [_torch(), _jax(), lightning, plain, dmlc, *others, self._sagemaker()])

    def _note_missing(self, missing: str) -> None:
        self.missing = self.missing or missing

    def _read(self, launcher: Launcher) -> Source | None:
        """Returns what a launcher's variables say, if they are set. The settings may supply a missing half."""
        if launcher.only_with and not text(launcher.only_with):
            return None
        rank, size = rank_in(launcher.rank), count_in(launcher.world_size)
        if rank is None and size in (None, 1):
            return None
        origin = f"{launcher.rank}={rank}, {launcher.world_size}={size}"
        if rank is None and self._settings.rank is not None:
            rank, origin = self._settings.rank, f"{launcher.world_size}={size}"
        if size is None:
            size = self._settings.world_size or launcher.ask_size()
            origin = f"{launcher.rank}={rank} of {size}"
        if rank is None or size is None:
            if rank is None:
                self._note_missing(f"{launcher.world_size} is set, but {launcher.rank} is not")
            else:
                self._note_missing(f"{launcher.rank} is set, but {launcher.world_size} is not")
            if rank and launcher.layer is Layer.SCHEDULER:  # it has siblings, whatever a launcher further out says
                unknown = Launch(rank, rank + 1, f"{launcher.rank}={rank}", variables=(launcher.rank,))
                return Source(launcher.layer, unknown, _NO_SIZE)
            return None
        fields = {
            "local_rank": rank_in(launcher.local_rank),
            "local_world_size": count_in(launcher.local_world_size),
            **launcher.more(),
        }
        marks = ("TORCHELASTIC_RUN_ID", rundir.VARIABLE) if launcher.layer is Layer.TORCHRUN else ()
        variables = (launcher.rank, launcher.world_size, *marks)
        return Source(launcher.layer, Launch(rank, size, origin, variables=variables, **fields))

    def _dmlc(self) -> Source | None:
        if (size := count_in("DMLC_NUM_WORKER")) is None:
            return None
        host, port = variable("DMLC_PS_ROOT_URI", parse_host), variable("DMLC_PS_ROOT_PORT", parse_port)
        if not (host and port) and size > 1 and self._settings.master is None:
            self._note_missing(
                f"DMLC_NUM_WORKER is set, but {'DMLC_PS_ROOT_PORT' if host else 'DMLC_PS_ROOT_URI'} is not"
            )
            return None
        master = Address(host, port) if host and port else None
        launch = Launch(None, size, f"DMLC_NUM_WORKER={size}", variables=("DMLC_NUM_WORKER",), served_at=master)
        return Source(Layer.DMLC, launch)

    def _sagemaker(self) -> Source | None:
        hosts, own = variable("SM_HOSTS", _host_list), text("SM_CURRENT_HOST")
        if not hosts or len(hosts) == 1:
            return None
        if own not in hosts:
            self._note_missing("SM_HOSTS is set, but SM_CURRENT_HOST is not one of them")
            return None
        # Every job there has the same host names, so only its own name tells it from others on a shared master.
        identity = text("TRAINING_JOB_NAME") or (None if self._settings.master else "sagemaker")
        launch = Launch(
            rank=hosts.index(own),
            world_size=len(hosts),
            origin=f"SM_CURRENT_HOST={own}, SM_HOSTS",
            local_rank=0,
            local_world_size=1,
            variables=("SM_CURRENT_HOST", "SM_HOSTS"),
            identity=identity,
            host=hosts[0],
        )
        return Source(Layer.PLATFORM, launch)


def _alone(source: Source) -> Source:
    """Returns the same source for a world of one."""
    launch = Launch(
        0, 1, "a shell from srun --pty", local_rank=0, local_world_size=1, variables=source.launch.variables
    )
    return Source(source.layer, launch)


def _host_list(listed: str) -> list[str]:
    hosts = json.loads(listed)
    if not isinstance(hosts, list):
        raise ValueError("expected a JSON list of host names")
    return [parse_host(str(host)) for host in hosts]


def _torch() -> Source | None:
    if (module := torch_distributed()) is None:
        return None
    rank, size = module.get_rank(), module.get_world_size()
    # Where WORLD_SIZE counts something else, LOCAL_RANK does too.
    local_rank = rank_in("LOCAL_RANK") if count_in("WORLD_SIZE") in (None, size) else None
    return Source(Layer.SCRIPT, Launch(rank, size, f"torch.distributed's rank {rank} of {size}", local_rank))


def _jax() -> Source | None:
    if (module := jax_distributed()) is None:
        return None
    # On a TPU pod this need not be the id that the process was started with, and it is what scripts shard by.
    rank, size = module.process_index(), module.process_count()
    return Source(Layer.SCRIPT, Launch(rank, size, f"jax.distributed's process {rank} of {size}"))


def started_xla_runtime() -> Any | None:
    """Returns torch_xla's runtime, if it has started. An earlier question would start it, and so forbid the spawn."""
    native = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
    return sys.modules.get("torch_xla.runtime") if native and native._xla_runtime_is_initialized() else None


def _is_lightnings_node(rank: int | None) -> bool:
    """Returns whether RANK counts pods, while Lightning has changed WORLD_SIZE to count processes."""
    local_rank = rank_in("LOCAL_RANK")
    if local_rank is None or rank_in("NODE_RANK") != rank:
        return False
    return local_rank > 0 or generations(["WORLD_SIZE"]) < generations(["RANK"])


def _lightning(others: Sequence[Source]) -> Source | None:
    """Returns what Lightning's own launcher says.

    It sets no RANK, and does not say how many ranks a node has. That leaves only node 0's ranks known.
    """
    local_rank, node, size = rank_in("LOCAL_RANK"), rank_in("NODE_RANK"), count_in("WORLD_SIZE")
    if local_rank is None or node is None or size is None:
        return None
    # Beside a launcher that has started just as many processes, these variables only repeat its own.
    if any(other.launch.world_size == size and "WORLD_SIZE" not in other.launch.variables for other in others):
        return None
    origin = f"LOCAL_RANK={local_rank}, NODE_RANK={node}, WORLD_SIZE={size}"
    variables = ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")
    rank = None if node else local_rank
    launch = Launch(rank, size, origin, local_rank, variables=variables, caveat=_LIGHTNING_CAVEAT)
    return Source(Layer.LIGHTNING, launch, _LIGHTNING_PROBLEM if node else "")


def _is_under_slurms_shell() -> bool:
    """Returns whether this process was started by hand, from the shell that `srun --pty bash` gives.

    Only a step's first task gets the terminal. If it is a shell that waits for commands, the others have ended.
    The variables do not tell, since `srun --pty python train.py` has the same, and a further srun hands them on.
    """
    if not text("SLURM_PTY_PORT") or text("SLURM_PROCID") != "0":
        return False
    return any(
        all(started_with.get(name) == os.environ.get(name) for name in _SLURM_STEP) and _is_interactive_shell(pid)
        for pid, started_with in procfs.ancestry(os.getpid()).items()
    )


def _is_interactive_shell(pid: int) -> bool:
    try:
        program, *arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).removesuffix("\0").split("\0")
        reads_terminal = os.readlink(f"/proc/{pid}/fd/0").startswith("/dev/pts/")
    except procfs.UNREADABLE:
        return False
    is_shell = os.path.basename(program).removeprefix("-") in _SHELLS
    return is_shell and reads_terminal and _INTERACTIVE_FLAGS.issuperset(arguments)
