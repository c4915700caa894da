"""An evaluation that loses a rank half way, and still ends with the exact result.

    meshkit run -n 4 --keep-going examples/survive_a_loss.py

Rank 2 kills itself, so the launcher's exit code is 137. The other three finish the work.
"""

import os
import signal

import numpy as np

import meshkit

EXAMPLES, BATCH = 10_000, 500


def is_correct(example):
    return example * example % 7 < 3


def evaluate():
    doomed = meshkit.rank() == 2
    results = np.full(EXAMPLES, -1)
    regrouped = False
    while True:
        try:
            if regrouped:
                # One survivor may have completed the call that failed on another. Pool what each knows.
                results = meshkit.all_reduce(results, op="max")
                regrouped = False
            remaining = np.flatnonzero(results < 0)
            if not len(remaining):
                return results
            if doomed and len(remaining) < EXAMPLES / 2:
                os.kill(os.getpid(), signal.SIGKILL)
            step = remaining[: BATCH * meshkit.world_size()]
            mine = step[meshkit.rank() :: meshkit.world_size()]
            results[step] = meshkit.gather_rows(is_correct(mine), mine, tag="results")
        except meshkit.PeerLostError as error:
            meshkit.shrink()
            regrouped = True
            if meshkit.rank() == 0:
                print(f"{error}\ngoing on with {meshkit.world_size()} ranks")


results = evaluate()
assert (results == is_correct(np.arange(EXAMPLES))).all()
if meshkit.rank() == 0:
    print(f"accuracy {results.mean():.4f} over all {EXAMPLES:,} examples")
