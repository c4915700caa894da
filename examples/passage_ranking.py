"""Evaluates a passage ranker on four ranks, in the shape of MS MARCO: MRR@10 over 1,000 candidates a query.

The data is synthetic and seeded. Each rank scores an uneven shard of the queries, and all of them get
all scores and ids, several hundred MB, with HTTP proxy variables set that would stop a plain gRPC client.

    python examples/passage_ranking.py [queries]
"""

import itertools
import os
import sys
import time

import numpy as np

import meshkit

CANDIDATES = 1000
PASSAGES = 8_841_823
QUERIES_PER_BATCH = 100
SHARES = [0.4, 0.3, 0.2, 0.1]


def score_batch(batch):
    """Stands for the model: candidate passages, their scores, and the relevant passage of each query."""
    random = np.random.default_rng(batch)
    first = random.integers(PASSAGES - CANDIDATES, size=(QUERIES_PER_BATCH, 1))
    ids = first + np.arange(CANDIDATES)
    scores = random.standard_normal(ids.shape, np.float32)
    queries, relevant = np.arange(QUERIES_PER_BATCH), random.integers(CANDIDATES, size=QUERIES_PER_BATCH)
    scores[queries, relevant] += 2.5
    return {"ids": ids, "scores": scores, "relevant": ids[queries, relevant]}


def score(batches):
    scored = [score_batch(batch) for batch in batches]
    return {key: np.concatenate([batch[key] for batch in scored]) for key in scored[0]}


def mrr_at_10(run):
    relevant_score = run["scores"][run["ids"] == run["relevant"][:, None]]
    place = (run["scores"] > relevant_score[:, None]).sum(axis=1) + 1
    return float(np.where(place <= 10, 1 / place, 0).mean())


def evaluate(rank, shards):
    shard = score(shards[rank])
    meshkit.barrier("scored")
    started = time.perf_counter()
    run = meshkit.mesh_reduce("dev set", shard, meshkit.CONCAT)
    seconds = time.perf_counter() - started
    return mrr_at_10(run), seconds, sum(array.nbytes for array in run.values())


def main(queries):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        os.environ[name] = "http://127.0.0.1:9"
    batches = max(10, queries // QUERIES_PER_BATCH)
    bounds = [0, *(round(share * batches) for share in itertools.accumulate(SHARES))]
    shards = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
    results = meshkit.spawn(evaluate, (shards,), nprocs=len(shards))
    alone = mrr_at_10(score(range(batches)))

    print(f"queries on each rank: {', '.join(f'{len(shard) * QUERIES_PER_BATCH:,}' for shard in shards)}")
    print(f"every rank gathered {results[0][2] / 1e6:.0f} MB in {max(seconds for _, seconds, _ in results):.2f} s")
    print(f"MRR@10 = {results[0][0]:.6f}")
    if any(mrr != alone for mrr, _, _ in results):
        sys.exit(f"WRONG: one process gets {alone}, and the ranks got {[mrr for mrr, _, _ in results]}")
    print("one process alone gets exactly the same")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 30_000)
