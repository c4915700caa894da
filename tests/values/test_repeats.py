"""Which rows with one index count as copies of each other."""

import dataclasses

import numpy as np
import pytest

import meshkit


@dataclasses.dataclass
class Prediction:
    label: str
    score: float


def different_rows():
    pd, pa, torch = map(pytest.importorskip, ["pandas", "pyarrow", "torch"])
    return [
        np.array([0.80, 0.81]), np.array([0.001, 0.002], "f4"), np.array([1, 1 + 2**-7], "f4"), np.array([np.nan, 7]),
        np.array([np.inf, 7]), np.array([np.inf, -np.inf]), np.array([256.0, 258.0]), np.array([1j, 2j]),
        np.array([2**62, 2**62 + 1]), np.array([True, False]), np.array(["2020", "2024"], "M8[D]"),
        np.array(["a", "b"]), np.array([(1, 2), (1, 3)], "i4,f4"), np.ma.masked_array([1, 1], [0, 1]),
        np.array([[1e9, 0.1], [1e9, 0.2]], "f4"), torch.tensor([1.0, 1.1]).bfloat16(), torch.tensor([1.0, 1.02]).half(),
        [[1, 2], [1, 2, 3]], [[1, 2], [1, 3]], [0.5, 0.501], [None, 0], [1, 2], ("a", "b"), [{"a": 1}, {"b": 1}],
        [{1}, {2}], [np.ones(2), np.ones(3)], [Prediction("a", 0.5), Prediction("a", 0.6)], [b"a", "a"],
        pd.DataFrame({"a": [1, 1], "b": ["x", "y"]}), pd.Series([0.1, 0.2]), pa.table({"a": [[1], [1, 2]]}),
    ]  # fmt: skip


def test_any_difference_raises_unless_the_first_row_is_asked_for():
    with meshkit.connect(world_size=1) as group:
        for rows in different_rows():
            with pytest.raises(meshkit.MismatchError, match=r"no copies: in value\['x'\].* index 7 differ"):
                group.gather_rows({"x": rows}, [7, 7])
            first = group.gather_rows(rows, [7, 7], repeats="first")
            twice = group.gather_rows(meshkit.CONCAT([first, first]), ["id", "id"])
            assert len(first) == len(twice) == 1
        with pytest.raises(meshkit.ConfigError, match='repeats must be "same" or "first"'):
            group.gather_rows([1], [0], repeats="last")


def test_rounding_and_padding_are_no_difference():
    single = np.float32(0.1)
    with meshkit.connect(world_size=1) as group:
        for rows, options in [
            (np.array([single, np.nextafter(single, 1)]), {}),
            ([float(single), float(np.nextafter(single, 1))], {}),
            (np.array([[1.0, 1e-17], [1.0, -1e-17], [2, 3], [4, 5]]), {}),
            (np.array([[5, -100], [5, 0]]), {"pad_value": -100}),
            (np.array([[0.5, 0], [0.5, 0.7]]), {"pad_value": 0}),
            ([np.ones(2), np.array([1.0, 1, 0])], {"pad_value": 0}),
            (np.array([[[1, 2], [-1, -1]], [[1, 2], [3, 4]]]), {"pad_value": -1}),
        ]:
            index = [0, *range(len(rows) - 1)]
            assert len(group.gather_rows(rows, index, **options)) == len(rows) - 1
        for rows in (
            np.array([0, 3]),
            np.array([[0, 0], [1, 2]]),
            np.array([[1, 0, 3], [1, 2, 3]]),
            np.array([[1.0, 0, 0], [1, 1, 0]]),
            [np.ones(2), np.ones(3)],
        ):
            with pytest.raises(meshkit.MismatchError, match="no copies"):
                group.gather_rows(rows, [0, 0], pad_value=0)
