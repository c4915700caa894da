"""The smallest useful job: it runs alone, and under any launcher, unchanged."""

import numpy as np

import meshkit

rank, size = meshkit.rank(), meshkit.world_size()
shard = np.arange(1_000_000)[rank::size]
totals = meshkit.mesh_reduce("totals", {"count": len(shard), "sum": shard.sum()}, meshkit.SUM)
if rank == 0:
    print(f"{size} ranks, {totals['count']:,} numbers, mean {totals['sum'] / totals['count']}")
