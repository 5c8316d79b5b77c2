"""Turning the staircase around some pixels into a smooth line that still holds just those pixels.

Each edge of the staircase lies between the centre of a pixel inside and that of a pixel outside. The line has one
point for each edge, which may only slide between those two centres, so no centre ever changes sides.
"""

import numpy as np

# In pixels: how far a point may slide from its edge, and how far the line may move when points are dropped.
# Together they keep the line clear of every centre, so readers that round differently agree.
_FARTHEST_SLIDE, _TOLERANCE = 0.35, 0.04
_ROUNDS = 3
_OFFSETS = np.arange(-6, 7)
_BELL = np.exp(-0.5 * (_OFFSETS / 2.2) ** 2) / np.exp(-0.5 * (_OFFSETS / 2.2) ** 2).sum()


def smoothed(staircases: list[np.ndarray], shape: tuple[int, ...]) -> list[np.ndarray]:
    """A smooth ring of the same area for each ring of pixel corners, as (column, row) in an image of this shape.

    The corners follow each other in steps of one pixel, with the inside on the left as the image is shown.
    """
    import cv2

    # All rings are worked on at once, and points are complex numbers: column + row * 1j.
    lengths = np.array([len(ring) for ring in staircases])
    starts, ring_of = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(lengths)), lengths)
    places = np.arange(lengths.sum()) - starts[ring_of]
    around = starts[ring_of, None] + (places[:, None] + _OFFSETS) % lengths[ring_of, None]
    before, after = around[:, len(_OFFSETS) // 2 - 1], around[:, len(_OFFSETS) // 2 + 1]

    def areas(points: np.ndarray) -> np.ndarray:
        return np.add.reduceat((points * points[after].conj()).imag, starts) / 2

    corners = np.concatenate(staircases) @ np.array([1, 1j])
    middles, outwards = (corners + corners[after]) / 2, (corners[after] - corners) * 1j
    # Where the image cuts a structure off, the line stays on the image's edge.
    is_inner = (np.minimum(middles.real, middles.imag) > -0.5) & (middles.real < shape[1] - 0.5)
    reach = _FARTHEST_SLIDE * (is_inner & (middles.imag < shape[0] - 0.5))
    slides, true_areas = np.zeros(len(corners)), areas(corners)
    for _ in range(_ROUNDS):
        points = middles + slides * outwards
        mean = points[around] @ _BELL
        normals = np.exp(1j * np.angle((mean[after] - mean[before]) * 1j))
        bumps = ((mean - points) * normals.conj()).real
        # What the neighbours share is the curve of the outline, and taking that out would shrink it.
        bumps -= bumps[around] @ _BELL
        slides = (slides + bumps / np.maximum((outwards * normals.conj()).real, 0.5)).clip(-reach, reach)

        points = middles + slides * outwards
        gains = ((points[after] - points[before]) * 0.5j * outwards.conj()).real
        growth = (true_areas - areas(points)) / np.maximum(np.add.reduceat(gains, starts), 1)
        slides = (slides + growth[ring_of]).clip(-reach, reach)
    points = middles + slides * outwards
    rings = np.split(np.column_stack([points.real, points.imag]).astype(np.float32), starts[1:])
    return [cv2.approxPolyDP(ring, _TOLERANCE, closed=True)[:, 0].astype(float) for ring in rings]
