"""From scribbles to labels that a network can learn from: each stroke grows for as far as the image bears it out."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import laplacian as graph_laplacian
from scipy.sparse.linalg import splu

from slicewise.transforms.grid import IGNORED
from slicewise_data.core.boxes import box_above, grow, label_boxes
from slicewise_data.core.drawing import gaps_around, slices_of

# A pixel takes a class if a random walk from it reaches that class's strokes first with this probability.
# Background surrounds a structure, and so catches more walks than is its due.
_SURE_STRUCTURE, _SURE_BACKGROUND = 0.55, 0.8
# How firmly an edge stops the walk, against the slice's typical difference between neighbours.
_EDGE_WEIGHT = 5.0
_WEAKEST_LINK = 1e-5
_BLUR_PIXELS = 0.5
_LEAST_REACH_PIXELS = 6


def grown(image: np.ndarray, strokes: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """The (z, y, x) class map `strokes`, grown slice by slice in a (z, y, x, channels) image.

    What is far from every structure's strokes becomes background. What stays in doubt stays `IGNORED`.
    """
    classes = with_far_background(strokes, spacing)
    axis = _drawing_axis(strokes)
    for pixels, plane in zip(np.moveaxis(image, axis, 0), np.moveaxis(classes, axis, 0), strict=True):
        is_open = plane == IGNORED
        if not (in_structures := ~is_open & (plane > 0)).any():
            continue
        # No walk is needed where background strokes bar every way to a structure.
        is_reached = ndimage.binary_propagation(in_structures, mask=plane > 0)
        plane[~is_reached] = 0
        if found := box_above((is_open & is_reached)[None]):
            box = grow(found[1:], [1, 1], plane.shape)
            plane[box] = _walked(pixels[box].astype(np.float32), plane[box])
    return np.where(_may_hide_a_structure(strokes, spacing, axis) & (classes == 0), strokes, classes)


def with_far_background(strokes: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """A copy of `strokes` in which all that no structure can reach is background."""
    axis = _drawing_axis(strokes)
    reaches, in_plane = _reaches(strokes, spacing, axis), np.delete(spacing, axis)
    is_near = _may_hide_a_structure(strokes, spacing, axis)
    for plane, near in zip(np.moveaxis(strokes, axis, 0), np.moveaxis(is_near, axis, 0), strict=True):
        for number, reach in reaches.items():
            if (own := plane == number).any():
                near |= _distances(own, in_plane) <= reach
    return np.where(~is_near & (strokes == IGNORED), np.uint8(0), strokes)


def _distances(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Never too long: where pixels are not square, they count by their shorter side."""
    return cv2.distanceTransform(np.ascontiguousarray(~mask).view(np.uint8), cv2.DIST_L2, 5) * spacing.min()


def _drawing_axis(strokes: np.ndarray) -> int:
    """Strokes run on within their slice, and seldom into the next. That is the axial one unless they show otherwise."""
    continued = []
    for axis in range(3):
        planes = np.moveaxis(strokes, axis, 0)
        continued.append(np.count_nonzero((planes[1:] == planes[:-1]) & (planes[1:] != IGNORED)))
    return int(np.argmin(continued)) if min(continued) < continued[0] / 2 else 0


def _structures(strokes: np.ndarray) -> dict[int, tuple[slice, ...]]:
    return label_boxes(np.where(strokes == IGNORED, np.uint8(0), strokes))


def _reaches(strokes: np.ndarray, spacing: Sequence[float], axis: int) -> dict[int, float]:
    """How far each structure may lie from its strokes within a slice: as far as they are long, in mm."""
    in_plane, reaches = np.delete(spacing, axis), {}
    for number, box in _structures(strokes).items():
        planes = np.moveaxis(strokes[box] == number, axis, 0)
        lengths = [np.hypot(*(np.ptp(np.argwhere(plane), axis=0) + 1) * in_plane) for plane in planes if plane.any()]
        reaches[number] = float(np.max(lengths))
    # A dab in a round structure says little of its size, so the others lend it theirs.
    least = max(np.median(list(reaches.values()) or [0]), _LEAST_REACH_PIXELS * in_plane.max())
    return {number: max(reach, float(least)) for number, reach in reaches.items()}


def _may_hide_a_structure(strokes: np.ndarray, spacing: Sequence[float], axis: int) -> np.ndarray:
    """The voxels around each structure, on the slices that were passed over when it was scribbled."""
    hidden, reaches = np.zeros(strokes.shape, bool), _reaches(strokes, spacing, axis)
    is_blank = np.ones(strokes.shape[axis], bool)
    is_blank[slices_of(strokes != IGNORED, axis)] = False
    for number, box in _structures(strokes).items():
        margins = np.ceil(reaches[number] / np.array(spacing)).astype(int)
        drawn = box[axis].start + slices_of(strokes[box] == number, axis)
        step = int(np.diff(drawn).max()) if len(drawn) > 1 else 2 * margins[axis]
        undrawn = gaps_around(drawn, axis, step, len(is_blank)).undrawn
        # Nobody has looked at a slice without any stroke, so the structure may well go on there.
        undrawn |= is_blank & gaps_around(drawn, axis, 2 * margins[axis], len(is_blank)).undrawn
        around = list(grow(box, margins.tolist(), strokes.shape))
        around[axis] = undrawn  # type: ignore[call-overload]
        hidden[tuple(around)] = True
    return hidden


def _walked(pixels: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Grady's random walker (2006) on one slice."""
    flat = seeds.ravel()
    is_open, numbers = flat == IGNORED, np.unique(flat[flat != IGNORED])
    if len(numbers) < 2:
        return seeds
    laplacian = _laplacian(pixels)[is_open]
    arrivals = -laplacian[:, ~is_open] @ (flat[~is_open, None] == numbers).astype(float)
    chances = splu(laplacian[:, is_open].tocsc(), permc_spec="MMD_AT_PLUS_A").solve(arrivals)
    result, likeliest = flat.copy(), numbers[chances.argmax(axis=1)]
    is_sure = chances.max(axis=1) >= np.where(likeliest, _SURE_STRUCTURE, _SURE_BACKGROUND)
    result[is_open] = np.where(is_sure, likeliest, IGNORED)
    return result.reshape(seeds.shape)


def _laplacian(pixels: np.ndarray) -> sparse.csr_array:
    """Of the graph that links each pixel to its four neighbours, the more weakly the more they differ."""
    smooth = cv2.GaussianBlur(pixels, (0, 0), _BLUR_PIXELS).reshape(-1, pixels.shape[-1])
    index = np.arange(len(smooth)).reshape(pixels.shape[:2])
    one = np.concatenate([index[1:].ravel(), index[:, 1:].ravel()])
    other = np.concatenate([index[:-1].ravel(), index[:, :-1].ravel()])
    differences = np.linalg.norm(smooth[one] - smooth[other], axis=1)
    weights = np.exp(-_EDGE_WEIGHT * differences / max(differences.mean(), 1e-6)) + _WEAKEST_LINK
    links = sparse.coo_array((weights.astype(float), (one, other)), (len(smooth),) * 2)
    return graph_laplacian(links + links.T).tocsr()
