"""Ray actors as ranks. Ray is no launcher that meshkit could detect, so each actor is told its place.

meshkit-master &
python examples/ray_actors.py 127.0.0.1:29870
"""

import sys

import numpy as np
import ray

import meshkit


@ray.remote(num_cpus=0)
class Worker:
    def join(self, master, rank, world_size):
        job = ray.get_runtime_context().get_job_id()
        self.group = meshkit.connect(master, rank=rank, world_size=world_size, job=f"ray-{job}")

    def average(self, value):
        return self.group.all_reduce(np.full(1_000_000, value), op="mean")[0]


workers = [Worker.remote() for _ in range(3)]
ray.get([worker.join.remote(sys.argv[1], rank, len(workers)) for rank, worker in enumerate(workers)])
print(*ray.get([worker.average.remote(float(rank)) for rank, worker in enumerate(workers)]))
