"""The model's grid for one scan: turned to (z, y, x), cropped to the body and resampled to the plan's spacing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from slicewise.plan.plan import Plan
from slicewise.transforms.intensity import Scaling
from slicewise.transforms.resampling import Scores, blend, resample_classes, resize, weighted_slices
from slicewise_data.core.boxes import Box, box_above, box_shape, grow, whole
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.core.volume import Volume

# The class of voxels that count neither in the loss nor in scores.
IGNORED = 255
_BODY_MARGIN_PIXELS = 2


@dataclass(frozen=True)
class ModelGrid:
    order: AxisOrder
    turned_shape: tuple[int, ...]
    box: Box
    shape: tuple[int, ...]
    # The (z, y, x) size of one of its voxels, in mm or, for a picture, in source pixels.
    spacing: tuple[float, ...]

    @classmethod
    def of(cls, volume: Volume, plan: Plan, box: Box | None = None) -> ModelGrid:
        """`box` replaces the crop to the body, so that the members of an ensemble cover the same region."""
        order = AxisOrder.of(volume.affine, plan.acquired_slices)
        turned, zoom = order.turn(volume.voxels[0]), order.spacing(volume.affine) / plan.spacing
        if box is None and plan.body_threshold is not None and (body := box_above(turned, plan.body_threshold)):
            box = grow(body, np.ceil(_BODY_MARGIN_PIXELS / zoom).tolist(), turned.shape)
        box = box or whole(turned.shape)
        size = np.array(box_shape(box))
        if plan.slice_size:
            zoom[1:] = plan.slice_size / size[1:]
            if not plan.stretch:
                zoom[1:] = np.sqrt(zoom[1] * zoom[2])
        if not plan.interpolate_slices:
            zoom[0] = min(zoom[0], 1)
        shape = tuple(max(1, round(length)) for length in size * zoom)
        check_voxel_count(shape, f"at the model's spacing, {volume.source}")
        return cls(order, turned.shape, box, shape, tuple((size * order.spacing(volume.affine) / shape).tolist()))

    def image(self, volume: Volume, plan: Plan) -> np.ndarray:
        """The network's input as float16 (z, y, x, channels)."""
        voxels = self.order.turn(volume.voxels)[(slice(None), *self.box)]
        prepared = np.empty((*self.shape, len(plan.channels)), np.float16)
        for number, channel in enumerate(plan.channels):
            # A grey picture stands for each channel of a colour one.
            source = voxels[min(channel.source, len(voxels) - 1)]
            scale = Scaling.of(source, channel, plan)
            slices = (resize(scale(plane), self.shape[1:]) for plane in source)
            for index, parts in enumerate(weighted_slices(slices, len(source), self.shape[0])):
                prepared[index, ..., number] = blend(parts)
        return prepared

    def classes(self, source_classes: np.ndarray) -> np.ndarray:
        """A class map on the scan's grid, brought to the model's."""
        return resampled_classes(self.order.turn(source_classes)[self.box], self.shape)

    def restore(self, scores: Iterable[Sequence[Scores]], layers: int) -> list[np.ndarray]:
        """Each layer's class map on the scan's own grid, from a stream of the model grid's slices."""
        turned = [self.order.zeros(self.turned_shape, np.uint8) for _ in range(layers)]
        resample_classes(scores, self.shape[0], [layer[self.box] for layer in turned])
        return [self.order.turn_back(layer) for layer in turned]

    def restore_score(self, slices: Iterable[np.ndarray]) -> np.ndarray:
        """One class's probability on the scan's own grid."""
        turned = self.order.zeros(self.turned_shape, np.float32)
        targets = turned[self.box]
        for target, parts in zip(targets, weighted_slices(slices, self.shape[0], len(targets)), strict=True):
            target[:] = resize(blend(parts), target.shape)
        return self.order.turn_back(turned)


def resampled_classes(classes: np.ndarray, shape: Sequence[int], background: float = 1.0) -> np.ndarray:
    """A (z, y, x) class map at another shape. Structures grow where the `background` has a weight below 1."""
    target = np.zeros(shape, np.uint8)
    # A coarser grid must keep a lone slice or a thin stroke, though the unknown around it fills most of a voxel.
    known = min(1.0, *np.divide(shape, classes.shape)) / 2
    weights = {0: background, IGNORED: background * known / (1 - known)}
    resample_classes(([_one_hot(plane, weights)] for plane in classes), len(classes), [target])
    return target


def _one_hot(plane: np.ndarray, weights: dict[int, float]) -> dict[int, np.ndarray]:
    plane = np.ascontiguousarray(plane)
    present = np.flatnonzero(np.bincount(plane.ravel())).tolist() if plane.any() else [0]
    return {number: (plane == number) * np.float32(weights.get(number, 1)) for number in present}
