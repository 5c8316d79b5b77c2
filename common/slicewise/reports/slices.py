"""What the viewer scrolls through: a scan's slices around its structures, packed for a browser."""

import base64
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from isal import isal_zlib

from slicewise.reports.pages import data_url
from slicewise.reports.scene import Scene, resized
from slicewise_data.core.boxes import Box, box_shape, enclosing, grow
from slicewise_data.core.orientation import thick_axis

# The viewer's data, as JSON. viewer.js reads it.
Slices = dict[str, Any]

_MOST_SLICES = 80
# In pixels a side. Outlines stay finer than the greys, as they take little room and must not lose a small structure.
_LARGEST_GREYS, _LARGEST_OUTLINES = 320, 640
_MARGIN_MM = 20
# Below this many pixels a side, the viewer enlarges a slice so much that JPEG's blocks would show.
_SMALL = 160


def slices_of(scene: Scene) -> Slices:
    """The slices through the structures in the plane of acquisition, and one whole slice of each other plane."""
    is_picture = scene.space == "picture"
    axis = 0 if is_picture else thick_axis(scene.spacing) or 0
    box = scene.body
    if scene.boxes and not is_picture:
        box = grow(enclosing(*scene.boxes), np.ceil(_MARGIN_MM / scene.spacing).clip(2).tolist(), scene.shape)
    first = scene.richest(axis)
    # Where slices must be left out, each structure still has its middle one.
    middles = [(own[axis].start + own[axis].stop - 1) // 2 for own in scene.boxes]
    spread = np.linspace(box[axis].start, box[axis].stop - 1, _MOST_SLICES).round().astype(int).tolist()
    indices = sorted({first, *middles, *spread})
    others = [] if is_picture else [other for other in range(3) if other != axis]
    return {
        "stack": _view(scene, box, axis, indices),
        "guides": [_guide(scene, other, axis, indices) for other in others],
        "numbers": [index + 1 for index in indices],
        "count": scene.shape[axis],
        "first": indices.index(first),
    }


def named(slices: Slices, names: Mapping[int, str], reference_names: Mapping[int, str] | None = None) -> Slices:
    """With the structure's name for each value. Values without a name are not drawn."""
    return slices | {"names": dict(names), "referenceNames": dict(reference_names or {})}


def as_script(slices: Slices) -> bytes:
    """A file for a page to load when it is needed. From a folder, browsers load scripts but refuse to fetch data."""
    return f"document.currentScript.slices = {json.dumps(slices)};\n".encode()


def _guide(scene: Scene, axis: int, stack_axis: int, indices: Sequence[int]) -> Slices:
    """A slice across the stack, and where each slice of the stack crosses it, as a share of its height or width."""
    side = scene.body[stack_axis]
    crossings = [round(1 - (index + 0.5 - side.start) / (side.stop - side.start), 4) for index in indices]
    is_across = stack_axis == min({0, 1, 2} - {axis})
    return _view(scene, scene.body, axis, [scene.richest(axis)]) | {"crossings": crossings, "isAcross": is_across}


def _view(scene: Scene, box: Box, axis: int, indices: Collection[int]) -> Slices:
    """Slices one below the other: their greys as one JPEG, and each layer's values as deflated 16-bit numbers."""
    shape = np.delete(box_shape(box), axis)[::-1]
    grey_size, outline_size = (np.minimum(shape, most).tolist() for most in (_LARGEST_GREYS, _LARGEST_OUTLINES))
    greys = np.concatenate([resized(scene.backdrop(box, axis, index), grey_size) for index in indices])
    quality = 95 if max(grey_size) < _SMALL else 75
    _, jpeg = cv2.imencode(".jpg", greys[..., ::-1] if greys.ndim == 3 else greys, [cv2.IMWRITE_JPEG_QUALITY, quality])

    def packed(layer: np.ndarray) -> str:
        deflater, parts = isal_zlib.compressobj(1), []
        for index in indices:
            plane = scene.cut(layer, box, axis, index).astype("<u2", order="C")
            parts.append(deflater.compress(resized(plane, outline_size, is_mask=True).tobytes()))
        return base64.b64encode(b"".join([*parts, deflater.flush()])).decode()

    width, height = shape * np.delete(scene.spacing, axis)[::-1]
    return {
        "greys": data_url(jpeg.tobytes()),
        "greySize": grey_size,
        "layers": [packed(layer) for layer in scene.layers],
        "references": [packed(layer) for layer in scene.references],
        "size": outline_size,
        "aspect": float(width / height),
        "markers": scene.markers(axis),
    }
