"""Partial labels derived from whole ones, for the tests and the benchmark. Slices lie along the last axis."""

import numpy as np
from scipy import ndimage


def every_few_slices(labels, step=5, first=0):
    """The label map with only every `step`th slice drawn."""
    sparse = np.zeros_like(labels)
    sparse[..., first::step] = labels[..., first::step]
    return sparse


def scribbled(labels, ignore, margin=12):
    """One stroke along the middle of each piece in each slice, and one of background at `margin` pixels around them."""
    strokes = np.full_like(labels, ignore)
    for plane, drawn in zip(labels.T, strokes.T, strict=True):
        if not plane.any():
            drawn[len(drawn) // 2, len(drawn.T) // 4 : -len(drawn.T) // 4] = 0
            continue
        drawn[np.rint(ndimage.distance_transform_edt(plane == 0)) == margin] = 0
        for value in np.unique(plane[plane > 0]):
            pieces, count = ndimage.label(plane == value)
            for piece in range(1, count + 1):
                drawn[_middle_line(pieces == piece)] = value
    return strokes


def _middle_line(piece):
    """The deepest pixel of each row or column along the piece's length, short of its ends."""
    is_upright = piece.any(axis=1).sum() >= piece.any(axis=0).sum()
    depth = ndimage.distance_transform_edt(piece if is_upright else piece.T)
    line = np.zeros(depth.shape, bool)
    rows = np.flatnonzero(depth.max(axis=1) >= 0.4 * depth.max())
    line[rows, depth[rows].argmax(axis=1)] = True
    return line if is_upright else line.T
