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
# The most that deflate can shrink anything, by the format's design.
_MAX_DEFLATE_RATIO = 1032
# A smaller claim costs little to try, and a few codecs do beat deflate on blank images.
_CLAIM_JUDGED_FROM_BYTES = 2**23


def check_voxel_count(shape: Sequence[int], what: str) -> None:
    """Refuse an array of this shape if it is above the limit. `what` names it."""
    if math.prod(int(size) for size in shape) > MAX_VOXELS:
        sizes = " x ".join(str(int(size)) for size in shape)
        raise InputError(f"{what} has {sizes} voxels, above the limit of {MAX_VOXELS:,}")


def check_claim(claimed_bytes: int, compressed_bytes: int, what: str) -> None:
    """Refuse a header that promises more than its compressed file could possibly hold."""
    if claimed_bytes > max(compressed_bytes * _MAX_DEFLATE_RATIO, _CLAIM_JUDGED_FROM_BYTES):
        raise cut_short(what, claimed_bytes)


def cut_short(what: str, claimed_bytes: int) -> InputError:
    """The error for a file that holds fewer voxels than its header says."""
    return InputError(f"{what} is cut short: it does not hold the {claimed_bytes:,} bytes that its header promises")
