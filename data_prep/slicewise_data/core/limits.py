"""Sizes beyond which input is refused before any memory is allocated for it."""

import math
from collections.abc import Sequence

from slicewise_data.core.errors import InputError

# A whole-body CT of 512 x 512 x 2,000 has a quarter of this.
MAX_VOXELS = 2**31
MAX_STRUCTURES = 254
MAX_ZIP_BYTES = 256 * 2**30
MAX_ZIP_MEMBER_BYTES = 8 * 2**30
# Scans deflate about 3-fold; blank frames much more, so the ratio is judged on large archives only.
MAX_ZIP_RATIO = 200
ZIP_RATIO_APPLIES_FROM_BYTES = 2**30


def check_voxel_count(shape: Sequence[int], what: str) -> None:
    if math.prod(int(size) for size in shape) > MAX_VOXELS:
        sizes = " x ".join(str(int(size)) for size in shape)
        raise InputError(f"{what} has {sizes} voxels, above the limit of {MAX_VOXELS:,}")
