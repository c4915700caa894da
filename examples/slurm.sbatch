#!/bin/bash
#SBATCH --job-name=meshkit-example
#SBATCH --ntasks=2
#SBATCH --time=5

# srun tells each task its rank and the first node. Rank 0 starts the master there.
# Nodes that share no home also need MESHKIT_TOKEN.
srun python examples/shard_statistics.py
