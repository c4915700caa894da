"""Views that cover a range of a strided array."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from meshkit.values.memory import paired_boxes


@given(st.data())
def test_boxes_cover_any_range_of_a_strided_array(data):
    shape = data.draw(arrays.array_shapes(max_dims=4, max_side=5))
    array = np.arange(np.prod(shape)).reshape(shape).transpose(data.draw(st.permutations(range(len(shape)))))[::-1]
    start = data.draw(st.integers(0, array.size))
    flat = np.full(data.draw(st.integers(0, array.size - start)), -1)
    for box, part in paired_boxes(array, start, flat):
        assert np.shares_memory(box, array) or not box.size
        part[...] = box
    assert flat.tolist() == array.ravel()[start : start + len(flat)].tolist()
