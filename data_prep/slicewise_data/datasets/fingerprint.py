"""The few numbers per case from which a plan is derived. Axes are (z, y, x): to the head, front and right."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from slicewise_data.core.boxes import Box, box_above, box_shape, label_boxes, whole
from slicewise_data.core.drawing import Coverage, drawing_of, slices_of
from slicewise_data.core.morphology import pieces_of, spread
from slicewise_data.core.orientation import AxisOrder, thick_axis
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import BODY_THRESHOLD_HU, Space, Volume

_PERCENTILES = (0.5, 5, 95, 99.5)
_LARGEST_SAMPLE = 200_000
_SCRIBBLED_SLICES_MEASURED = 8


@dataclass(frozen=True)
class StructurePrint:
    """The size, place and intensities of one structure in one case."""

    voxels: int
    # The centre's offset from the middle of the body, in mm, and the standard deviation of positions about it.
    centre: np.ndarray
    spread: np.ndarray
    # Width in a slice, in mm: four times area over outline, which is a disc's diameter.
    width: float
    is_one_piece: bool
    # (channels, 4): the 0.5th, 5th, 95th and 99.5th percentile of intensity.
    intensities: np.ndarray
    # The share of it that a crop to the body would keep.
    share_in_body: float = 1.0
    # Whether it is drawn on some slices only.
    has_gaps: bool = False
    # Along z in mm, where the label tells, and how much longer it may be between drawn slices.
    length: float | None = None
    slack: float = 0.0
    # Whether it meets the scan's first or last slice; and the area of its larger end over that of its largest slice.
    is_cut: bool = False
    bluntness: float = 0.0


@dataclass(frozen=True)
class Fingerprint:
    """The grid and intensities of one case, and its structures by value."""

    space: Space
    modality: str | None
    channels: int
    looks_like_ct: bool
    lowest: float
    highest: float
    # The patient axis along which the slices are thick, if they are. The other fields take that axis as z.
    thick_axis: int | None
    spacing: np.ndarray
    shape: tuple[int, ...]
    body_shape: tuple[int, ...]
    structures: dict[int, StructurePrint]
    # For each pair of structures that share voxels, the share of the smaller one that is shared.
    overlaps: dict[tuple[int, int], float]
    # See `scan_digest`.
    digest: str | None = None
    # Of each channel, where the scan was read from DICOM.
    units: tuple[str | None, ...] = ()
    shared_body: float = 1.0
    coverage: Coverage = "whole"

    def share_of_body(self, value: int) -> float:
        """How much of the box around the body a structure fills."""
        return self.structures[value].voxels / math.prod(self.body_shape)

    def renumbered(self, mapping: Mapping[int, int]) -> Self:
        """With new values, each for one old one. Values that `mapping` lacks are dropped."""
        structures = {mapping[value]: found for value, found in self.structures.items() if value in mapping}
        overlaps = {}
        for pair, share in self.overlaps.items():
            if mapping.keys() >= set(pair):
                lower, higher = sorted(mapping[value] for value in pair)
                overlaps[lower, higher] = share
        return replace(self, structures=structures, overlaps=overlaps)


def scan_digest(image: Volume) -> str | None:
    """What copies of a scan share, in whatever format, data type and order of axes. A blank image has none."""
    voxels = AxisOrder.of(image.affine).turn(image.voxels)
    step = max(1, round((voxels.size / _LARGEST_SAMPLE) ** (1 / 3)))
    sample = np.ascontiguousarray(voxels[:, ::step, ::step, ::step], np.float32)
    if sample.min() == sample.max():
        return None
    return f"{voxels.shape}{hashlib.sha256(sample).hexdigest()}"


def body_threshold(is_ct: bool) -> float:
    """Voxels up to this are air in CT, or the zeros around a masked MR."""
    return BODY_THRESHOLD_HU if is_ct else 0


def fingerprint(image: Volume, labels: Structures) -> Fingerprint:
    """Measure a case whose labels are on its image's grid."""
    order = AxisOrder.of(image.affine, thick_axis_first=True)
    voxels, spacing = order.turn(image.voxels), order.spacing(image.affine)
    layers, shape = [order.turn(layer) for layer in labels.layers], voxels.shape[1:]
    looks_like_ct = image.space != "picture" and image.looks_like_ct()
    body = box_above(voxels[0], body_threshold(looks_like_ct or image.modality == "CT")) or whole(shape)
    found = [(value, box, layer) for layer in layers for value, box in label_boxes(layer).items()]
    middle = np.array([(side.start + side.stop - 1) / 2 for side in body])
    drawing, structures = drawing_of(labels), {}
    for value, box, layer in found:
        mask = layer[box] == value
        structure = _structure(mask, voxels[(slice(None), *box)], box, middle, spacing)
        structure = replace(structure, share_in_body=_count_within(mask, box, body) / structure.voxels)
        if image.space == "patient" and drawing.coverage != "strokes":
            is_cut = box[0].start == 0 or box[0].stop == shape[0]
            areas = np.count_nonzero(mask, axis=(1, 2))
            bluntness = float(max(areas[0], areas[-1]) / areas.max())
            structure = replace(structure, length=float(len(mask) * spacing[0]), is_cut=is_cut, bluntness=bluntness)
        if gaps := drawing.gaps.get(value):
            structure = _across_gaps(structure, mask, order.axes.index(gaps.axis), gaps.step, spacing)
        structures[value] = structure
    if drawing.coverage == "strokes" and labels.ignored is not None:
        widths = _widths_between_strokes(order.turn(labels.voxels), order.turn(labels.ignored), spacing)
        for value, stroke in structures.items():
            # Strokes do not show whether they lie in one piece, so validation alone decides on dropping islands.
            structures[value] = replace(stroke, width=max(stroke.width, widths.get(value, 0)), is_one_piece=True)
    return Fingerprint(
        space=image.space,
        modality=image.modality,
        channels=len(voxels),
        looks_like_ct=looks_like_ct,
        lowest=float(voxels.min()),
        highest=float(voxels.max()),
        thick_axis=thick_axis(AxisOrder.of(image.affine).spacing(image.affine)),
        spacing=spacing,
        shape=shape,
        body_shape=box_shape(body),
        structures=structures,
        overlaps=labels.overlaps(),
        digest=scan_digest(image),
        units=tuple(quantity.units for quantity in image.quantities),
        shared_body=image.shared_body,
        coverage=drawing.coverage,
    )


def _structure(
    mask: np.ndarray, voxels: np.ndarray, box: Box, middle: np.ndarray, spacing: np.ndarray
) -> StructurePrint:
    count = int(np.count_nonzero(mask))
    centre, spread = np.zeros(3), np.zeros(3)
    for axis, side in enumerate(box):
        weights = mask.sum(axis=tuple({0, 1, 2} - {axis}))
        positions = (np.arange(side.start, side.stop) - middle[axis]) * spacing[axis]
        centre[axis] = np.average(positions, weights=weights)
        spread[axis] = np.sqrt(np.average((positions - centre[axis]) ** 2, weights=weights))
    # A large structure is judged on a coarser grid, which is as telling and much quicker.
    step = max(1, round((count / _LARGEST_SAMPLE) ** (1 / 3)))
    coarse = (slice(None, None, step),) * 3 if mask[::step, ::step, ::step].any() else whole(mask.shape)
    return StructurePrint(
        voxels=count,
        centre=centre,
        spread=spread,
        width=_width(mask, spacing),
        is_one_piece=_is_one_piece(mask[coarse]),
        intensities=np.percentile(
            voxels[(slice(None), *coarse)][:, mask[coarse]].astype(float), _PERCENTILES, axis=1
        ).T,
    )


def _count_within(mask: np.ndarray, box: Box, body: Box) -> int:
    """The voxels of `mask`, which fills `box`, that lie in the body's box or touch it."""
    sides = zip(box, body, strict=True)
    part = tuple(slice(max(outer.start - 1 - own.start, 0), max(outer.stop + 1 - own.start, 0)) for own, outer in sides)
    return int(np.count_nonzero(mask[part]))


def _width(mask: np.ndarray, spacing: np.ndarray) -> float:
    padded = np.pad(mask, ((0, 0), (1, 1), (1, 1)))
    outline = sum(np.count_nonzero(np.diff(padded, axis=axis)) * spacing[3 - axis] for axis in (1, 2))
    return float(4 * np.count_nonzero(mask) * spacing[1] * spacing[2] / outline)


def _is_one_piece(mask: np.ndarray, reach: Sequence[int] = (0, 0, 0)) -> bool:
    """Pieces count as joined if they touch once each has grown by `reach` voxels."""
    pieces = np.bincount(pieces_of(spread(mask, reach))[0][mask])
    return bool(pieces.max() > 0.98 * pieces.sum())


def _across_gaps(found: StructurePrint, mask: np.ndarray, axis: int, step: int, spacing: np.ndarray) -> StructurePrint:
    """Measured on the drawn slices alone, as if each were `step` slices thick."""
    drawn, thickened = mask.take(slices_of(mask, axis), axis), spacing.copy()
    thickened[axis] *= step
    is_measurable = found.length and drawn.shape[axis] > 1
    length = float(len(mask) * spacing[0] + thickened[0] - spacing[0]) if is_measurable else None
    # From one drawn slice to the next, a slanting structure moves sideways by as much as they are apart.
    reach = np.ceil(thickened[axis] / 2 / spacing).astype(int)
    reach[axis] = 0
    return replace(
        found,
        width=_width(drawn, thickened),
        is_one_piece=_is_one_piece(drawn, reach.tolist()),
        has_gaps=True,
        length=length,
        slack=float(thickened[0] - spacing[0]),
    )


def _widths_between_strokes(strokes: np.ndarray, ignored: np.ndarray, spacing: np.ndarray) -> dict[int, float]:
    """An outline lies about halfway to the nearest other stroke, so that distance is the structure's width."""
    distances = defaultdict(list)
    for value in label_boxes(strokes):
        drawn = slices_of(strokes == value, 0)
        for index in drawn[:: math.ceil(len(drawn) / _SCRIBBLED_SLICES_MEASURED)]:
            own = strokes[index] == value
            if (others := ~ignored[index] & ~own).any():
                pixels = [np.argwhere(mask) * spacing[1:] for mask in (others, own)]
                distances[value].append(np.median(KDTree(pixels[0]).query(pixels[1])[0]))
    return {value: float(np.median(found)) for value, found in distances.items()}
