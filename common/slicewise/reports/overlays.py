"""Masks drawn over their scans: radiological orientation, side markers and true aspect."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from slicewise.reports.scene import Scene, Window, body_outlines, resized, windowed
from slicewise_data.core.anatomy import Colour, colour_of
from slicewise_data.core.boxes import relabel
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume

_PANEL = 240
_DASH_PIXELS = 4


@dataclass(frozen=True)
class Panel:
    """One slice at the size at which it is shown. It is small, so it can wait until its colours are known."""

    backdrop: np.ndarray
    # (layers, rows, columns).
    masks: np.ndarray
    markers: str

    def renumbered(self, mapping: Mapping[int, int]) -> Self:
        """With new values. Those that `mapping` lacks are not drawn."""
        return replace(self, masks=relabel(self.masks, dict(mapping)))


def three_planes(volume: Volume, labels: Structures) -> bytes:
    """A JPEG of the axial, coronal and sagittal slices richest in structures."""
    return painted(panels_of(Scene(volume, labels)), labels.colour_of, body_outlines(labels))


def painted(panels: Sequence[Panel], colours: Callable[[int], Colour], untinted: Collection[int]) -> bytes:
    """The panels side by side, as a JPEG."""
    pictures = [_framed(outlined(panel.backdrop, panel.masks, colours, untinted), panel.markers) for panel in panels]
    return cv2.imencode(".jpg", np.hstack(pictures)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 82])[1].tobytes()


def panels_of(scene: Scene) -> list[Panel]:
    """The slices that `three_planes` shows."""
    panels = []
    for axis in range(1 if scene.space == "picture" else 3):
        where = (scene.body, axis, scene.richest(axis))
        backdrop = scene.backdrop(*where)
        extent = np.multiply(backdrop.shape[:2], np.delete(scene.spacing, axis))
        size = [max(1, round(length * _PANEL / extent.max())) for length in extent[::-1]]
        masks = [resized(scene.cut(layer, *where), size, is_mask=True) for layer in scene.layers]
        panels.append(Panel(_as_rgb(resized(backdrop, size)), np.stack(masks), scene.markers(axis)))
    return panels


def to_grey(plane: np.ndarray, window: Window) -> np.ndarray:
    """A slice as 8-bit RGB. With no window, nearly all of its range is shown."""
    return _as_rgb(windowed(plane, window))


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
    # A dark rim lets a pale outline show on bone.
    outlines = np.zeros(covered.shape, np.uint8)
    for _, _, outline in shapes:
        outlines |= outline
    picture[cv2.dilate(outlines, np.ones((3, 3), np.uint8)) > 0] //= 2
    # Outlines that run together take turns, in dashes.
    dashes = np.indices(covered.shape).sum(axis=0) // _DASH_PIXELS
    crossings = np.zeros(covered.shape, int)
    for value, _, outline in shapes:
        crossings[outline] += 1
        own = outline.copy()
        own[outline] = dashes[outline] % crossings[outline] == 0
        picture[own] = colours(value)
    return picture


def _as_rgb(picture: np.ndarray) -> np.ndarray:
    return picture if picture.ndim == 3 else np.repeat(picture[..., None], 3, axis=-1)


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
