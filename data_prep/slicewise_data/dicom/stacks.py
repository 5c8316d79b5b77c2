"""Separating the frames of one series into stacks that are each one volume."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from slicewise_data.dicom.headers import Frame
from slicewise_data.dicom.separating import SEPARATING_TAGS, TEXT_TAGS, TIME_TAGS

_SAME_POSITION_MM = 0.02
_SAME_COSINES = 1e-3
_IN_LINE_MM = 0.5
_PASS_TAGS = ("AcquisitionNumber", "FrameAcquisitionNumber")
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
        """The number of different positions."""
        return len(_by_position(self.frames))

    @property
    def is_even(self) -> bool:
        """Whether the frames follow each other at equal steps."""
        return self.repeats == 1 and _is_even(heights(self.frames))


def normal_of(frame: Frame) -> np.ndarray:
    """The unit vector across a slice, in LPS."""
    return np.array(_normal(frame.orientation))


@functools.lru_cache(maxsize=64)
def _normal(orientation: tuple[float, ...]) -> tuple[float, ...]:
    normal = np.cross(orientation[:3], orientation[3:])
    return tuple(normal / np.linalg.norm(normal))


def heights(frames: Sequence[Frame]) -> np.ndarray:
    """Each frame's position along the first one's normal, in mm."""
    return np.array([frame.position for frame in frames]) @ normal_of(frames[0])


def separate(frames: Sequence[Frame], modality: str) -> list[Stack]:
    """A stack that still has repeated positions could not be separated by any known tag."""
    unique = sorted(_without_copies(frames), key=lambda frame: (frame.position, frame.sop_uid, frame.index or 0))
    groups = [group for alike in _by_geometry(unique) for group in _by_frame_of_reference(_in_order(alike))]
    groups.sort(key=lambda group: min((frame.position, frame.sop_uid, frame.index or 0) for frame in group))
    several = sum(len(group) > 1 for group in groups) > 1
    stacks = []
    for number, group in enumerate(groups, start=1):
        stacks += _split(Stack(group, f"geometry-{number}" if several else ""), modality)
    return stacks


def are_in_line(frames: Sequence[Frame]) -> bool:
    """Whether the frames' corners lie on one straight line, as those of one scan do even under gantry tilt."""
    offsets = np.array([frame.position for frame in frames])
    offsets -= offsets.mean(axis=0)
    direction = np.linalg.svd(offsets, full_matrices=False).Vh[0]
    return bool(np.abs(offsets - np.outer(offsets @ direction, direction)).max() < _IN_LINE_MM)


def _in_order(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    return tuple(frames[index] for index in np.argsort(heights(frames), kind="stable"))


def _without_copies(frames: Sequence[Frame]) -> list[Frame]:
    places = defaultdict(set)
    for frame in frames:
        places[frame.sop_uid, frame.index].add(frame.position)
    unique = {}
    # Of two copies the larger file is kept, in case the other was cut short.
    for frame in sorted(frames, key=lambda frame: frame.source.size):
        # A UID that an anonymiser gave to every slice shows no file to be a copy.
        is_identified = frame.sop_uid and len(places[frame.sop_uid, frame.index]) == 1
        unique[frame.sop_uid if is_identified else frame.source, frame.index, frame.position, frame.tags] = frame
    return list(unique.values())


def _by_frame_of_reference(frames: tuple[Frame, ...]) -> list[tuple[Frame, ...]]:
    """Some anonymisers give each slice a frame of reference of its own. Then the geometry decides."""
    groups: dict[str, list[Frame]] = defaultdict(list)
    for frame in frames:
        groups[frame.frame_of_reference].append(frame)
    if len(groups) == 1:
        return [frames]
    shared = sum(len(_by_position(group)) > 1 for uid, group in groups.items() if uid)
    fills_in = shared == 1 and Stack(frames).is_even
    if (shared == 0 or fills_in) and are_in_line(frames):
        return [frames]
    return [tuple(group) for group in groups.values()]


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
    return one.matrix == other.matrix and all(abs(a - b) < _SAME_COSINES for a, b in measures)


def _by_position(frames: Sequence[Frame]) -> list[Sequence[Frame]]:
    edges = [0, *(np.flatnonzero(np.diff(heights(frames)) > _SAME_POSITION_MM) + 1), len(frames)]
    return [frames[start:stop] for start, stop in pairwise(edges)]


def _split(stack: Stack, modality: str) -> list[Stack]:
    if stack.positions == 1:
        return [stack]
    repeats = stack.repeats
    for number, tag in enumerate(SEPARATING_TAGS):
        groups = _by_value(stack, number)
        if len(groups) > repeats > 1 and tag in TIME_TAGS:
            groups = _by_time_rank(stack, number)
        if len(groups) < 2:
            continue
        parts = _parts(stack, tag, groups)
        separates = len(parts) <= repeats and all(part.repeats < repeats for part in parts)
        if separates or (repeats == 1 and _are_interleaved_volumes(stack, parts, tag, modality)):
            return [piece for part in parts for piece in _split(part, modality)]
    return [stack] if stack.is_even else _split_unequally(stack, modality)


def _split_unequally(stack: Stack, modality: str) -> list[Stack]:
    """For volumes that do not all cover the same stretch, such as a scan in two passes and a repeat of one."""
    for number, tag in enumerate(SEPARATING_TAGS):
        groups = _by_value(stack, number)
        if len(groups) < 2 or tag in TIME_TAGS:
            continue
        parts = _parts(stack, tag, _joined_passes(groups) if tag in _PASS_TAGS else groups)
        if len(parts) < 2 or min(part.positions for part in parts) < 3:
            continue
        separates = max(part.repeats for part in parts) < stack.repeats
        if separates or (stack.repeats == 1 and _are_interleaved_volumes(stack, parts, tag, modality)):
            return [piece for part in parts for piece in _split(part, modality)]
    return [stack]


def _by_value(stack: Stack, number: int) -> dict[str, list[Frame]]:
    groups: dict[str, list[Frame]] = defaultdict(list)
    for frame in stack.frames:
        groups[frame.tags[number]].append(frame)
    return groups


def _parts(stack: Stack, tag: str, groups: dict[str, list[Frame]]) -> list[Stack]:
    prefix = f"{stack.part}_" if stack.part else ""
    return [
        Stack(tuple(groups[value]), f"{prefix}{tag}-{number if tag in TEXT_TAGS else value}")
        for number, value in enumerate(sorted(groups), start=1)
    ]


def _joined_passes(passes: dict[str, list[Frame]]) -> dict[str, list[Frame]]:
    """A pass that starts where the one before ended continues its volume, which is named after its first pass."""
    volumes: dict[str, list[Frame]] = {}
    name, low, high, step = "", 0.0, 0.0, 0.0
    normal = normal_of(next(iter(passes.values()))[0])
    for value in sorted(passes, key=lambda value: (len(value), value)):
        levels = np.array([frame.position for frame in passes[value]]) @ normal
        own_step = np.diff(levels).max(initial=0)
        gap, step = max(levels[0] - high, low - levels[-1]), max(step, own_step)
        # Passes of one slice each show no step.
        if volumes and gap > _SAME_POSITION_MM and (not step or gap < 1.5 * step):
            low, high = min(low, levels[0]), max(high, levels[-1])
        else:
            name, low, high, step = value, levels[0], levels[-1], own_step
        volumes.setdefault(name, []).extend(passes[value])
    return {name: list(_in_order(frames)) for name, frames in volumes.items()}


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
    if tag in TIME_TAGS or min(len(part.frames) for part in parts) < 3:
        return False
    levels = [heights(part.frames) for part in parts]
    if max(level[0] for level in levels) >= min(level[-1] for level in levels) or not all(map(_is_even, levels)):
        return False
    # MR may acquire one volume's odd and even slices in two passes.
    return not (modality == "MR" and "AcquisitionNumber" in tag and _is_even(heights(stack.frames)))


def _is_even(levels: np.ndarray) -> bool:
    steps = np.diff(levels)
    return bool(np.ptp(steps) < max(0.11, 0.05 * steps.mean()))
