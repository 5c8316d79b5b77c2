"""Separating the frames of one series into stacks that are each one volume."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from slicewise_data.dicom.headers import SEPARATING_TAGS, Frame

_SAME_POSITION_MM = 0.02
_SAME_COSINES = 1e-3
# Times differ from slice to slice within one volume, so they order the frames at a position rather than name them.
_TIME_TAGS = ("NominalCardiacTriggerDelayTime", "TriggerTime", "AcquisitionTime")
_TAG_NAMES = list(SEPARATING_TAGS)
# A series with more orientations than this is a set of rotating views.
_MOST_ORIENTATIONS = 64


@dataclass(frozen=True)
class Stack:
    """Frames in order along their normal. `part` says how it differs from the other stacks of its series."""

    frames: tuple[Frame, ...]
    part: str = ""

    @property
    def repeats(self) -> int:
        """The most frames that share a position."""
        return max(map(len, _by_position(self.frames)))

    @property
    def positions(self) -> int:
        return len(_by_position(self.frames))


def normal_of(frame: Frame) -> np.ndarray:
    normal = np.cross(frame.orientation[:3], frame.orientation[3:])
    return normal / np.linalg.norm(normal)


def heights(frames: Sequence[Frame]) -> np.ndarray:
    return np.array([frame.position for frame in frames]) @ normal_of(frames[0])


def separate(frames: Sequence[Frame], modality: str) -> list[Stack]:
    """A stack that still has repeated positions could not be separated by any known tag."""
    # Of two copies the larger file is kept, in case the other was cut short.
    by_size = sorted(frames, key=lambda frame: frame.source.size)
    unique = {(frame.sop_uid or frame.source, frame.index, frame.position, frame.tags): frame for frame in by_size}
    groups = _by_geometry(sorted(unique.values(), key=lambda frame: (frame.position, frame.sop_uid, frame.index or 0)))
    several = sum(len(group) > 1 for group in groups) > 1
    stacks = []
    for number, group in enumerate(groups, start=1):
        ordered = tuple(group[index] for index in np.argsort(heights(group), kind="stable"))
        stacks += _split(Stack(ordered, f"geometry-{number}" if several else ""), modality)
    return stacks


def _by_geometry(frames: Sequence[Frame]) -> list[list[Frame]]:
    groups: list[list[Frame]] = []
    for frame in frames:
        group = next((group for group in groups[-_MOST_ORIENTATIONS:] if _same_geometry(group[0], frame)), None)
        if group is None:
            groups.append(group := [])
        group.append(frame)
    return groups


def _same_geometry(one: Frame, other: Frame) -> bool:
    measures = zip((*one.orientation, *one.pixel_spacing), (*other.orientation, *other.pixel_spacing), strict=True)
    return (one.matrix, one.frame_of_reference) == (other.matrix, other.frame_of_reference) and all(
        abs(a - b) < _SAME_COSINES for a, b in measures
    )


def _by_position(frames: Sequence[Frame]) -> list[Sequence[Frame]]:
    edges = [0, *(np.flatnonzero(np.diff(heights(frames)) > _SAME_POSITION_MM) + 1), len(frames)]
    return [frames[start:stop] for start, stop in pairwise(edges)]


def _split(stack: Stack, modality: str) -> list[Stack]:
    if stack.positions == 1:
        return [stack]
    repeats = stack.repeats
    for number, tag in enumerate(_TAG_NAMES):
        groups: dict[str, list[Frame]] = defaultdict(list)
        for frame in stack.frames:
            groups[frame.tags[number]].append(frame)
        if len(groups) > repeats > 1 and tag in _TIME_TAGS:
            groups = _by_time_rank(stack, number)
        if len(groups) < 2:
            continue
        prefix = f"{stack.part}_" if stack.part else ""
        parts = [Stack(tuple(group), f"{prefix}{tag}-{value}") for value, group in sorted(groups.items())]
        separates = len(parts) <= repeats and all(part.repeats < repeats for part in parts)
        if separates or (repeats == 1 and _are_interleaved_volumes(stack, parts, tag, modality)):
            return [piece for part in parts for piece in _split(part, modality)]
    return [stack]


def _by_time_rank(stack: Stack, number: int) -> dict[str, list[Frame]]:
    groups: dict[str, list[Frame]] = defaultdict(list)
    repeats = stack.repeats
    for frames in _by_position(stack.frames):
        try:
            times = {float(frame.tags[number]): frame for frame in frames}
        except ValueError:
            return {}
        if len(times) != repeats:
            return {}
        for rank, time in enumerate(sorted(times), start=1):
            groups[f"{rank:03d}"].append(times[time])
    return groups


def _are_interleaved_volumes(stack: Stack, parts: Sequence[Stack], tag: str, modality: str) -> bool:
    """Two scans of one region whose slices happen to fall between each other."""
    if tag in _TIME_TAGS or min(len(part.frames) for part in parts) < 3:
        return False
    levels = [heights(part.frames) for part in parts]
    if max(level[0] for level in levels) >= min(level[-1] for level in levels) or not all(map(_is_even, levels)):
        return False
    # MR may acquire one volume's odd and even slices in two passes.
    return not (modality == "MR" and "AcquisitionNumber" in tag and _is_even(heights(stack.frames)))


def _is_even(levels: np.ndarray) -> bool:
    steps = np.diff(levels)
    return bool(np.ptp(steps) < max(0.11, 0.05 * steps.mean()))
