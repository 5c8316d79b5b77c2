"""Overlap and surface metrics for one structure, and bootstrap intervals."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from scipy.spatial import KDTree

from slicewise_data.core.boxes import Box, whole

METRICS = (
    "dice",
    "iou",
    "hd95_mm",
    "surface_dice",
    "sensitivity",
    "specificity",
    "accuracy",
    "auc",
    "volume_error_ml",
    "volume_error_percent",
    "absolute_volume_error_percent",
)
_RESAMPLES, _AT_ONCE = 2000, 100
_AUC_BINS = 2**16


def dice(truth: np.ndarray, guess: np.ndarray) -> float | None:
    """None where neither mask holds the structure."""
    total = int(np.count_nonzero(truth) + np.count_nonzero(guess))
    return 2 * int(np.count_nonzero(truth & guess)) / total if total else None


def outcome_of(is_drawn: object, is_predicted: object) -> str:
    """Whether a structure was found, missed or invented, or is absent from both masks."""
    return ("absent", "invented", "missed", "found")[2 * bool(is_drawn) + bool(is_predicted)]


def score_structure(
    truth: np.ndarray,
    guess: np.ndarray,
    spacing: np.ndarray,
    tolerance: float,
    ignored: np.ndarray | None = None,
    probabilities: Iterable[tuple[np.ndarray, np.ndarray]] | None = None,
    within: tuple[Box, Sequence[int]] | None = None,
) -> dict[str, Any]:
    """`outcome` is found, missed, invented, or absent from both, which has no overlap to score.

    `probabilities` pairs parts of the map with the truth there; voxels in no part have probability 0.
    With `within`, the two masks are only that box of a scan of that shape, and empty elsewhere.
    """
    box, shape = within or (whole(truth.shape), truth.shape)
    total, is_long = math.prod(shape), np.array(shape) > 1
    if ignored is not None:
        truth, guess, total = truth & ~ignored[box], guess & ~ignored[box], total - int(np.count_nonzero(ignored))
    drawn, predicted, both = map(np.count_nonzero, (truth, guess, truth & guess))
    either = drawn + predicted - both
    scores: dict[str, Any] = dict.fromkeys(METRICS) | {
        "outcome": outcome_of(drawn, predicted),
        "sensitivity": both / drawn if drawn else None,
        "specificity": (total - either) / (total - drawn) if total > drawn else None,
        "accuracy": (total - either + both) / total if total else None,
    }
    if either:
        # Leaving a failure out, or calling its distance undefined, would flatter the mean.
        diagonal = float(np.linalg.norm(np.multiply(shape, spacing)[is_long]))
        scores |= {
            "dice": dice(truth, guess),
            "iou": both / either,
            "hd95_mm": diagonal,
            "surface_dice": 0.0,
            "volume_error_ml": float((predicted - drawn) * np.prod(spacing) / 1000),
        }
    if drawn:
        error = float(100 * (predicted - drawn) / drawn)
        scores |= {"volume_error_percent": error, "absolute_volume_error_percent": abs(error)}
    if drawn and predicted:
        there, back = _surface_distances(truth, guess, spacing, np.flatnonzero(is_long))
        scores["hd95_mm"] = float(max(np.percentile(there, 95), np.percentile(back, 95)))
        scores["surface_dice"] = float((np.concatenate([there, back]) <= tolerance + 1e-6).mean())
    if probabilities is not None and 0 < drawn < total:
        scores["auc"] = _area_under_roc(probabilities, total, int(drawn))
    return scores


def bootstrap(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean and its 95% percentile interval, from resampling cases with a fixed seed."""
    random = np.random.default_rng(0)
    array = np.asarray(values, float)
    draws = (random.integers(len(array), size=(_AT_ONCE, len(array))) for _ in range(_RESAMPLES // _AT_ONCE))
    means = [array[chosen].mean(axis=1) for chosen in draws]
    low, high = np.percentile(means, (2.5, 97.5))
    return float(array.mean()), float(low), float(high)


def _surface_distances(
    truth: np.ndarray, guess: np.ndarray, spacing: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From each surface voxel of either mask to the other's surface.

    `axes` leaves out a picture's third dimension, in which its pixels would all be surface.
    """
    first, second = (np.argwhere(_surface(mask, axes)) * spacing for mask in (truth, guess))
    there, back = (
        KDTree(targets, balanced_tree=False).query(points, workers=-1)[0]
        for points, targets in ((first, second), (second, first))
    )
    return there, back


def _surface(mask: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Shifted comparisons are many times quicker than scipy's erosion."""
    inner = mask.copy("K")
    for axis in axes:
        own, neighbours = np.moveaxis(inner, axis, 0), np.moveaxis(mask, axis, 0)
        own[1:-1] &= neighbours[:-2] & neighbours[2:]
        own[[0, -1]] = False
    return mask ^ inner


def _area_under_roc(parts: Iterable[tuple[np.ndarray, np.ndarray]], total: int, drawn: int) -> float | None:
    """Counted in fine bins: sorting a whole volume would take gigabytes."""
    everywhere, positives = np.zeros((2, _AUC_BINS))
    for probability, truth in _joined(parts):
        # The top bits of a float32 order it just as its value does, with steps that are finest near zero.
        top = probability.astype(np.float32, copy=False).view(np.int32) >> 14
        bins = top.clip(0, _AUC_BINS - 1).astype(np.uint16)
        for counts, chosen in ((everywhere, bins), (positives, bins[truth])):
            if chosen.size:
                counts += cv2.calcHist([chosen.reshape(1, -1)], [0], None, [_AUC_BINS], [0, _AUC_BINS]).ravel()
    if not everywhere.any():
        return None
    everywhere[0] += total - everywhere.sum()
    positives[0] += drawn - positives.sum()
    negatives = everywhere - positives
    return float((positives * (np.cumsum(negatives) - negatives / 2)).sum() / drawn / (total - drawn))


def _joined(parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[Iterator[np.ndarray]]:
    """The same voxels in parts that outnumber the bins, whose clearing would otherwise take most of the time."""
    held, size = [], 0
    for probability, truth in parts:
        held.append((probability.ravel(), truth.ravel()))
        if (size := size + truth.size) >= 4 * _AUC_BINS:
            yield map(np.concatenate, zip(*held, strict=True))
            held, size = [], 0
    if held:
        yield map(np.concatenate, zip(*held, strict=True))
