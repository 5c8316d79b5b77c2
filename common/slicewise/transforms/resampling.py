"""Resampling one slice at a time, so that no full-size float volume is ever held.

Both grids always cover the same box edge to edge, so going there and back shifts nothing.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np

from slicewise_data.core.boxes import Box

type Taps = list[tuple[int, float]]
# One slice of one layer: the classes that it holds, each with its scores. 0 is the background.
type Scores = dict[int, np.ndarray]


def resize(plane: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Linear interpolation of a float32 plane, with averaging along an axis that shrinks a lot."""
    for_averaging = [new if new < 0.75 * old else old for old, new in zip(plane.shape, shape, strict=True)]
    for size, method in ((for_averaging, cv2.INTER_AREA), (shape, cv2.INTER_LINEAR)):
        if tuple(size) != plane.shape:
            plane = cv2.resize(plane, (size[1], size[0]), interpolation=method)
    return plane


def slice_taps(old: int, new: int) -> list[Taps]:
    """For each new slice, the old slices that make it up and their weights, by the same rule as `resize`."""
    scale = old / new
    taps = []
    for index in range(new):
        if new < 0.75 * old:
            start, stop = index * scale, (index + 1) * scale
        else:
            start = min(max((index + 0.5) * scale - 0.5, 0), old - 1)
            stop = start + 1
        overlaps = ((source, min(stop, source + 1) - max(start, source)) for source in range(int(start), int(stop) + 1))
        taps.append([(source, share / (stop - start)) for source, share in overlaps if share > 1e-6])
    return taps


def weighted_slices(slices: Iterable, old: int, new: int) -> Iterator[list[tuple]]:
    """Walk a stream of `old` slices once, yielding the (slice, weight) pairs of each of `new` slices."""
    stream, held, next_index = iter(slices), dict[int, object](), 0
    for taps in slice_taps(old, new):
        while next_index <= taps[-1][0]:
            held[next_index] = next(stream)
            next_index += 1
        held = {index: item for index, item in held.items() if index >= taps[0][0]}
        yield [(held[index], weight) for index, weight in taps]


def blend(parts: Sequence[tuple[np.ndarray, float]]) -> np.ndarray:
    """The weighted sum of slices."""
    (first, weight), *others = parts
    total = first * np.float32(weight) if others or weight < 1 - 1e-5 else first
    for plane, weight in others:
        total = cv2.scaleAdd(plane, weight, total)
    return total


def resample_classes(scores: Iterable[Sequence[Scores]], count: int, targets: Sequence[np.ndarray]) -> None:
    """Fill each layer's zeroed (z, y, x) target with the best class after interpolating the scores.

    Each of the `count` slices has scores for every layer.
    """
    for index, parts in enumerate(weighted_slices(scores, count, len(targets[0]))):
        for layer, target in enumerate(targets):
            _fill_with_best(target[index], [(found[layer], weight) for found, weight in parts])


def _fill_with_best(plane: np.ndarray, parts: Sequence[tuple[Scores, float]]) -> None:
    """A class can only win next to a pixel where it leads the background, so only there is it compared.

    Boundaries stay smooth, and many classes cost little.
    """
    classes = sorted({number for found, _ in parts for number in found} - {0})
    if not classes:
        return
    shape = plane.shape
    background, best, winner = _blended(parts, 0), np.zeros(shape, np.float32), np.zeros(shape, np.uint8)
    for number in classes:
        lead = _blended(parts, number) - background
        if window := _reach(lead > 0, shape):
            lead = resize(lead, shape)[window]
            # Classes come in rising order, so a maximum does the work of a masked assignment, which is slower.
            np.maximum(winner[window], (lead > best[window]) * np.uint8(number), out=winner[window])
            np.maximum(best[window], lead, out=best[window])
    if window := _reach(winner > 0, shape):
        plane[window] = winner[window]


def _blended(parts: Sequence[tuple[Scores, float]], number: int) -> np.ndarray:
    held = [(found[number], weight) for found, weight in parts if number in found]
    return blend(held) if held else np.zeros((), np.float32)


def _reach(mask: np.ndarray, shape: Sequence[int]) -> Box | None:
    """The part of a plane resized to `shape` that the pixels of `mask` contribute to."""
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
    sides = zip((top, left), (height, width), np.divide(shape, mask.shape), strict=True)
    box = tuple(
        slice(max(int((start - 1) * zoom), 0), math.ceil((start + size + 1) * zoom)) for start, size, zoom in sides
    )
    return box if width else None
