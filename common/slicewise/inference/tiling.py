"""Where the tiles of a slice lie, and how they are blended."""

import functools
import math
from collections.abc import Sequence

import numpy as np

# A tile along one axis: where it starts, and its weight at each pixel.
type Span = tuple[int, np.ndarray]

_LEAST_OVERLAP = 0.125
_CORE_WEIGHT = 0.3


def tile_starts(extent: slice, size: int, limit: int) -> list[int]:
    """The fewest evenly spread tiles that cover `extent`, inside 0..`limit` where they fit and centred where not."""
    length = extent.stop - extent.start
    if length <= size:
        centred = extent.start - (size - length) // 2
        return [min(max(centred, 0), limit - size) if size <= limit else (limit - size) // 2]
    count = math.ceil((length - size) / (size * (1 - _LEAST_OVERLAP))) + 1
    return np.linspace(extent.start, extent.stop - size, count).round().astype(int).tolist()


def blending_weights(starts: Sequence[int], size: int) -> list[np.ndarray]:
    """Per tile, weights that favour its centre and sum to one over the tiles at every position."""
    bell = np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / (size / 5)) ** 2)
    total = np.zeros(starts[-1] - starts[0] + size)
    for start in starts:
        total[start - starts[0] :][:size] += bell
    return [(bell / total[start - starts[0] :][:size]).astype(np.float32) for start in starts]


@functools.lru_cache(maxsize=1024)
def spans(extent: slice, size: int, limit: int) -> list[Span]:
    """The tiles of `tile_starts`, with their weights."""
    starts = tile_starts(extent, size, limit)
    return list(zip(starts, blending_weights(starts, size), strict=True))


def tiles_over(wanted: np.ndarray, size: Sequence[int]) -> list[tuple[Span, Span]]:
    """The row and column of each tile that a slice's `wanted` pixels need. They lie in rows, or in fewer columns."""
    in_columns = [(row, column) for column, row in _in_rows(wanted.T, size[1], size[0])]
    return min(_in_rows(wanted, size[0], size[1]), in_columns, key=len)


def _in_rows(wanted: np.ndarray, height: int, width: int) -> list[tuple[Span, Span]]:
    tiles = []
    for row in _spans_over(wanted.any(axis=1), height):
        band = wanted[_core(row)].any(axis=0)
        tiles += [(row, column) for column in _spans_over(band, width) if band[_core(column)].any()]
    return tiles


def _spans_over(wanted: np.ndarray, size: int) -> list[Span]:
    found = np.flatnonzero(wanted)
    return spans(slice(found[0], found[-1] + 1), size, len(wanted)) if len(found) else []


def _core(span: Span) -> slice:
    """Where a tile counts for more than its neighbours do."""
    start, weights = span
    held = start + np.flatnonzero(weights >= min(_CORE_WEIGHT, weights.max()))
    return slice(max(held[0], 0), held[-1] + 1)
