"""Masks drawn over their scans: radiological orientation, side markers and true aspect."""

import cv2
import numpy as np

from slicewise_data.core.anatomy import colour_of
from slicewise_data.core.boxes import box_above, enclosing, grow, whole
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import BODY_THRESHOLD_HU, Volume

Window = tuple[float, float] | None

_PANEL = 240
_SOFT_TISSUE = (-160.0, 240.0)
# The sides at the left, right, top and bottom of an axial, a coronal and a sagittal panel.
_MARKERS = ("RLAP", "RLSI", "APSI")


def three_planes(
    volume: Volume, labels: Structures, window: Window = None, reference: Structures | None = None
) -> bytes:
    """A JPEG of the axial, coronal and sagittal slices richest in structures. `reference` is outlined in white."""
    order = AxisOrder.of(volume.affine)
    image, mask, spacing = order.turn(volume.voxels), order.turn(labels.voxels), order.spacing(volume.affine)
    truth = order.turn(reference.voxels) if reference else None
    is_picture, is_ct = volume.space == "picture", volume.modality == "CT" or volume.looks_like_ct()
    guide = truth if truth is not None and truth.any() else mask
    found = box_above(guide)
    body = whole(mask.shape)
    if is_ct and (tissue := box_above(image[0, ::2, ::4, ::4], BODY_THRESHOLD_HU)):
        body = tuple(slice(side.start * step, side.stop * step) for side, step in zip(tissue, (2, 4, 4), strict=True))
        # A mask outside the body is just what the viewer must not miss.
        body = grow(enclosing(body, found, None if guide is mask else box_above(mask)), [4] * 3, mask.shape)
    panels = []
    for axis in range(1 if is_picture else 3):
        index = _richest(guide[found], axis) + found[axis].start if found else mask.shape[axis] // 2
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
        panel = outlined(backdrop, _enlarged(mask[where][view], size))
        if truth is not None:
            panel[_edges(_enlarged(truth[where][view], size))] = 255
        panels.append(_framed(panel, _MARKERS[axis] if volume.space == "patient" else ""))
    return cv2.imencode(".jpg", np.hstack(panels)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 82])[1].tobytes()


def to_grey(plane: np.ndarray, window: Window) -> np.ndarray:
    low, high = window or np.percentile(plane.astype(np.float32), (0.5, 99.5))
    grey = ((plane.astype(np.float32) - low) * (255 / max(high - low, 1e-12))).clip(0, 255).astype(np.uint8)
    return np.repeat(grey[..., None], 3, axis=-1)


def outlined(backdrop: np.ndarray, mask: np.ndarray) -> np.ndarray:
    picture, edges = backdrop.copy(), _edges(mask)
    for value in np.unique(mask[mask > 0]).tolist():
        inside, colour = mask == value, np.array(colour_of(value))
        picture[inside] = 0.7 * picture[inside] + 0.3 * colour
        picture[inside & edges] = colour
    return picture


def _richest(mask: np.ndarray, axis: int) -> int:
    """The slice that shows most of the most structures, judged on a coarse grid."""
    stack = np.moveaxis(mask, axis, 0)
    stride, step = len(stack) // 48 + 1, max(stack.shape[1:]) // 96 + 1
    scores = [np.sqrt(np.bincount(plane.ravel())[1:]).sum() for plane in stack[::stride, ::step, ::step]]
    return stride * scores.index(max(scores))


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
