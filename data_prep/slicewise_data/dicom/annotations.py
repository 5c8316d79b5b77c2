"""RTSTRUCT and SEG as structures on the series that they were drawn on: which files count, and under what names."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slicewise_data.core.errors import InputError, describe
from slicewise_data.core.names import structure_key
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.dicom.drawings import OUTSIDE, Drawing
from slicewise_data.dicom.references import Annotation
from slicewise_data.dicom.rtstruct_reader import read_rtstruct
from slicewise_data.dicom.seg_reader import read_seg
from slicewise_data.dicom.series import Series


@dataclass
class _File:
    annotation: Annotation
    series: Series

    @property
    def name(self) -> str:
        return self.annotation.source.name

    @cached_property
    def drawings(self) -> list[Drawing]:
        """Its ROIs or segments, with the patient struck from their names."""
        source = self.annotation.source
        with self.naming_errors():
            if self.annotation.modality == "RTSTRUCT":
                drawings = read_rtstruct(source.read(), self.annotation, self.series)
            else:
                drawings = read_seg(source.read(), source, self.series)
        patients = (self.series.info.patient, self.annotation.info.patient)
        given = {drawing.name for drawing in drawings}
        renamed: dict[str, str] = {}
        for drawing in drawings:
            name = drawing.name
            for patient in patients:
                name = patient.strike_from_structure(name)
            if name and name != drawing.name:
                drawing.remarks.append("renamed, to leave out the patient's name, ID or birth date")
                # Two spellings stay two structures.
                is_taken = name in given or name in renamed.values()
                name = renamed.setdefault(drawing.name, f"{name} ({drawing.number})" if is_taken else name)
            drawing.name = name or f"ROI {drawing.number}"
        return drawings

    @property
    def keys(self) -> set[str]:
        return {structure_key(drawing.name) for drawing in self.drawings if drawing.draw}

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Besides our own errors, any attribute may be missing or malformed.
            raise InputError(f"{self.name}: {self.series.info.scrub(describe(error)[:200])}") from error

    def masks(self, wanted: Collection[str] | None) -> Iterator[tuple[Drawing, np.ndarray]]:
        """The wanted structures that have any voxel, on the source slices."""
        drawable = [drawing for drawing in self.drawings if drawing.draw]
        for drawing in drawable:
            if drawing.draw and _is_wanted(drawing, wanted):
                with self.naming_errors():
                    mask = drawing.draw(drawing.remarks)
                if mask.any():
                    yield drawing, mask
        if drawable and all(OUTSIDE in drawing.remarks for drawing in drawable):
            raise InputError(f"{self.name} does not overlap its image; check that it was drawn on this series")


def read_labels(series: Series, wanted: Collection[str] | None = None) -> Structures:
    """The series' structures, or those whose `structure_key` is wanted. Empty ones count as undrawn."""
    placement, traits = series.placement, dict[str, Traits]()
    chosen, notes = _chosen([_File(annotation, series) for annotation in series.annotations], wanted)

    def masks() -> Iterator[tuple[str, np.ndarray]]:
        for file in chosen:
            for drawing, mask in file.masks(wanted):
                if drawing.traits != Traits():
                    traits.setdefault(drawing.name, drawing.traits)
                yield drawing.name, placement.to_grid(mask, 0, interpolate=False)

    labels = Structures.from_masks(masks(), placement.shape[::-1], placement.affine, traits)
    names_by_remark = defaultdict(list)
    for file in chosen:
        if file.annotation.link:
            notes.append(f"{file.name} {file.annotation.link}")
        for drawing in file.drawings:
            for remark in dict.fromkeys(drawing.remarks) if _is_wanted(drawing, wanted) else ():
                names_by_remark[remark].append(drawing.name)
    labels.notes = notes + [f"{remark}: {', '.join(names)}" for remark, names in names_by_remark.items()]
    return labels


def _is_wanted(drawing: Drawing, wanted: Collection[str] | None) -> bool:
    return wanted is None or structure_key(drawing.name) in wanted


def _chosen(files: list[_File], wanted: Collection[str] | None) -> tuple[list[_File], list[str]]:
    """The approved file, else the newest, and any others that add to it rather than being versions of it."""
    chosen, notes = list[_File](), []
    for file in sorted(files, key=lambda file: (file.annotation.rank, file.name), reverse=True):
        reason = _why_left_out(file, chosen, wanted)
        if reason:
            notes.append(f"left out {file.name} ({file.annotation.standing}), {reason}")
        else:
            chosen.append(file)
    if chosen and (len(files) > 1 or chosen[0].annotation.is_our_result):
        taken = " and ".join(f"{file.name} ({file.annotation.standing})" for file in chosen)
        notes.insert(0, f"took the labels from {taken}")
    return chosen, notes


def _why_left_out(file: _File, chosen: list[_File], wanted: Collection[str] | None) -> str | None:
    own = file.annotation
    if own.approval == "REJECTED":
        return "as it was rejected"
    if own.is_our_result and any(not other.annotation.is_our_result for other in chosen):
        return "as people's labels come before a model's"
    for other in chosen:
        is_tied = other.annotation.rank == own.rank
        # A structure set is complete, whereas SEGs often hold one structure each.
        if not is_tied and own.modality == other.annotation.modality == "RTSTRUCT":
            return f"in favour of {other.name}"
        shared = file.keys & other.keys
        if shared and not is_tied:
            return f"in favour of {other.name}"
        if shared and _are_alike(file, other, wanted):
            return f"as it holds the same as {other.name}"
        if shared:
            name = next(drawing.name for drawing in file.drawings if structure_key(drawing.name) in shared)
            raise InputError(
                f"{file.name}: {name} is also drawn in {other.name}, and neither approval nor date tells which "
                "counts; keep one of the two"
            )
    return None if file.keys else "as none of its structures encloses an area in this series' frame of reference"


def _are_alike(one: _File, other: _File, wanted: Collection[str] | None) -> bool:
    first, second = (
        sorted((drawing.name, hash(np.packbits(mask).tobytes())) for drawing, mask in file.masks(wanted))
        for file in (one, other)
    )
    return first == second
