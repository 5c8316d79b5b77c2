"""A scan and its structures, turned for looking at: which slices to show, and in which greys."""

from collections.abc import Collection, Sequence
from functools import cached_property

import cv2
import numpy as np

from slicewise_data.core.anatomy import EQUIPMENT_TYPES, type_of
from slicewise_data.core.boxes import Box, box_above, enclosing, grow, whole
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.volume import BODY_THRESHOLD_HU, Volume

Window = tuple[float, float] | None

_SOFT_TISSUE = (-160.0, 240.0)
# The sides at the left, right, top and bottom of an axial, a coronal and a sagittal slice.
_MARKERS = ("RLAP", "RLSI", "APSI")
# Windows and the body's extent are judged on a grid of at most this many points a side.
_SAMPLE_SIDE = 64


class Scene:
    """Axes are (z, y, x), so slices along 0, 1 and 2 are axial, coronal and sagittal. `reference` is the truth."""

    def __init__(self, volume: Volume, labels: Structures, reference: Structures | None = None) -> None:
        self._order = AxisOrder.of(volume.affine)
        shown = volume.labelled_channel
        self.image, self.spacing = self._order.turn(volume.voxels[shown:]), self._order.spacing(volume.affine)
        self.shape = self.image.shape[1:]
        self.space = volume.space
        self.layers = [self._order.turn(layer) for layer in labels.layers]
        self.references = [self._order.turn(layer) for layer in reference.layers] if reference else []
        self._sets = [labels, reference] if reference else [labels]
        self._steps = [side // _SAMPLE_SIDE + 1 for side in self.shape]
        self._sample = self.image[0][tuple(slice(None, None, step) for step in self._steps)]
        self._is_ct = (volume.modality == "CT" and not shown) or Volume(self._sample, np.eye(4)).looks_like_ct()

    @cached_property
    def boxes(self) -> list[Box]:
        """Around each structure. A body outline or a couch counts only where there is nothing else."""
        organs, surroundings = list[Box](), list[Box]()
        for structures in self._sets:
            around = of_types(structures, ("EXTERNAL", *EQUIPMENT_TYPES))
            for value, box in structures.boxes.items():
                (surroundings if value in around else organs).append(self._turned(box))
        return organs or surroundings

    @cached_property
    def body(self) -> Box:
        """The scan without the air around the patient."""
        tissue = box_above(self._sample, BODY_THRESHOLD_HU) if self._is_ct else None
        if not tissue:
            return whole(self.shape)
        body = tuple(slice(side.start * step, side.stop * step) for side, step in zip(tissue, self._steps, strict=True))
        # A mask outside the body is just what the viewer must not miss.
        return grow(enclosing(body, *self.boxes), [step + 3 for step in self._steps], self.shape)

    def markers(self, axis: int) -> str:
        """The letters for the left, right, top and bottom of a slice, if the scan says how the patient lay."""
        return _MARKERS[axis] if self.space == "patient" else ""

    def cut(self, array: np.ndarray, box: Box, axis: int, index: int) -> np.ndarray:
        """One slice of an array's last three axes, as a radiologist expects to see it."""
        where: tuple = (..., *box[:axis], index, *box[axis + 1 :])
        plane = array[where]
        # Rows run to the front or the head, and columns to the right or the front: a reader expects the opposite.
        return plane if self.space == "picture" else plane[..., ::-1, ::-1]

    def backdrop(self, box: Box, axis: int, index: int) -> np.ndarray:
        """A slice in 8 bits: (rows, columns) greys of the first channel, or (rows, columns, 3) for a colour picture."""
        planes = self.cut(self.image, box, axis, index)
        if self.space == "picture" and len(planes) == 3:
            return np.ascontiguousarray(np.moveaxis(planes, 0, -1), np.uint8)
        return windowed(planes[0], self._window)

    def richest(self, axis: int) -> int:
        """The slice that shows most of the most structures, judged on a coarse grid. A body outline hardly counts."""
        if not self.boxes:
            return self.shape[axis] // 2
        guide = self._sets[-1] if self._sets[-1].boxes else self._sets[0]
        box, bodies = enclosing(*self.boxes), body_outlines(guide)
        stacks = np.stack([_coarse(self._order.turn(layer)[box], axis) for layer in guide.layers], axis=1)
        weights = np.ones(max([int(stacks.max()), *bodies]) + 1)
        weights[0], weights[list(bodies)] = 0, 1e-3
        scores = [np.sqrt(np.bincount(planes.ravel(), minlength=len(weights))) @ weights for planes in stacks]
        return box[axis].start + _stride(box[axis].stop - box[axis].start) * int(np.argmax(scores))

    @cached_property
    def _window(self) -> Window:
        return _SOFT_TISSUE if self._is_ct else _most_of(self._sample)

    def _turned(self, box: Box) -> Box:
        sides = zip(self._order.axes, self._order.reversed, self.shape, strict=True)
        return tuple(
            slice(size - box[axis].stop, size - box[axis].start) if is_reversed else box[axis]
            for axis, is_reversed, size in sides
        )


def windowed(plane: np.ndarray, window: Window) -> np.ndarray:
    """A slice as 8-bit greys. With no window, nearly all of its range is shown."""
    low, high = window or _most_of(plane)
    grey = plane.astype(np.float32, order="C")
    grey -= low
    grey *= 255 / max(high - low, 1e-12)
    return grey.clip(0, 255, out=grey).astype(np.uint8)


def resized(plane: np.ndarray, size: Sequence[int], is_mask: bool = False) -> np.ndarray:
    """A slice at this (width, height)."""
    smooth = cv2.INTER_AREA if size[0] < plane.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(np.ascontiguousarray(plane), size, interpolation=cv2.INTER_NEAREST_EXACT if is_mask else smooth)


def of_types(labels: Structures, types: Collection[str]) -> set[int]:
    """The values of the structures that have one of these ROI types."""
    stated = {value: labels.traits.get(value, Traits()).type for value in labels.names}
    return {value for value, name in labels.names.items() if type_of(name, stated[value]) in types}


def body_outlines(labels: Structures) -> set[int]:
    """The values that are not tinted, as that would tint the whole patient."""
    return of_types(labels, ("EXTERNAL",))


def _most_of(values: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values.astype(np.float32), (0.5, 99.5))
    return float(low), float(high if high > low else values.max())


def _coarse(layer: np.ndarray, axis: int) -> np.ndarray:
    stack = np.moveaxis(layer, axis, 0)
    step = max(stack.shape[1:]) // 96 + 1
    return stack[:: _stride(len(stack)), ::step, ::step]


def _stride(slices: int) -> int:
    return slices // 48 + 1
