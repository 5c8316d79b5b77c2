"""Locate, then refine: a coarse look at the whole scan tells the fine pass where to look, and what can be there."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from scipy import ndimage

from slicewise.inference.sliding import Predictor, probability_slices
from slicewise.plan.plan import Plan
from slicewise.transforms.overview import overview_of
from slicewise.transforms.resampling import resize

# Coarse probabilities are kept as bytes.
_CERTAIN = 255
# The fine pass looks within a coarse voxel of where a structure has this probability.
_WORTH_A_LOOK = 0.1
# Within a coarse voxel of this probability, the fine pass has a free hand. Further off, it needs to be surer.
_PLAUSIBLE = 0.2


def refined_slices(image: np.ndarray, spacing: Sequence[float], plan: Plan, predict: Predictor) -> Iterator[np.ndarray]:
    """(classes, y, x) probabilities for each z of a prepared image, by both passes if the plan has them."""
    if plan.locating is None:
        yield from probability_slices(image, plan, predict)
        return
    located = Located(image, spacing, plan, predict)
    for index, scores in enumerate(probability_slices(image, plan, predict, located.wanted)):
        yield located.weighed(scores, index)


class Located:
    """What the coarse pass found: for each structure, its highest probability next to each coarse voxel."""

    def __init__(self, image: np.ndarray, spacing: Sequence[float], plan: Plan, predict: Predictor) -> None:
        overview, self._layers = overview_of(image, spacing, plan), plan.layer_channels
        self._nearby = np.empty((len(overview), plan.out_channels, *overview.shape[1:3]), np.uint8)
        for target, scores in zip(
            self._nearby, probability_slices(overview, plan.for_locating(), predict), strict=True
        ):
            target[:] = scores * _CERTAIN
        self._nearby[:, [channels.start for channels in self._layers]] = 0
        for channel in np.flatnonzero(self._nearby.any(axis=(0, 2, 3))):
            self._nearby[:, channel] = ndimage.maximum_filter(self._nearby[:, channel], 3)
        self._anything = self._nearby.max(axis=1) >= _WORTH_A_LOOK * _CERTAIN
        # Along each axis, the coarse voxel that each fine one lies in.
        self._cells = [
            ((np.arange(fine) + 0.5) * coarse / fine).astype(int)
            for fine, coarse in zip(image.shape[:3], overview.shape[:3], strict=True)
        ]

    def wanted(self, slices: slice) -> np.ndarray:
        """The fine voxels of these slices that may lie in a structure."""
        depths, rows, columns = self._cells
        return self._anything[depths[slices]].take(rows, axis=1).take(columns, axis=2)

    def weighed(self, scores: np.ndarray, index: int) -> np.ndarray:
        """A fine slice's probabilities, with each structure held back where the coarse pass saw no sign of it."""
        nearby = self._nearby[self._cells[0][index]]
        if not self._anything[self._cells[0][index]].any():
            return scores
        for channels in self._layers:
            for channel in range(channels.start + 1, channels.stop):
                if nearby[channel].any():
                    allowed = cv2.min(nearby[channel] * np.float32(1 / (_PLAUSIBLE * _CERTAIN)), 1)
                    scores[channel] *= resize(allowed, scores.shape[1:])
                else:
                    scores[channel] = 0
            scores[channels.start] += 1e-6
            scores[channels] /= scores[channels].sum(axis=0)
        return scores
