"""`Launch`: what a process knows about its job before it joins."""

from __future__ import annotations

import dataclasses

from meshkit.addresses import Address
from meshkit.protocol import DEFAULT_JOB


@dataclasses.dataclass(frozen=True)
class Launch:
    """One process's view of a launch, which is one start of a job's ranks by a launcher."""

    # None asks the master for a rank.
    rank: int | None
    world_size: int
    # Where the rank and the size came from, for messages.
    origin: str
    local_rank: int | None = None
    local_world_size: int | None = None
    # The variables that gave the rank and the size. None did if the script or a library has given them.
    variables: tuple[str, ...] = ()
    # What the launcher calls the launch.
    identity: str | None = None
    # The host or cluster within which `identity` is unique, if the launcher says.
    domain: str | None = None
    # A random name, if meshkit itself has started the launch.
    key: str | None = None
    # The key of a `meshkit run` that is only a part of its job, but has enough ranks to form that.
    part: str | None = None
    # A secret that the launcher has made for this launch, and has given only to its ranks.
    password: str | None = dataclasses.field(default=None, repr=False)
    # Whether the launcher has started all the job's ranks.
    is_whole: bool = False
    # Whether it has started all its ranks on this host.
    is_local: bool = False
    # The name that the user has chosen, or else one that follows from the launcher's variables.
    job: str = DEFAULT_JOB
    is_named: bool = False
    # The host of the embedded master, and the port that torch.distributed uses there.
    host: str | None = None
    torch_port: int | None = None
    # Whether this process is on that host. None where it is the host of rank 0.
    on_host: bool | None = None
    # Where the launcher expects the embedded master, or one that somebody else runs.
    embedded_at: Address | None = None
    served_at: Address | None = None
    # False for a process that shows no sign of any launcher.
    detected: bool = True
    # A world of one that may yet grow, as when the script starts further ranks.
    provisional: bool = False
    # A hint for the user, under a launcher whose rank 0 may fail to come.
    caveat: str = ""
    # What the process joins for: steps(), a query that only the master can answer, or init(). With any of these it may
    # be a newcomer to a running job.
    for_steps: bool = False
    for_query: bool = False
    for_init: bool = False
    # The `total` that the script has given to steps().
    total: int | None = None

    @property
    def one_host(self) -> bool:
        """Whether all the job's ranks are on this host."""
        return self.local_world_size == self.world_size

    @property
    def starts_master(self) -> bool:
        """Whether this process starts the embedded master: it is the first rank on the master's host."""
        if self.on_host is None:
            return self.rank == 0
        return self.on_host and not self.local_rank

    def split(self, index: int, count: int) -> Launch:
        """Returns the launch of rank `index` among `count` that this process starts, as every process does."""
        return dataclasses.replace(
            self,
            variables=(),
            rank=None if self.rank is None else self.rank * count + index,
            world_size=self.world_size * count,
            local_rank=None if self.local_rank is None else self.local_rank * count + index,
            local_world_size=self.local_world_size and self.local_world_size * count,
        )
