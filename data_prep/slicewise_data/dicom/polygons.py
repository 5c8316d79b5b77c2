"""Between masks and polygons. Points are (column, row), and pixel centres lie at whole numbers."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from slicewise_data.dicom.smoothing import smoothed

# In pixels. Contours are often stored to 0.01 mm, which moves them off a pixel's centre by less than this.
_ON_PATH = 0.02
# A cut that ran through pixel centres would lose them in some readers.
_BESIDE_CENTRES = 0.01
_SLICES_AT_ONCE = 16


def outlines(mask: np.ndarray, most_points: int) -> Iterator[np.ndarray]:
    """One smooth polygon per island, which holds the centres of just its pixels and has their area.

    Holes are joined to the outline by a cut of no width. Unlike nested contours, which some readers fill,
    this keyhole form means the same to all. A mask that needs a polygon of over `most_points` is cut in two.
    """
    return iter(next(outlines_of_slices([mask], most_points)))


def outlines_of_slices(masks: Iterable[np.ndarray], most_points: int) -> Iterator[list[np.ndarray]]:
    """The `outlines` of each of several masks of one shape. Smoothing them together is several times quicker."""
    for group in itertools.batched(masks, _SLICES_AT_ONCE, strict=False):
        traces = [_traced(mask) for mask in group]
        staircases = [ring for rings, _ in traces for ring in rings]
        smooth = iter(smoothed(staircases, group[0].shape) if staircases else ())
        for mask, (_, parents) in zip(group, traces, strict=True):
            yield list(_joined(mask, [next(smooth) for _ in parents], parents, most_points))


def _traced(mask: np.ndarray) -> tuple[list[np.ndarray], list[int]]:
    """The rings of pixel corners, and for each the number of the ring in which it is a hole, or -1."""
    import cv2

    pixels = np.ascontiguousarray(mask).view(np.uint8)
    left, top, width, height = cv2.boundingRect(pixels)
    if not width:
        return [], []
    # OpenCV traces through pixel centres. At twice the size, each of those is nearest to one corner of a pixel.
    doubled = cv2.resize(
        pixels[top : top + height, left : left + width], None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST
    )
    traced, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    first_corner = np.array([left - 0.5, top - 0.5])
    return [_without_repeats((ring[:, 0] + 1) // 2) + first_corner for ring in traced], hierarchy[0, :, 3].tolist()


def _joined(mask: np.ndarray, rings: list[np.ndarray], parents: list[int], most_points: int) -> Iterator[np.ndarray]:
    """Each island's ring with its holes, or the outlines of the mask's halves if one would be too long."""
    import cv2

    islands: dict[int, list[np.ndarray]] = {number: [] for number, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            islands[parent].append(ring)
    # Joining a hole takes three more points.
    lengths = [len(rings[number]) + sum(len(hole) + 3 for hole in holes) for number, holes in islands.items()]
    if max(lengths, default=0) > most_points:
        pixels = np.ascontiguousarray(mask).view(np.uint8)
        left, top, width, height = cv2.boundingRect(pixels)
        across = height >= width
        first, second = np.split(pixels, [top + height // 2 if across else left + width // 2], axis=0 if across else 1)
        offset = (0, first.shape[0]) if across else (first.shape[1], 0)
        yield from outlines(first, most_points)
        yield from (polygon + offset for polygon in outlines(second, most_points))
        return
    for number, holes in islands.items():
        polygon = rings[number]
        for hole in sorted(holes, key=lambda hole: hole[:, 1].min()):
            polygon = _with_hole(polygon, hole)
        yield _without_repeats(polygon)


def filled(polygons: Iterable[np.ndarray], shape: tuple[int, int], is_xor: bool = False) -> np.ndarray:
    """The pixels whose centres lie inside, or on a path (PS3.3 C.8.8.6.3).

    A polygon within another is a hole. Ones that merely overlap unite, unless they combine by XOR.
    """
    mask, polygons = np.zeros(shape, bool), list(polygons)
    if not is_xor:
        polygons = list({polygon.tobytes(): polygon for polygon in polygons}.values())
    for box, inside in sorted((_inside(polygon, shape) for polygon in polygons), key=lambda part: -part[1].sum()):
        region = mask[box]
        region[inside] = ~region[inside] if is_xor else not region[inside].all()
    if polygons:
        start = np.concatenate(polygons)
        end = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
        is_steep = np.abs(end - start).argmax(axis=1) == 1
        _mark_centres(mask, start[is_steep], end[is_steep])
        _mark_centres(mask.T, start[~is_steep, ::-1], end[~is_steep, ::-1])
    return mask


def _mark_centres(mask: np.ndarray, start: np.ndarray, end: np.ndarray) -> None:
    """Set the pixels whose centres lie on these edges, which run along the columns more than along the rows."""
    low, high = np.sort([start[:, 1], end[:, 1]], axis=0)
    first, stop = np.array([np.ceil(low - _ON_PATH), np.floor(high + _ON_PATH) + 1]).clip(0, len(mask)).astype(int)
    edges, rows = _rows_of_edges(first, stop)
    start, run = start[edges], (end - start)[edges]
    slope = np.divide(run[:, 0], run[:, 1], out=np.zeros(len(run)), where=run[:, 1] != 0)
    exact = start[:, 0] + (rows - start[:, 1]) * slope
    columns = np.rint(exact)
    hit = (np.abs(exact - columns) <= _ON_PATH) & (columns >= 0) & (columns < mask.shape[1])
    mask[rows[hit], columns[hit].astype(int)] = True


def _rows_of_edges(first: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each edge's number with each row from its `first` up to its `stop`."""
    edges = np.repeat(np.arange(len(first)), stop - first)
    return edges, first[edges] + np.arange(len(edges)) - np.searchsorted(edges, edges)


def _inside(polygon: np.ndarray, shape: tuple[int, int]) -> tuple[tuple[slice, slice], np.ndarray]:
    """Even-odd filling: each edge toggles all that lies to its right, in the rows that it crosses."""
    limits = np.array(shape[::-1])
    low, high = (np.ceil(bound).clip(0, limits).astype(int) for bound in (polygon.min(axis=0), polygon.max(axis=0)))
    start, end = polygon, np.roll(polygon, -1, axis=0)
    first, last = np.sort(np.ceil([start[:, 1], end[:, 1]]).clip(low[1], high[1]).astype(int), axis=0)
    edges, rows = _rows_of_edges(first, last)
    start, run = start[edges], (end - start)[edges]
    columns = np.ceil(start[:, 0] + (rows - start[:, 1]) * run[:, 0] / run[:, 1]).clip(low[0], high[0]).astype(int)
    toggles = np.zeros((high[1] - low[1], high[0] - low[0] + 1), bool)
    np.logical_xor.at(toggles, (rows - low[1], columns - low[0]), True)
    return (slice(low[1], high[1]), slice(low[0], high[0])), np.logical_xor.accumulate(toggles, axis=1)[:, :-1]


def _with_hole(polygon: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Cut straight up from the hole's top point to the nearest edge."""
    hole = np.roll(hole, -hole[:, 1].argmin(), axis=0)
    hole[0, 0] += _BESIDE_CENTRES
    (column, row), runs = hole[0], np.roll(polygon, -1, axis=0) - polygon
    is_left = polygon[:, 0] <= column
    edges = np.flatnonzero(is_left != np.roll(is_left, -1))
    rows = polygon[edges, 1] + (column - polygon[edges, 0]) * runs[edges, 1] / runs[edges, 0]
    nearest = np.where(rows < row, rows, -np.inf).argmax()
    edge, joint = edges[nearest], [[column, rows[nearest]]]
    return np.concatenate([polygon[: edge + 1], joint, hole, hole[:1], joint, polygon[edge + 1 :]])


def _without_repeats(ring: np.ndarray) -> np.ndarray:
    return ring[(ring != np.concatenate([ring[-1:], ring[:-1]])).any(axis=1)]
