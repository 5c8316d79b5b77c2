"""Which pieces of a mask the clean-up keeps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slicewise.inference.cleanup import clean
from slicewise.plan.plan import Plan
from slicewise.training.validation import Scores

PLAN = Plan(labels={1: "spinal_cord"}, modality="CT", channels=[{}], patch_size=(32, 32), keep_largest=[1])


@given(st.permutations([0, 1, 2]), st.sets(st.integers(0, 2)), st.integers(12, 30), st.integers(1, 5))
def test_a_tube_with_missed_slices_stays_whole_and_strays_go(order, flipped, first_gap, missed):
    tube = np.zeros((70, 40, 40), np.uint8)
    tube[:, 4:8, 4:8] = 1
    tube[first_gap : first_gap + missed] = tube[55:57] = 0
    found = tube.copy()
    # A speck beside the tube, and a sizeable piece far from it.
    found[5, 9, 9] = found[20:25, 30:35, 30:35] = 1

    def turned(classes):
        return np.flip(classes.transpose(order), tuple(flipped)).copy()

    clean(classes := turned(found), [1], PLAN)
    assert np.array_equal(classes, turned(tube))


@pytest.mark.parametrize(("cases", "lost", "is_chosen"), [(1, 0.01, True), (1, 0.05, False), (8, 0.01, False)])
def test_a_small_loss_in_one_validation_case_does_not_keep_the_strays(cases, lost, is_chosen):
    scores = Scores({1: cases * [[0.8, 0.8 - lost, 0.7, 0.7]]})
    assert scores.helpful_cleanup([1])["keep_largest"] == [1] * is_chosen
    assert scores.helpful_cleanup([])["keep_largest"] == []
