"""Overlap and surface metrics for one structure, and bootstrap intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from slicewise_data.boxes import box_above

METRICS = {
    "dice": "Dice",
    "iou": "IoU",
    "hd95_mm": "HD95",
    "surface_dice": "Surface Dice",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "accuracy": "Accuracy",
    "auc": "AUC",
}
_RESAMPLES = 2000
_AUC_BINS = 2**16


def dice(truth: np.ndarray, guess: np.ndarray) -> float | None:
    """None where neither mask holds the structure."""
    total = int(np.count_nonzero(truth) + np.count_nonzero(guess))
    return 2 * int(np.count_nonzero(truth & guess)) / total if total else None


def score_structure(
    truth: np.ndarray,
    guess: np.ndarray,
    spacing: np.ndarray,
    tolerance: float,
    ignored: np.ndarray | None = None,
    probability: np.ndarray | None = None,
) -> dict[str, Any]:
    """`outcome` is found, missed, invented, or absent from both, which has no overlap to score."""
    total = truth.size
    if ignored is not None:
        truth, guess, total = truth & ~ignored, guess & ~ignored, total - int(np.count_nonzero(ignored))
    drawn, predicted, both = map(np.count_nonzero, (truth, guess, truth & guess))
    either = drawn + predicted - both
    scores: dict[str, Any] = dict.fromkeys(METRICS) | {
        "outcome": ("absent", "invented", "missed", "found")[2 * bool(drawn) + bool(predicted)],
        "sensitivity": both / drawn if drawn else None,
        "specificity": (total - either) / (total - drawn) if total > drawn else None,
        "accuracy": (total - either + both) / total if total else None,
    }
    if either:
        # Leaving a failure out, or calling its distance undefined, would flatter the mean.
        diagonal = float(np.linalg.norm(np.multiply(truth.shape, spacing)[np.array(truth.shape) > 1]))
        scores |= {
            "dice": dice(truth, guess),
            "iou": both / either,
            "hd95_mm": diagonal,
            "surface_dice": 0.0,
        }
    if drawn and predicted:
        there, back = _surface_distances(truth, guess, spacing)
        scores["hd95_mm"] = float(max(np.percentile(there, 95), np.percentile(back, 95)))
        scores["surface_dice"] = float((np.concatenate([there, back]) <= tolerance + 1e-6).mean())
    if probability is not None and 0 < drawn < total:
        scores["auc"] = _area_under_roc(truth, probability, ignored)
    return scores


def bootstrap(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean and its 95% percentile interval, from resampling cases with a fixed seed."""
    random = np.random.default_rng(0)
    array = np.asarray(values, float)
    means = [array[random.integers(len(array), size=len(array))].mean() for _ in range(_RESAMPLES)]
    low, high = np.percentile(means, (2.5, 97.5))
    return float(array.mean()), float(low), float(high)


def _surface_distances(truth: np.ndarray, guess: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each surface voxel of either mask to the other's surface."""
    box = box_above(truth | guess)
    # A picture has no third dimension in which its pixels would all be surface.
    axes = [axis for axis in range(3) if truth.shape[axis] > 1]
    surfaces = []
    for mask in (truth[box], guess[box]):
        mask = mask.reshape([mask.shape[axis] for axis in axes])
        surfaces.append(np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing[axes])
    first, second = surfaces
    return KDTree(second).query(first, workers=-1)[0], KDTree(first).query(second, workers=-1)[0]


def _area_under_roc(truth: np.ndarray, probability: np.ndarray, ignored: np.ndarray | None) -> float:
    """Counted in fine bins, slice by slice: sorting a whole volume would take gigabytes."""
    counts = np.zeros((2, _AUC_BINS))
    axis = int(np.abs(probability.strides).argmax())
    for index in range(truth.shape[axis]):
        at: tuple = (*[slice(None)] * axis, index)
        # The top bits of a float32 order it just as its value does, with steps that are finest near zero.
        bins = (probability[at].astype(np.float32).clip(0, 1).view(np.int32) >> 14) + _AUC_BINS * truth[at]
        counts += np.bincount(
            (bins if ignored is None else bins[~ignored[at]]).ravel("K"), minlength=counts.size
        ).reshape(2, -1)
    negatives, positives = counts
    return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / (positives.sum() * negatives.sum()))
