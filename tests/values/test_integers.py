"""Integer results against Python's integers, for values that are all at hand."""

import math
import random

import numpy as np
import pytest

import meshkit
from meshkit.values import integers
from meshkit.values.arithmetic import TRUNCATED_MEAN, WRAPPING_SUM
from meshkit.values.ops import as_op

DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4"]
OPS = ["sum", "prod", "min", "max", "mean", WRAPPING_SUM, TRUNCATED_MEAN]


def draw(dice, dtype, op, size):
    """Returns one number for each rank. Their result is often just within the dtype's range, or just outside."""
    limits = np.iinfo(dtype)
    root = round(limits.max ** (1 / size))
    near = [0, 1, limits.min, limits.max, limits.max // size, limits.min // size, root, -root]
    numbers = [dice.choice(near) + dice.randint(-1, 1) for _ in range(size)]
    if dice.random() < 0.4:
        numbers = [dice.randint(-2, 2) for _ in range(size)]
    if dice.random() < 0.5:
        edge, rest = dice.choice([limits.min, limits.max]), numbers[1:]
        numbers[0] = (edge // (math.prod(rest) or 1) if op == "prod" else edge - sum(rest)) + dice.randint(-1, 1)
    return [min(max(number, limits.min), limits.max) for number in numbers]


def exactly(op, dtype, numbers):
    """Returns None for a result that the dtype cannot hold."""
    limits, total = np.iinfo(dtype), sum(numbers)
    if op == "mean":
        return pytest.approx(total / len(numbers), abs=max(map(abs, numbers)) * 2**-50)
    if op == WRAPPING_SUM:
        return (total - limits.min) % (1 << limits.bits) + limits.min
    if op == TRUNCATED_MEAN:
        return abs(total) // len(numbers) * (-1 if total < 0 else 1)
    result = {"sum": sum, "prod": math.prod, "min": min, "max": max}[op](numbers)
    return result if limits.min <= result <= limits.max else None


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_result_is_exact_or_refused(dtype):
    dice, refused = random.Random(dtype), 0
    for _ in range(400):
        op, size, shape = dice.choice(OPS), dice.randint(1, 9), dice.choice([(), (2,)])
        numbers = draw(dice, dtype, op, size)
        parts, wanted = [np.full(shape, number, dtype) for number in numbers], exactly(op, dtype, numbers)
        if wanted is None:
            refused += 1
            with pytest.raises(meshkit.PayloadError, match="cannot hold"):
                as_op(op)(parts)
        else:
            assert as_op(op)(parts).ravel()[0].item() == wanted, (op, numbers)
    assert 10 < refused < 120


def test_a_product_with_a_zero_fits_although_its_estimate_overflows():
    assert meshkit.PROD([np.array([2**62])] * 20 + [np.array([0])]).tolist() == [0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_numbers_within_the_safe_bounds_overflow(dtype):
    for op in ("sum", "prod"):
        for size in (1, 2, 3, 7, 64, 300):
            low, high = integers.safe_bounds(op, np.dtype(dtype), size)
            extremes = [high, max(low, np.iinfo(dtype).min)]
            assert all(exactly(op, dtype, [extreme] * size) is not None for extreme in extremes)


def test_jax_does_not_narrow_a_python_number():
    jnp = pytest.importorskip("jax.numpy")
    assert meshkit.SUM([jnp.int32(2_000_000_000), 2_000_000_000]) == 4_000_000_000
    assert type(meshkit.SUM([jnp.int32(1), 2])) is type(jnp.int32(3))
