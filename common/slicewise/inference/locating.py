"""Locate, then refine: a coarse look at the whole scan tells the fine pass where to look, and what can be there."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from slicewise.inference.cleanup import SIZEABLE_SHARE
from slicewise.inference.sliding import Predictor, probability_slices
from slicewise.plan.plan import Plan
from slicewise.transforms.overview import overview_of
from slicewise.transforms.resampling import resize
from slicewise_data.core.morphology import pieces_of, spread

# Coarse probabilities are kept as bytes.
_CERTAIN = 255
# A structure whose coarse probability stays below this was not located, so it is looked for everywhere.
_LOCATED = 0.1
# Below this, the trace may be of something else, so the structure is not held back wherever the fine pass looks.
_SURE = 0.75
# The next two are shares of a structure's highest coarse probability.
# The fine pass looks within one coarse voxel of the first, and has a free hand within reach of the second.
_WORTH_A_LOOK, _PLAUSIBLE = 0.3, 0.1
# In coarse voxels. The coarse pass often misses the ends and branches of a small structure.
_REACH, _REACH_IF_SMALL, _SMALL_VOXELS = 2, 4, 400


def refined_slices(image: np.ndarray, spacing: Sequence[float], plan: Plan, predict: Predictor) -> Iterator[np.ndarray]:
    """(classes, y, x) probabilities for each z of a prepared image, by both passes if the plan has them."""
    if plan.locating is None:
        yield from probability_slices(image, plan, predict)
        return
    located = Located(image, spacing, plan, predict)
    wanted = located.wanted if located.has_all else None
    for index, scores in enumerate(probability_slices(image, plan, predict, wanted)):
        yield located.weighed(scores, index)


class Located:
    """What the coarse pass found in one prepared image."""

    def __init__(self, image: np.ndarray, spacing: Sequence[float], plan: Plan, predict: Predictor) -> None:
        overview, self._layers = overview_of(image, spacing, plan), plan.layer_channels
        found = np.empty((plan.out_channels, *overview.shape[:3]), np.uint8)
        for index, scores in enumerate(probability_slices(overview, plan.for_locating(), predict)):
            found[:, index] = scores * _CERTAIN
        # By output channel: how far each coarse voxel lets the fine pass find that structure.
        self._allowed: dict[int, np.ndarray] = {}
        anything = np.zeros(overview.shape[:3], bool)
        self.has_all = True
        for value, channel in plan.class_of.items():
            levels, peak = found[channel], int(found[channel].max())
            if peak < _LOCATED * _CERTAIN:
                self.has_all = False
                continue
            is_sure = peak >= _SURE * _CERTAIN
            if is_sure and value in plan.keep_largest:
                _drop_strays(levels, _PLAUSIBLE * peak)
            is_likely = levels >= _WORTH_A_LOOK * peak
            anything |= is_likely
            if is_sure:
                levels[:] = _allowance(levels, _PLAUSIBLE * peak, int(np.count_nonzero(is_likely)))
                self._allowed[channel] = levels
        self._anything = spread(anything)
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
        depth = self._cells[0][index]
        if self.has_all and not self._anything[depth].any():
            return scores
        for channel, allowed in self._allowed.items():
            if cv2.hasNonZero(allowed[depth]):
                scores[channel] *= resize(allowed[depth] * np.float32(1 / _CERTAIN), scores.shape[1:])
            else:
                scores[channel] = 0
        for channels in self._layers:
            scores[channels.start] += 1e-6
            scores[channels] /= scores[channels].sum(axis=0)
        return scores

    def keeps(self, channel: int, points: np.ndarray) -> np.ndarray:
        """For each of a structure's fine (z, y, x) `points`, whether the fine pass can still find it there."""
        cells = tuple(along[indices] for along, indices in zip(self._cells, points.T, strict=True))
        is_looked_at = self._anything[cells] | (not self.has_all)
        if channel not in self._allowed:
            return is_looked_at
        return is_looked_at & (self._allowed[channel][cells] > _CERTAIN / 2)


def _allowance(levels: np.ndarray, least: float, voxels: int) -> np.ndarray:
    """How freely the fine pass may find a structure of this many coarse `voxels`: fully near a level of `least`."""
    reach = _REACH_IF_SMALL if voxels < _SMALL_VOXELS else _REACH
    by_level = (np.arange(_CERTAIN + 1) * _CERTAIN / least).clip(max=_CERTAIN).astype(np.uint8)
    return by_level[spread(levels, reach)]


def _drop_strays(levels: np.ndarray, least: float) -> None:
    """Clear the small patches of a coarse probability map that lie apart: the clean-up would drop what is there."""
    is_plausible = levels >= least
    pieces, count = pieces_of(spread(is_plausible))
    if count > 1:
        weights = np.bincount(pieces[is_plausible], levels[is_plausible])
        levels[(weights < SIZEABLE_SHARE * weights.max())[pieces]] = 0
