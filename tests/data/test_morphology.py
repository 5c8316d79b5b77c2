"""Pieces and neighbourhoods, against scipy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from slicewise_data.core.morphology import pieces_of, spread

SHAPES, ORDERS = array_shapes(min_dims=3, max_dims=3, max_side=7), st.permutations([0, 1, 2])


@given(arrays(np.uint8, SHAPES), ORDERS, st.tuples(*3 * [st.integers(0, 4)]))
def test_spread_is_a_maximum_filter(array, order, reach):
    array = array.transpose(order)[::-1]
    assert np.array_equal(spread(array, reach), ndimage.maximum_filter(array, [2 * side + 1 for side in reach]))


@given(SHAPES, ORDERS, st.integers(0, 1000))
def test_pieces_are_scipys_in_any_memory_order(shape, order, seed):
    mask = (np.random.default_rng(seed).random(shape) < 0.15).transpose(order)[:, ::-1]
    (found, count), (expected, expected_count) = pieces_of(mask), ndimage.label(mask, np.ones((3, 3, 3)))
    assert count == expected_count == len({*zip(found[mask], expected[mask], strict=True)})
    assert np.array_equal(found > 0, mask)


@given(st.tuples(*3 * [st.sampled_from([1, 2, 13, 64])]))
def test_a_mask_with_the_most_pieces_that_fit_is_numbered(shape):
    mask = np.zeros(shape, bool)
    mask[::2, ::2, ::2] = True
    assert pieces_of(mask)[1] == mask.sum()
