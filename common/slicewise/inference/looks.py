"""The rough look of a scan's slices, which tells one part of the body from another where no structure does."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slicewise.plan.experience import Experience
from slicewise.plan.plan import Plan

_CELLS = 8
_MM_BETWEEN_SLICES = 5.0
# A slice with less tissue than this share of the fullest one lies beyond the body, and says nothing.
_LEAST_TISSUE = 0.1


def looks_of(image: np.ndarray, spacing: np.ndarray, plan: Plan) -> np.ndarray:
    """For slices along a prepared image, rows of 8 x 8 brightnesses from 0 to 1, centred on the tissue."""
    step = max(1, round(_MM_BETWEEN_SLICES / spacing[0]))
    # The last channel has the narrowest window. Every other pixel is plenty.
    planes = image[step // 2 :: step, ::2, ::2, -1] if len(image) > step else image[:1, ::2, ::2, -1]
    planes = planes.astype(np.float32)
    lowest, highest = plan.window_range if plan.channels[-1].window else (planes.min(), planes.min() + 4)
    planes = np.sqrt(((planes - lowest) / (highest - lowest)).clip(0, 1))
    amounts = planes.sum(axis=(1, 2))
    return np.stack(
        [_cells(plane, 2 * spacing[1:], plan) for plane in planes[amounts >= _LEAST_TISSUE * amounts.max()]]
    )


def _cells(plane: np.ndarray, spacing: np.ndarray, plan: Plan) -> np.ndarray:
    if plan.widest_mm and (moments := cv2.moments(plane))["m00"]:
        # A field of one size for all scans, so that a neck is smaller than a chest.
        sides = np.maximum(plan.widest_mm / spacing, _CELLS).clip(max=4 * max(plane.shape))
        corner = np.array([moments["m01"], moments["m10"]]) / moments["m00"] - sides / 2
        shift = np.array([[1, 0, -corner[1]], [0, 1, -corner[0]]])
        plane = cv2.warpAffine(plane, shift, (round(sides[1]), round(sides[0])), flags=cv2.INTER_NEAREST)
    return cv2.resize(plane, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA).ravel()


def as_text(looks: np.ndarray) -> list[str]:
    """Looks as a plan stores them."""
    return [look.tobytes().hex() for look in np.rint(255 * looks).astype(np.uint8)]


def distance_of_scan(looks: np.ndarray, experience: Experience) -> float:
    """The median distance from the training slices, along the stretch of the scan that is most like them."""
    known = np.array([list(bytes.fromhex(look)) for look in experience.looks]) / 255
    stretches = sliding_window_view(distances(looks, known), min(experience.stretch, len(looks)))
    return float(np.median(stretches, axis=1).min())


def distances(looks: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each look, how far it is from the nearest known one, as a share of the two's brightness."""
    differences = np.linalg.norm(looks[:, None] - known, axis=2)
    brightness = np.linalg.norm(looks, axis=1)[:, None] + np.linalg.norm(known, axis=1)
    return (differences / np.maximum(brightness, 1e-6)).min(axis=1)
