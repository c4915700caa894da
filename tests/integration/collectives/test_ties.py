"""Buffers of an in-place call that share memory: tied weights, and views of one array."""

import itertools

import numpy as np

import meshkit


def tied_in_every_way(rank, length):
    """Pairs of buffers of one shape, with values of this rank's own. No two pairs are tied alike."""
    bases = [np.arange(2.0 * length * 4) + 1000 * rank for _ in range(6)]
    square = bases[4][: length * 4].reshape(-1, 4)
    flat = [
        (bases[0][: length * 4], bases[0][length * 4 :]),
        (bases[1][: length * 4],) * 2,
        (bases[2][: length * 4], bases[2][1 : length * 4 + 1]),
        (bases[3][1 : length * 4 + 1], bases[3][: length * 4]),
    ]
    return [*([part.reshape(-1, 4) for part in pair] for pair in flat), [square, square[::-1]]]


def test_a_broadcast_gives_the_roots_values_or_raises_on_every_rank(pool):
    def check(group):
        from integration.collectives.test_ties import tied_in_every_way

        rank, outcomes = group.rank(), []
        for length, roots, others in itertools.product((1, 5000), range(5), range(5)):
            own = tied_in_every_way(rank, length + 1)[others if rank == 2 else roots]
            before = [buffer.copy() for buffer in own]
            try:
                group.broadcast_({"embedding": own[0], "head": own[1]})
                expected = tied_in_every_way(0, length + 1)[roots]
                outcomes.append(roots == others)
            except meshkit.MismatchError as error:
                expected = before
                outcomes.append(roots != others and error.ranks == [2] and "Tie the same buffers" in str(error))
            assert np.array_equal(own, expected)
        return outcomes

    assert pool.run(3, check) == [[True] * 50] * 3


def test_the_error_names_both_buffers(pool):
    def check(group):
        import torch

        weight = torch.nn.Parameter(torch.ones(2))
        try:
            group.broadcast_({"emb": weight, "head": weight.detach() if group.rank() else torch.ones(2)})
        except meshkit.MismatchError as error:
            return str(error)

    expected = (
        "the ranks disagree about value['head']:\n"
        "  rank 0: it shares no memory with an earlier buffer\n"
        "  rank 1: it shares the memory of value['emb']\n"
        "Tie the same buffers on every rank, or give each its own memory with clone() or copy()"
    )
    assert pool.run(2, check) == [expected] * 2


def test_columns_that_interleave_without_sharing_are_reduced(pool):
    def check(group):
        matrix = np.arange(8000.0).reshape(4, -1)
        columns = list(matrix.T if group.rank() else matrix.T.copy())
        return np.array_equal(group.all_reduce_(columns), 2 * np.arange(8000.0).reshape(4, -1).T)

    assert pool.run(2, check) == [True] * 2
