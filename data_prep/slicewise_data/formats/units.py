"""The units of length that file headers state."""

from collections.abc import Sequence

import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.volume import spacing_of

_SPELLINGS = {
    1000.0: ("m", "meter", "metre"),
    25.4: ("in", "inch", "inches"),
    10.0: ("cm", "centimeter", "centimetre"),
    1.0: ("mm", "millimeter", "millimetre", "", "?", "unknown"),
    # Case folding turns the micro sign into the Greek letter.
    1e-3: ("um", "\N{GREEK SMALL LETTER MU}m", "micron", "micrometer", "micrometre"),
    1e-6: ("nm", "nanometer", "nanometre"),
}
_MILLIMETRES = {spelling: size for size, spellings in _SPELLINGS.items() for spelling in spellings}
_COARSEST_SCAN_MM = 50


def in_millimetres(affine: np.ndarray, units: Sequence[str], source: str, notes: list[str]) -> np.ndarray:
    """An affine whose three rows are in `units`, in millimetres. What was decided is added to `notes`."""
    scaled = np.diag([*(_millimetres_per(unit, source) for unit in units), 1]) @ affine
    if np.array_equal(scaled, affine):
        return affine
    finest = spacing_of(scaled).min()
    if finest > _COARSEST_SCAN_MM >= spacing_of(affine).min():
        notes.append(f"the unit '{units[0]}' would make voxels of {finest:g} mm, so millimetres were taken instead")
        return affine
    return scaled


def _millimetres_per(unit: str, source: str) -> float:
    spelling = unit.strip().casefold()
    # The plural of a word, but not `ms`.
    if spelling not in _MILLIMETRES and len(spelling) > 3:
        spelling = spelling.removesuffix("s")
    if spelling not in _MILLIMETRES:
        raise InputError(f"{source} gives its voxel size in '{unit}', which is no known length; save it in mm")
    return _MILLIMETRES[spelling]
