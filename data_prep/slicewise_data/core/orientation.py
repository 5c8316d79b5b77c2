"""Turning a voxel array, without resampling, so that its axes run to the patient's right, front and head."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slicewise_data.core.volume import spacing_of

THICK_SLICE_RATIO = 3.0


@dataclass(frozen=True)
class AxisOrder:
    """For z, y and x in turn: the stored axis that runs along it, and whether it runs backwards."""

    axes: tuple[int, ...]
    reversed: tuple[bool, ...]

    @classmethod
    def of(cls, affine: np.ndarray, thick_axis_first: bool = False) -> AxisOrder:
        """The closest match to RAS. With `thick_axis_first`, a thick-slice stack keeps its own slices as z."""
        spacing = spacing_of(affine)
        cosines = (affine[:3, :3] / spacing)[::-1].round(5)
        # At exactly 45 degrees several matches tie. Sorting by direction breaks the tie the same way
        # however the file happens to order or flip its axes.
        leading = np.sign(cosines[np.abs(cosines).argmax(axis=0), range(3)])
        unsigned = cosines * leading
        candidates = list(itertools.permutations(sorted(range(3), key=lambda axis: tuple(unsigned[:, axis]))))
        if thick_axis_first and (thick := thick_axis(spacing)) is not None:
            candidates = [axes for axes in candidates if axes[0] == thick]
        axes = max(candidates, key=lambda axes: np.abs(cosines[range(3), axes]).sum().round(4))
        return cls(axes, tuple(bool((cosines[to, axis] or leading[axis]) < 0) for to, axis in enumerate(axes)))

    def turn(self, array: np.ndarray) -> np.ndarray:
        """A view of (..., i, j, k) as (..., z, y, x)."""
        lead = array.ndim - 3
        return array.transpose(*range(lead), *(lead + axis for axis in self.axes))[self._flips]

    def turn_back(self, array: np.ndarray) -> np.ndarray:
        """A view of (..., z, y, x) as (..., i, j, k)."""
        lead = array.ndim - 3
        return array[self._flips].transpose(*range(lead), *(lead + np.argsort(self.axes)))

    def zeros(self, shape: Sequence[int], dtype: type) -> np.ndarray:
        """A (z, y, x) array that runs forwards in memory once it is turned back, which speeds up all later steps."""
        return np.zeros(shape, dtype)[self._flips]

    def spacing(self, affine: np.ndarray) -> np.ndarray:
        """The size of a voxel along z, y and x."""
        return spacing_of(affine)[list(self.axes)]

    @property
    def _flips(self) -> tuple:
        return (..., *(slice(None, None, -1 if backwards else 1) for backwards in self.reversed))


def thick_axis(spacing: np.ndarray) -> int | None:
    """The axis whose voxels are much longer than along both others, if there is one."""
    return int(spacing.argmax()) if spacing.max() >= THICK_SLICE_RATIO * np.median(spacing) else None
