"""Batches of augmented patches. A batch depends only on the seed and its number, so runs repeat and resume."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from slicewise.plan.plan import AXES, PLANE_AXES, Plan
from slicewise.training.cache import CachedCase
from slicewise.training.settings import Settings
from slicewise.transforms.slicing import along, neighbour_indices

# How far a patch's centre may stray from its point, as a share of the patch.
_JITTER = 0.4
# Shows the network the slices just beyond a structure's end, where it is most easily fooled.
_SLICE_JITTER = 1.5
_UNWARPED_SHARE = 0.5


class Batch(NamedTuple):
    images: Tensor
    # (N, layers, H, W): the class within each layer.
    classes: Tensor
    # (N, K): classes that may be present but undrawn in each patch.
    unknown: Tensor


class PatchBatches(torch.utils.data.Dataset):
    def __init__(self, cases: Sequence[CachedCase], plan: Plan, settings: Settings, size: int, rank: int = 0) -> None:
        self.cases, self.plan, self.settings, self.size, self.rank = cases, plan, settings, size, rank
        # By class: the cases that hold it, each with its rows in `points`.
        self.holders: dict[int, list[tuple[CachedCase, int, int]]] = defaultdict(list)
        for case in cases:
            for number, start, count in zip(*np.unique(case.array("points")[:, 0], True, False, True), strict=True):
                self.holders[int(number)].append((case, start, count))
        # A body outline is in every patch anyway.
        outlines = {plan.class_of[value] for value, traits in plan.traits.items() if traits.type == "EXTERNAL"}
        self.structures = sorted(self.holders.keys() - {0} - outlines) or sorted(self.holders.keys() - {0}) or [0]

    def __getitem__(self, number: int) -> Batch:
        random = np.random.default_rng([self.settings.seed, self.rank, number])
        plan = self.plan
        images = np.empty((self.size, *plan.patch_size, plan.in_channels), np.float32)
        classes = np.empty((self.size, len(plan.layer_values), *plan.patch_size), np.uint8)
        unknown = np.zeros((self.size, plan.out_channels), bool)
        # Structures take turns, so that each batch holds as many as it can.
        turns = random.permutation(self.structures)
        on_structures = int(self.size * self.settings.foreground + random.random())
        for row in range(self.size):
            holders = self.holders[turns[row % len(turns)] if row < on_structures else 0]
            case, start, count = holders[random.integers(len(holders))]
            point = case.array("points")[start + random.integers(count), 1:]
            images[row], classes[row] = self._patch(case, point, random)
            unknown[row, list(case.unknown)] = True
        return Batch(torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(classes), torch.from_numpy(unknown))

    def log_shares(self) -> Tensor:
        """How common each class is in the patches, relative to the commonest of its layer."""
        classes = torch.cat([self[number].classes for number in range(8)])
        shares = []
        for layer, values in enumerate(self.plan.layer_values):
            counts = classes[:, layer].flatten().bincount(minlength=len(values) + 1)[: len(values) + 1]
            shares.append(counts / counts.max().clamp_min(1))
        return torch.cat(shares).clamp_min(1e-3).log()

    def _patch(self, case: CachedCase, point: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        plan, settings = self.plan, self.settings
        plane = plan.planes[random.integers(len(plan.planes))]
        axis = PLANE_AXES[plane]
        stack, labels = along(case.array("image"), plane), along(case.array("classes"), plane)
        index = int(np.clip(point[axis] + round(random.normal(0, _SLICE_JITTER)), 0, len(stack) - 1))
        mirrored = np.array([name in plan.flips and random.random() < 0.5 for name in AXES])
        size, shape = np.array(plan.patch_size), np.array(stack.shape[1:3])
        # Like a tile at inference, a patch stays within the slice, or has it in the middle if it is the larger.
        slack = np.abs(shape - size) / 2 + 0.05 * size
        middle = (shape - 1) / 2
        centre = np.delete(point, axis) + random.uniform(-_JITTER, _JITTER, 2) * size
        centre = np.where(
            shape > size, centre.clip(middle - slack, middle + slack), middle + random.uniform(-1, 1, 2) * slack
        )

        angle = np.deg2rad(random.uniform(-settings.rotation, settings.rotation))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        linear = rotation * np.where(np.delete(mirrored, axis), -1, 1) / random.uniform(*settings.scale)
        if random.random() < _UNWARPED_SHARE:
            # Interpolation blurs images and roughens labels; inference sees neither.
            linear = np.diag(np.sign(np.diag(linear)))
            centre = np.round(centre - (size - 1) / 2) + (size - 1) / 2
        reach = np.abs(linear) @ size / 2 + 1
        low, high = np.maximum(centre - reach, 0).astype(int), np.ceil(centre + reach).astype(int) + 1
        window = (slice(low[0], high[0]), slice(low[1], high[1]))
        # OpenCV counts (column, row).
        matrix = np.column_stack([linear[::-1, ::-1], (centre - low - linear @ (size - 1) / 2)[::-1]])

        def warp(pixels: np.ndarray, outside: float) -> np.ndarray:
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(pixels, matrix, plan.patch_size[::-1], flags=flags, borderValue=outside)

        neighbours = neighbour_indices(index, len(stack), plan.neighbours)[:: -1 if mirrored[axis] else 1]
        block = np.moveaxis(stack[(neighbours, *window)], -1, 1).astype(np.float32, order="C")
        gain, offset = random.uniform(-settings.brightness, settings.brightness, 2)
        for number, fill in enumerate(plan.fill):
            # Air stays at the window's floor, as it does in any scan.
            block[:, number] += np.where(block[:, number] > fill, 1, 0 if fill else 1) * (
                gain * block[:, number] + offset
            )
        image = np.stack(
            [warp(pixels, fill) for group in block for pixels, fill in zip(group, plan.fill, strict=True)], axis=-1
        )

        def warp_classes(drawn: np.ndarray) -> np.ndarray:
            present = np.union1d(np.flatnonzero(np.bincount(drawn.ravel())), [0])
            scores = [warp((drawn == number).astype(np.float32), float(number == 0)) for number in present]
            return present[np.argmax(scores, axis=0)]

        return image, np.stack([warp_classes(drawn) for drawn in np.moveaxis(labels[(index, *window)], -1, 0)])
