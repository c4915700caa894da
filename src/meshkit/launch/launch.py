"""What a launch means for one of its processes."""

from __future__ import annotations

import dataclasses

from meshkit.addresses import Address
from meshkit.protocol import DEFAULT_JOB


@dataclasses.dataclass(frozen=True)
class Launch:
    # None asks the master for a rank.
    rank: int | None
    world_size: int
    # Where those two came from, for messages.
    origin: str
    local_rank: int | None = None
    local_world_size: int | None = None
    # The variables that gave the rank and the size. None did if the script or a library has given them.
    variables: tuple[str, ...] = ()
    # What the launcher calls the launch; and where that is unique, such as on a cluster's node, if it says.
    identity: str | None = None
    domain: str | None = None
    # Random, if meshkit itself has started the launch.
    key: str | None = None
    # The key of a `meshkit run` that is only a part of its job, but has enough ranks to form that.
    part: str | None = None
    # A secret that the launcher has made for this launch, and has given only to its ranks.
    password: str | None = dataclasses.field(default=None, repr=False)
    # The launcher has started all the job's ranks; and it has done so on this host.
    is_whole: bool = False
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
    # Why rank 0 may not come under this launcher, and the cure.
    caveat: str = ""
    # The first call is steps(), a query that only the master can answer, or init(). So it may be a newcomer.
    for_steps: bool = False
    for_query: bool = False
    for_init: bool = False
    # As given to steps().
    total: int | None = None

    @property
    def one_host(self) -> bool:
        return self.local_world_size == self.world_size

    @property
    def starts_master(self) -> bool:
        return self.rank == 0 if self.on_host is None else self.on_host and not self.local_rank

    def split(self, index: int, count: int) -> Launch:
        """For one of `count` ranks that take this process's place, where every process has as many."""
        return dataclasses.replace(
            self,
            variables=(),
            rank=None if self.rank is None else self.rank * count + index,
            world_size=self.world_size * count,
            local_rank=None if self.local_rank is None else self.local_rank * count + index,
            local_world_size=self.local_world_size and self.local_world_size * count,
        )
