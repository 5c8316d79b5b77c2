"""Cutting a patch from a prepared scan, at a random angle and zoom, bent a little, and with another look."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
import torch
from monai.transforms import RandomizableTrait, Transform

from slicewise.plan.plan import AXES, PLANE_AXES, Plan
from slicewise.training.appearance import darken, large_organs, smooth_field, vary
from slicewise.training.cache import CachedCase
from slicewise.transforms.slicing import along, neighbour_indices
from slicewise_data.core.errors import UsageError

# How far a patch's centre may stray from its point, as a share of the patch.
_JITTER = 0.4
# Shows the network the slices just beyond a structure's end, where it is most easily fooled.
_SLICE_JITTER = 1.5
_UNWARPED_SHARE, _DARKENED_SHARE = 0.5, 0.2
_BEND_KNOTS = 4


@dataclass(frozen=True)
class Place:
    """Where a patch is wanted: near the (z, y, x) `point` of `case`. `random` makes every other choice."""

    case: CachedCase
    point: np.ndarray
    plan: Plan
    random: np.random.Generator


class RandPatchd(Transform, RandomizableTrait):
    """Replaces the item's `place` by an `image` (channels, H, W) and a `label` (layers, H, W), flipped by the plan.

    `rotation` is the largest angle in degrees, `scale` the range of zoom, and `brightness` the largest change of
    brightness and contrast. `variation` is the strength of the changes in `appearance`, and `elastic` how many pixels
    the patch is bent by. The warp is part of the cut, so that a turned patch has no empty corners.
    """

    def __init__(
        self,
        rotation: float = 0.0,
        scale: tuple[float, float] = (1.0, 1.0),
        brightness: float = 0.0,
        variation: float = 0.0,
        elastic: float = 0.0,
    ) -> None:
        self.rotation, self.scale, self.brightness = rotation, scale, brightness
        self.variation, self.elastic = variation, elastic

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        item = dict(data)
        if "place" not in item:
            raise UsageError("RandPatchd cuts the patch, so it comes first in train#preprocessing, and only once")
        image, classes = self._cut(item.pop("place"))
        return item | {"image": torch.from_numpy(image), "label": torch.from_numpy(classes)}

    def stronger(self) -> Self:
        """For a model's own masks and for cases that it knows by heart, which teach it only on harder images."""
        strong = copy.copy(self)
        strong.rotation, strong.brightness = min(2 * self.rotation, 180), 2.5 * self.brightness
        strong.variation, strong.elastic = 1.5 * self.variation, 1.5 * self.elastic
        strong.scale = (self.scale[0] ** 2, self.scale[1] ** 2)
        return strong

    def _cut(self, place: Place) -> tuple[np.ndarray, np.ndarray]:
        plan, random = place.plan, place.random
        plane = plan.planes[random.integers(len(plan.planes))]
        axis = PLANE_AXES[plane]
        stack, labels = along(place.case.array("image"), plane), along(place.case.array("classes"), plane)
        index = int(np.clip(place.point[axis] + round(random.normal(0, _SLICE_JITTER)), 0, len(stack) - 1))
        index = place.case.nearest_known(axis, index)
        mirrored = np.array([name in plan.flips and random.random() < 0.5 for name in AXES])
        centre = _centre(np.delete(place.point, axis), np.array(stack.shape[1:3]), np.array(plan.patch_size), random)
        warp = self._warp(centre, np.delete(mirrored, axis), plan, random)

        neighbours = neighbour_indices(index, len(stack), plan.neighbours)[:: -1 if mirrored[axis] else 1]
        block = np.moveaxis(stack[(neighbours, *warp.window)], -1, 1).astype(np.float32, order="C")
        if self.variation and (organs := large_organs(plan)) and random.random() < _DARKENED_SHARE:
            drawn = labels[(neighbours, *warp.window, 0)]
            for number in (number for number, channel in enumerate(plan.channels) if channel.window is None):
                darken(block[:, number], drawn, organs, self.variation, random)
        gain, offset = random.uniform(-self.brightness, self.brightness, 2)
        for number, fill in enumerate(plan.fill):
            # Air stays at the window's floor, as it does in any scan.
            changes = np.where(block[:, number] > fill, 1, 0 if fill else 1)
            block[:, number] += changes * (gain * block[:, number] + offset)
        patch = np.array([[warp.image(*pair) for pair in zip(planes, plan.fill, strict=True)] for planes in block])
        layers = [warp.classes(layer) for layer in np.moveaxis(labels[(index, *warp.window)], -1, 0)]
        for number, channel in enumerate(plan.channels) if self.variation else ():
            vary(patch[:, number], layers[0], channel.window is not None, self.variation, random)
        return patch.reshape(-1, *plan.patch_size), np.stack(layers).astype(np.uint8)

    def _warp(self, centre: np.ndarray, mirrored: np.ndarray, plan: Plan, random: np.random.Generator) -> _Warp:
        size = np.array(plan.patch_size)
        angle = np.deg2rad(random.uniform(-self.rotation, self.rotation))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        linear = rotation * np.where(mirrored, -1, 1) / random.uniform(*self.scale)
        bend = self.elastic
        if random.random() < _UNWARPED_SHARE:
            # Interpolation blurs images and roughens labels; inference sees neither.
            linear, bend = np.diag(np.sign(np.diag(linear))), 0
            centre = np.round(centre - (size - 1) / 2) + (size - 1) / 2
        reach = np.abs(linear) @ size / 2 + 1 + 3 * bend
        low, high = np.maximum(centre - reach, 0).astype(int), np.ceil(centre + reach).astype(int) + 1
        across = [np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in plan.patch_size]
        rows, columns = (
            (middle + down * across[0][:, None] + sideways * across[1]).astype(np.float32)
            for middle, (down, sideways) in zip(centre - low, linear, strict=True)
        )
        for positions in (rows, columns) if bend else ():
            positions += smooth_field(plan.patch_size, _BEND_KNOTS, bend, random)
        return _Warp((slice(low[0], high[0]), slice(low[1], high[1])), rows, columns)


def _centre(point: np.ndarray, shape: np.ndarray, size: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Like a tile at inference, a patch stays within the slice, or has it in the middle if it is the larger."""
    slack, middle = np.abs(shape - size) / 2 + 0.05 * size, (shape - 1) / 2
    near_point = (point + random.uniform(-_JITTER, _JITTER, 2) * size).clip(middle - slack, middle + slack)
    near_middle = middle + random.uniform(-1, 1, 2) * slack
    return np.where(shape > size, near_point, near_middle)


@dataclass(frozen=True)
class _Warp:
    """`rows` and `columns` say where each of a patch's pixels lies in the slice's `window`."""

    window: tuple[slice, slice]
    rows: np.ndarray
    columns: np.ndarray

    def image(self, pixels: np.ndarray, outside: float) -> np.ndarray:
        return cv2.remap(pixels, self.columns, self.rows, cv2.INTER_LINEAR, borderValue=outside)

    def classes(self, drawn: np.ndarray) -> np.ndarray:
        present = np.union1d(np.flatnonzero(np.bincount(drawn.ravel())), [0])
        scores = [self.image((drawn == number).astype(np.float32), float(number == 0)) for number in present]
        return present[np.argmax(scores, axis=0)]
