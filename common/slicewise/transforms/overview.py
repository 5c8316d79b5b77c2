"""A prepared scan made so coarse that one patch shows a whole slice."""

from collections.abc import Sequence

import numpy as np

from slicewise.plan.plan import Plan
from slicewise.transforms.resampling import blend, resize, weighted_slices

# A large patient is shrunk up to this far to fit one patch, which sees more than four that overlap.
_MOST_SHRUNK = 0.78


def overview_of(image: np.ndarray, spacing: Sequence[float] | np.ndarray, plan: Plan) -> np.ndarray:
    """A (z, y, x, channels) image with voxels of `spacing`, at the spacing of the plan's locating pass."""
    zoom = np.minimum(np.divide(spacing, plan.for_locating().spacing), 1)
    fitting = float((plan.patch_size / (zoom * image.shape[:3])[1:]).min())
    if _MOST_SHRUNK <= fitting < 1:
        zoom[1:] *= fitting
    depth, *sides = (max(1, round(length)) for length in zoom * image.shape[:3])
    overview = np.empty((depth, *sides, image.shape[-1]), np.float16)
    for channel in range(image.shape[-1]):
        slices = (resize(plane.astype(np.float32), sides) for plane in image[..., channel])
        for index, parts in enumerate(weighted_slices(slices, len(image), depth)):
            overview[index, ..., channel] = blend(parts)
    return overview
