"""Making a patch look as if another scanner, protocol or contrast phase had taken it."""

from collections.abc import Sequence

import cv2
import numpy as np

from slicewise.plan.plan import Plan
from slicewise.transforms.grid import IGNORED
from slicewise_data.core.anatomy import anatomy_of

# Each is the largest change at a strength of 1. The plan's channels span about 4 from dark to bright.
_LOG_GAMMA, _LOG_BIAS, _NOISE, _BLUR_PIXELS = 0.3, 0.15, 0.15, 1.0
# CT values are calibrated, and only contrast agent moves them. In MR an organ may be far darker than usual.
_OWN_CONTRAST = {"calibrated": 0.3, "standardised": 0.8}
# Stored iron can leave a liver or a spleen nearly black in MR. A small structure or a lesion would then be gone.
_LARGE_ORGAN_MM3, _LOG_DARKENING = 100_000, (0.7, 2.3)
_UNKNOWN_BAND = (9, 9)


def large_organs(plan: Plan) -> list[int]:
    """The classes of the first layer that are still known by their shape when they turn dark."""
    usual = plan.experience.structures if plan.experience and (plan.modality, plan.space) == ("MR", "patient") else {}
    return [
        number
        for number, value in enumerate(plan.layer_values[0], start=1)
        if value in usual and not usual[value].is_incidental and usual[value].log_size[0] >= np.log(_LARGE_ORGAN_MM3)
        # A structure with no known name may be a lesion.
        if anatomy_of(plan.labels[value])
    ]


def darken(
    stack: np.ndarray, classes: np.ndarray, organs: Sequence[int], strength: float, random: np.random.Generator
) -> None:
    """Make about half of the `organs` far darker, in place. `stack` and `classes` are both (slices, H, W)."""
    is_known = classes != IGNORED
    if is_known.mean(axis=(1, 2)).min() < 0.5:
        return
    chosen = [number for number in organs if random.random() < 0.5]
    floor, loss = stack.min(), np.float32(1 - np.exp(-strength * random.uniform(*_LOG_DARKENING)))
    for pixels, inside, known in zip(stack, np.isin(classes, chosen).astype(np.float32), is_known, strict=True):
        if not known.all():
            # Between scribbles, a pixel goes with the known ones around it.
            around = cv2.blur(inside, _UNKNOWN_BAND) / cv2.blur(known.astype(np.float32), _UNKNOWN_BAND).clip(1e-3)
            inside[~known] = around[~known]
        # The darkness reaches a little beyond the outline, or a bright rim would give the organ away.
        pixels -= loss * (3 * cv2.GaussianBlur(inside, (3, 3), 0.6)).clip(max=1) * (pixels - floor)


def vary(
    stack: np.ndarray, classes: np.ndarray, is_calibrated: bool, strength: float, random: np.random.Generator
) -> None:
    """Change one channel's (slices, H, W) `stack` in place. `classes` (H, W) belongs to its middle slice."""
    floor = stack.min()
    stack -= floor
    if random.random() < 0.25:
        stack *= _own_contrast(stack[len(stack) // 2], classes, is_calibrated, strength, random)
    if random.random() < 0.3:
        mean = stack.mean()
        stack **= np.float32(np.exp(strength * _LOG_GAMMA * random.uniform(-1, 1)))
        stack *= mean / max(stack.mean(), 1e-6)
    if not is_calibrated and random.random() < 0.3:
        stack *= np.exp(smooth_field(classes.shape, 3, strength * _LOG_BIAS, random))
    if len(stack) > 1 and random.random() < 0.15:
        # Thicker slices: each takes in some of its neighbours.
        padded = np.concatenate([stack[:1], stack, stack[-1:]])
        stack += np.float32(min(strength * random.random(), 1) / 3) * (padded[:-2] + padded[2:] - 2 * stack)
    if random.random() < 0.15:
        sigma = strength * _BLUR_PIXELS * random.uniform(0.4, 1)
        stack[:] = [cv2.GaussianBlur(pixels, (0, 0), sigma) for pixels in stack]
    if random.random() < 0.15:
        noise = random.standard_normal(stack.shape, np.float32) * np.float32(strength * _NOISE * random.random())
        stack += noise * (stack > 0)
    stack += floor


def smooth_field(shape: tuple[int, ...], knots: int, deviation: float, random: np.random.Generator) -> np.ndarray:
    """Random values about 0 that change slowly over an (H, W) patch."""
    values = random.normal(0, deviation, (knots, knots)).astype(np.float32)
    return cv2.resize(values, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def _own_contrast(
    pixels: np.ndarray, classes: np.ndarray, is_calibrated: bool, strength: float, random: np.random.Generator
) -> np.ndarray:
    """A factor for each pixel that makes about half of the structures brighter or darker than their surroundings."""
    # Brightening only the drawn part of a structure would teach the network to find the strokes.
    if (classes == IGNORED).any():
        return np.ones((), np.float32)
    largest = strength * _OWN_CONTRAST["calibrated" if is_calibrated else "standardised"]
    shifts = random.uniform(-largest, largest, IGNORED) * (random.random(IGNORED) < 0.5)
    shifts[0] = 0
    levels = np.bincount(classes.ravel(), pixels.ravel(), IGNORED) / np.bincount(classes.ravel(), None, IGNORED).clip(1)
    factors = np.exp(shifts / levels.clip(1)).astype(np.float32)
    return cv2.blur(factors[classes], (3, 3))
