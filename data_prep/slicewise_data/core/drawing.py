"""How completely a case is labelled: wholly, on some slices, or with scribbles."""

import itertools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from slicewise_data.core.structures import Part, Structures
from slicewise_data.core.volume import spacing_of

# From the most telling to the least.
type Coverage = Literal["whole", "slices", "strokes"]
COVERAGES: tuple[Coverage, ...] = ("whole", "slices", "strokes")
# What a score on partial labels measures, in words for the user.
SCORED_ON: dict[Coverage, str] = {"slices": "the drawn slices", "strokes": "the scribbles"}

# People add a neighbouring slice here and there, so not every drawn slice has to stand alone.
_LEAST_SHARE_ALONE = 0.6
# Two slices through one object share this much of the smaller. Separate lesions do not.
_LEAST_OVERLAP = 0.3
# By the number of separate slices: how many times wider than thick they must be to be no small objects of their own.
_LEAST_FLATNESS = {1: 5.0, 2: 3.0, 3: 2.0}
_NARROWEST_LONE_SLICE_MM = 20.0


class Gaps(NamedTuple):
    """The slices along `axis` on which a structure may lie undrawn, as a boolean for each slice."""

    axis: int
    undrawn: np.ndarray
    # The largest distance between its drawn slices, in slices.
    step: int

    def everywhere(self, shape: tuple[int, ...]) -> np.ndarray:
        """The same for each voxel of the grid, as a read-only view."""
        return np.broadcast_to(np.expand_dims(self.undrawn, _other_axes(self.axis)), shape)


@dataclass(frozen=True)
class Drawing:
    """The `coverage` of a case, and by value the gaps of the structures that are drawn on some slices only."""

    coverage: Coverage = "whole"
    gaps: dict[int, Gaps] = field(default_factory=dict)
    is_mostly_ignored: bool = False

    def coverage_of(self, value: int) -> Coverage:
        """One structure may be whole where another has gaps."""
        return self.coverage if self.is_mostly_ignored or value in self.gaps else "whole"

    def unknown(self, labels: Structures, value: int) -> np.ndarray | None:
        """The voxels of which nobody said whether they belong to this structure; None if there are none."""
        if value not in self.gaps:
            return labels.ignored
        undrawn = self.gaps[value].everywhere(labels.shape)
        return undrawn if labels.ignored is None else undrawn | labels.ignored


def drawing_of(labels: Structures, find_gaps: bool = True) -> Drawing:
    """Recognise scribbles and, with `find_gaps`, the structures that are drawn on every few slices."""
    parts = {value: part for value in labels.boxes if (part := labels.part(value))}
    is_mostly_ignored = labels.is_mostly_ignored
    if is_mostly_ignored and _are_strokes(labels):
        return Drawing("strokes", is_mostly_ignored=True)
    gaps = _gaps(parts, labels) if find_gaps and labels.space != "picture" else {}
    return Drawing("slices" if gaps or is_mostly_ignored else "whole", gaps, is_mostly_ignored)


def gaps_around(drawn: np.ndarray, axis: int, step: int, length: int) -> Gaps:
    """All between the `drawn` slices is unknown, and so is what lies less than a step beyond the first and last."""
    undrawn = np.zeros(length, bool)
    undrawn[max(drawn[0] - step + 1, 0) : drawn[-1] + step] = True
    undrawn[drawn] = False
    return Gaps(axis, undrawn, step)


def slices_of(mask: np.ndarray, axis: int) -> np.ndarray:
    """The indices of the slices along `axis` that hold any of `mask`."""
    return np.flatnonzero(mask.any(axis=_other_axes(axis)))


def _other_axes(axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(3) if other != axis)


def _are_strokes(labels: Structures) -> bool:
    """A stroke ends in the unknown. An outline meets something known, along the two axes of its slice at least."""
    assert labels.ignored is not None
    open_axes = 0
    for axis in range(3):
        drawn, ignored = np.moveaxis(labels.voxels, axis, 0), np.moveaxis(labels.ignored, axis, 0)
        faces = open_faces = 0
        for own, beside in ((slice(1, None), slice(-1)), (slice(-1), slice(1, None))):
            is_face = (drawn[own] > 0) & (drawn[own] != drawn[beside])
            faces += int(np.count_nonzero(is_face))
            open_faces += int(np.count_nonzero(is_face & ignored[beside]))
        open_axes += int(open_faces > faces / 2)
    return open_axes >= 2


def _gaps(parts: dict[int, Part], labels: Structures) -> dict[int, Gaps]:
    spacing, gaps = spacing_of(labels.affine), dict[int, Gaps]()
    for axis in np.argsort(-spacing, kind="stable").tolist():
        length = labels.shape[axis]
        drawn = {value: slices_of(part.inside, axis) for value, part in parts.items() if value not in gaps}
        alone = {value: at for value, at in drawn.items() if length > 2 and _stand_alone(at)}
        sure = [value for value, at in alone.items() if _is_one_object(parts[value], at, axis, spacing)]
        usual_step = max((int(np.diff(alone[value]).max()) for value in sure if len(alone[value]) > 1), default=0)
        # A single slice beside whole structures, or at the scan's edge, may well be all that the scan shows.
        is_at_edge = any(parts[value].box[axis].start in (0, length - 1) for value in sure)
        if not usual_step and (len(alone) < len(parts) or is_at_edge):
            continue
        # Where one structure is clearly drawn this way, a small one that shows on a slice or two is as well.
        for value, at in alone.items() if sure else ():
            step = int(np.diff(at).max()) if len(at) > 1 else usual_step
            # A single slice says nothing of how far the structure reaches.
            gaps[value] = gaps_around(parts[value].box[axis].start + at, axis, step or length, length)
    return gaps


def _stand_alone(drawn: np.ndarray) -> bool:
    runs = np.split(drawn, np.flatnonzero(np.diff(drawn) > 1) + 1)
    alone = sum(len(run) == 1 for run in runs)
    return alone >= _LEAST_SHARE_ALONE * len(runs) and max(map(len, runs)) <= len(drawn) // 2 + 1


def _is_one_object(part: Part, drawn: np.ndarray, axis: int, spacing: np.ndarray) -> bool:
    """Whether separate slices are cuts through one structure, and not small lesions of one slice each."""
    planes = np.moveaxis(part.inside, axis, 0)[drawn]
    areas = planes.sum(axis=(1, 2))
    width = np.sqrt(np.median(areas) * spacing.prod() / spacing[axis])
    if width < _LEAST_FLATNESS.get(len(drawn), 0) * spacing[axis]:
        return False
    if len(drawn) == 1:
        return bool(width >= _NARROWEST_LONE_SLICE_MM)
    shared = [np.count_nonzero(one & other) for one, other in itertools.pairwise(planes)]
    return bool(np.median(shared / np.minimum(areas[1:], areas[:-1])) >= _LEAST_OVERLAP)
