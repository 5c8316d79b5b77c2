"""Masks drawn over their scans: radiological orientation, side markers and true aspect."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from slicewise_data.core.anatomy import Colour, colour_of, type_of
from slicewise_data.core.boxes import Box, box_above, enclosing, grow, relabel, whole
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.volume import BODY_THRESHOLD_HU, Volume

Window = tuple[float, float] | None

_PANEL = 240
_SOFT_TISSUE = (-160.0, 240.0)
# The sides at the left, right, top and bottom of an axial, a coronal and a sagittal panel.
_MARKERS = ("RLAP", "RLSI", "APSI")
_DASH_PIXELS = 4


@dataclass(frozen=True)
class Panel:
    """One slice at the size at which it is shown. It is small, so it can wait until its colours are known."""

    backdrop: np.ndarray
    # (layers, rows, columns).
    masks: np.ndarray
    references: list[np.ndarray]
    markers: str

    def renumbered(self, mapping: Mapping[int, int]) -> Self:
        """With new values. Those that `mapping` lacks are not drawn."""
        return replace(self, masks=relabel(self.masks, dict(mapping)))


def three_planes(
    volume: Volume, labels: Structures, window: Window = None, reference: Structures | None = None
) -> bytes:
    """A JPEG of the axial, coronal and sagittal slices richest in structures. `reference` is outlined in white."""
    return painted(panels_of(volume, labels, window, reference), labels.colour_of, body_outlines(labels))


def painted(panels: Sequence[Panel], colours: Callable[[int], Colour], untinted: Collection[int]) -> bytes:
    """The panels side by side, as a JPEG."""
    pictures = []
    for panel in panels:
        picture = outlined(panel.backdrop, panel.masks, colours, untinted)
        for layer in panel.references:
            picture[_edges(layer)] = 255
        pictures.append(_framed(picture, panel.markers))
    return cv2.imencode(".jpg", np.hstack(pictures)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 82])[1].tobytes()


def panels_of(
    volume: Volume, labels: Structures, window: Window = None, reference: Structures | None = None
) -> list[Panel]:
    """The slices that `three_planes` shows."""
    order = AxisOrder.of(volume.affine)
    image, spacing = order.turn(volume.voxels), order.spacing(volume.affine)
    layers = [order.turn(layer) for layer in labels.layers]
    truth = [order.turn(layer) for layer in reference.layers] if reference else []
    is_picture, is_ct = volume.space == "picture", volume.modality == "CT" or volume.looks_like_ct()
    in_layers, in_truth = _box_around(layers), _box_around(truth)
    guide, found = (truth, in_truth) if in_truth else (layers, in_layers)
    bodies = body_outlines(reference if reference and in_truth else labels)
    shape = image.shape[1:]
    body = whole(shape)
    if is_ct and (tissue := box_above(image[0, ::2, ::4, ::4], BODY_THRESHOLD_HU)):
        body = tuple(slice(side.start * step, side.stop * step) for side, step in zip(tissue, (2, 4, 4), strict=True))
        # A mask outside the body is just what the viewer must not miss.
        body = grow(enclosing(body, in_layers, in_truth), [4] * 3, shape)
    panels = []
    for axis in range(1 if is_picture else 3):
        index = _richest(guide, found, axis, bodies) if found else shape[axis] // 2
        where = (*body[:axis], index, *body[axis + 1 :])
        # Rows run to the front or the head and columns to the right or the front: a reader expects the opposite.
        view: tuple = (..., *[slice(None, None, 1 if is_picture else -1)] * 2)
        planes = image[(slice(None), *where)][view]
        extent = np.multiply(planes.shape[1:], np.delete(spacing, axis))
        size = [max(1, round(length * _PANEL / extent.max())) for length in extent[::-1]]
        if is_picture and len(planes) == 3:
            backdrop: np.ndarray = np.moveaxis(planes, 0, -1).astype(np.uint8)
        else:
            backdrop = to_grey(planes[0], window or (_SOFT_TISSUE if is_ct else None))
        method = cv2.INTER_AREA if size[0] < backdrop.shape[1] else cv2.INTER_LINEAR
        backdrop = cv2.resize(np.ascontiguousarray(backdrop), size, interpolation=method)
        masks = [_enlarged(layer[where][view], size) for layer in layers]
        references = [_enlarged(layer[where][view], size) for layer in truth]
        panels.append(Panel(backdrop, np.stack(masks), references, _MARKERS[axis] if volume.space == "patient" else ""))
    return panels


def to_grey(plane: np.ndarray, window: Window) -> np.ndarray:
    """A slice as 8-bit RGB. With no window, nearly all of its range is shown."""
    low, high = window or np.percentile(plane.astype(np.float32), (0.5, 99.5))
    grey = ((plane.astype(np.float32) - low) * (255 / max(high - low, 1e-12))).clip(0, 255).astype(np.uint8)
    return np.repeat(grey[..., None], 3, axis=-1)


def outlined(
    backdrop: np.ndarray,
    mask: np.ndarray,
    colours: Callable[[int], Colour] = colour_of,
    untinted: Collection[int] = (),
) -> np.ndarray:
    """The backdrop with each structure of a label map, or of a stack of layers, outlined.

    A structure is also tinted, unless a smaller one overlaps it: tints on top of each other would hide the scan.
    """
    shapes = []
    for layer in mask.reshape(-1, *backdrop.shape[:2]):
        edges = _edges(layer)
        for value in np.unique(layer[layer > 0]).tolist():
            inside = layer == value
            shapes.append((value, inside, inside & edges))
    shapes.sort(key=lambda shape: np.count_nonzero(shape[1]))
    picture, covered = backdrop.copy(), np.zeros(backdrop.shape[:2], bool)
    for value, inside, _ in shapes:
        if value not in untinted and not covered[inside].any():
            picture[inside] = 0.7 * picture[inside] + 0.3 * np.array(colours(value))
        covered |= inside
    # Outlines that run together take turns, in dashes.
    dashes = np.indices(covered.shape).sum(axis=0) // _DASH_PIXELS
    crossings = np.zeros(covered.shape, int)
    for value, _, outline in shapes:
        crossings[outline] += 1
        own = outline.copy()
        own[outline] = dashes[outline] % crossings[outline] == 0
        picture[own] = colours(value)
    return picture


def body_outlines(labels: Structures) -> set[int]:
    """The values that are not tinted, as that would tint the whole patient."""
    types = {value: type_of(name, labels.traits.get(value, Traits()).type) for value, name in labels.names.items()}
    return {value for value, kind in types.items() if kind == "EXTERNAL"}


def _box_around(layers: Sequence[np.ndarray]) -> Box | None:
    boxes = [box for box in map(box_above, layers) if box]
    return enclosing(*boxes) if boxes else None


def _richest(layers: Sequence[np.ndarray], box: Box, axis: int, bodies: Collection[int]) -> int:
    """The slice that shows most of the most structures, judged on a coarse grid. A body outline hardly counts."""
    stacks = np.stack([_coarse(layer[box], axis) for layer in layers], axis=1)
    weights = np.ones(max([int(stacks.max()), *bodies]) + 1)
    weights[0], weights[list(bodies)] = 0, 1e-3
    scores = [np.sqrt(np.bincount(planes.ravel(), minlength=len(weights))) @ weights for planes in stacks]
    return box[axis].start + _stride(box[axis].stop - box[axis].start) * int(np.argmax(scores))


def _coarse(layer: np.ndarray, axis: int) -> np.ndarray:
    stack = np.moveaxis(layer, axis, 0)
    step = max(stack.shape[1:]) // 96 + 1
    return stack[:: _stride(len(stack)), ::step, ::step]


def _stride(slices: int) -> int:
    return slices // 48 + 1


def _enlarged(mask: np.ndarray, size: list[int]) -> np.ndarray:
    return cv2.resize(np.ascontiguousarray(mask), size, interpolation=cv2.INTER_NEAREST_EXACT)


def _edges(mask: np.ndarray) -> np.ndarray:
    mask, cross = np.ascontiguousarray(mask), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    return (mask > 0) & (cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, cross) > 0)


def _framed(picture: np.ndarray, markers: str) -> np.ndarray:
    panel = np.zeros((_PANEL, _PANEL + 4, 3), np.uint8)
    top, left = (_PANEL - picture.shape[0]) // 2, (_PANEL - picture.shape[1]) // 2 + 2
    panel[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    middle = _PANEL // 2
    for letter, place in zip(
        markers, ((5, middle + 5), (_PANEL - 11, middle + 5), (middle - 3, 14), (middle - 3, _PANEL - 4)), strict=False
    ):
        for colour, offset in (((0, 0, 0), 1), ((255, 220, 80), 0)):
            cv2.putText(
                panel,
                letter,
                (place[0] + offset, place[1] + offset),
                cv2.FONT_HERSHEY_SIMPLEX,
                0.45,
                colour,
                1,
                cv2.LINE_AA,
            )
    return panel
