"""Scans whose values or size show that no mask of them could be right. These checks need no training data."""

import numpy as np

from slicewise.plan.plan import Plan
from slicewise_data.core.volume import Volume

_SAMPLED_SLICES = 12
# Between neighbouring pixels. Even low-dose CT and ultrasound are far above it.
_LEAST_CORRELATION = 0.1
_MOST_TIMES_NARROWER = 30
_NARROWEST_MM = 1.0
# A window that reaches this low was made for scans with fat or air in Hounsfield units.
_WINDOW_WITH_FAT, _FAT_HU = -100, -80
# Where soft tissue lies when the intercept of -1024 was not applied, and the same width of dense bone below it.
_OFFSET_TISSUE, _DENSE_BONE = (900, 1150), (500, 750)


def implausibility(volume: Volume, plan: Plan) -> str | None:
    """Why the scan cannot be what the model takes it for, if it cannot."""
    axis = int(np.argmin(volume.shape) if 1 in volume.shape else np.abs(volume.voxels[0].strides).argmax())
    stack = np.moveaxis(volume.voxels[0], axis, 0)
    step = len(stack) // _SAMPLED_SLICES + 1
    sample = stack[step // 2 :: step].astype(np.float32)
    if sample.min() == sample.max() and volume.voxels.min() == volume.voxels.max():
        return "all its voxels have one value"
    if _is_noise(sample):
        return "it is noise: its voxels are unrelated to their neighbours"
    width = float(np.max(volume.shape * volume.spacing))
    if plan.space == "patient" and width < max(_NARROWEST_MM, (plan.widest_mm or 0) / _MOST_TIMES_NARROWER):
        return f"it is only {width:.3g} mm across, so its spacing is probably not in millimetres"
    if plan.modality == "MR" and volume.modality is None and volume.looks_like_ct():
        return "its values are those of a CT, but the model is for MR"
    if plan.modality == "CT" and (sign := _sign_of_other_units(volume, sample[:, ::2, ::2], plan)):
        return f"it is not in Hounsfield units, as the model's scans were: {sign}"
    return None


def _is_noise(sample: np.ndarray) -> bool:
    """In anatomy, neighbours differ far less than any two pixels do."""
    if min(sample.shape[1:]) < 8:
        return False
    differences = min(np.square(np.diff(sample, axis=axis)).mean() for axis in (1, 2))
    return bool(differences > 2 * sample.var() * (1 - _LEAST_CORRELATION))


def _sign_of_other_units(volume: Volume, sample: np.ndarray, plan: Plan) -> str | None:
    window = plan.channels[0].window
    if not (plan.hounsfield or (window and window[0] < _WINDOW_WITH_FAT)):
        return None
    if volume.units not in (None, "HU"):
        return f"its values are {volume.units}"
    if (lowest := np.percentile(sample, 0.1)) > _FAT_HU:
        return f"it has neither air nor fat, as its values start at {lowest:.3g}"
    offset_tissue, bone = (((low < sample) & (sample < high)).mean() for low, high in (_OFFSET_TISSUE, _DENSE_BONE))
    if offset_tissue > max(0.05, 4 * bone):
        return "its soft tissue lies near 1,000, not near 0"
    return None
