#!/bin/bash
#SBATCH --job-name=meshkit-example
#SBATCH --ntasks=2
#SBATCH --time=5

# srun tells each task its rank and the first node. Rank 0 starts the master there.
# The token is optional. Without one, the master admits whoever knows the job's id.
export MESHKIT_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
srun python examples/shard_statistics.py
