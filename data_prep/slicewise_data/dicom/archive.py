"""Sorting whatever an archive exported into volumes, and saying what the rest is."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import pydicom
from pydicom.uid import MediaStorageDirectoryStorage

from slicewise_data.core.errors import InputError, NotApplicableError, SlicewiseError, describe
from slicewise_data.dicom import headers
from slicewise_data.dicom.attributes import text_of
from slicewise_data.dicom.headers import Frame, SeriesInfo, folder_of
from slicewise_data.dicom.linking import Linker
from slicewise_data.dicom.references import Annotation
from slicewise_data.dicom.series import Series
from slicewise_data.dicom.sources import HEAD_BYTES, Source, has_preamble, is_zip, may_be_dicom, zip_members
from slicewise_data.dicom.stacks import Stack, are_in_line, separate
from slicewise_data.dicom.uids import is_usable, uid_from


class StrayAnnotationError(NotApplicableError):
    """An RTSTRUCT or SEG fits no volume, while a volume has no labels. This fails only jobs that read labels."""


@dataclass
class Rejected:
    """A series or file that gives no volume. A `NotApplicableError` is no failure."""

    source: Source
    error: SlicewiseError
    info: SeriesInfo | None = None
    part: str = ""


@dataclass
class _Collected:
    first: Source
    # Stands for the series where its own UID is missing, or differs in each file.
    substitute_uid: str
    is_substituted: bool = False
    frames: list[Frame] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    # By SOPInstanceUID, so that a sound copy can make up for a damaged one.
    damaged: dict[str, str] = field(default_factory=dict)


class Archive:
    """Add every file, then ask for the contents. Only headers are read."""

    def __init__(self) -> None:
        self._series: dict[SeriesInfo, _Collected] = {}
        self._annotations: dict[tuple, Annotation] = {}
        # The annotations that fit no volume, with the cause, once the contents are known.
        self.stray: dict[Annotation, str] = {}
        self._unreadable: list[Rejected] = []

    def add(self, path: Path) -> bool:
        """Take in a file if its content is DICOM or a zip, and say whether it was."""
        return self._add(Source(path))

    def contents(self) -> tuple[list[Series], list[Rejected]]:
        """The volumes, each with its annotations, and all else with the reason why it is no volume."""
        found = [item for info, collected in _rejoined(self._series).items() for item in _volumes(info, collected)]
        series = [item for item in found if isinstance(item, Series)]
        rejected = [item for item in found if isinstance(item, Rejected)]
        if self._annotations:
            self._attach_annotations(series, rejected)
        return series, [*rejected, *self._unreadable]

    @property
    def annotations(self) -> list[Annotation]:
        """Every RTSTRUCT and SEG, without copies."""
        return list(self._annotations.values())

    def _add(self, source: Source) -> bool:
        is_claimed = True
        try:
            source = source if source.member else Source(source.path, size=source.path.stat().st_size)
            with source.open() as file:
                head = file.read(HEAD_BYTES)
                is_claimed = has_preamble(head) or source.name.lower().endswith((".dcm", ".ima", ".zip"))
                if is_zip(head) and not source.member:
                    is_claimed = True
                    return any([self._add(member) for member in zip_members(source.path)])  # noqa: C419
                if not may_be_dicom(head):
                    if is_claimed:
                        raise InputError("unpack the zip that it lies in" if is_zip(head) else "it is empty or damaged")
                    return False
                file.seek(0)
                header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            if (
                header.file_meta.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage
                or "DirectoryRecordSequence" in header
            ):
                return True
            self._add_header(header, source)
        except Exception as error:  # Any damage to any file must cost that file only.
            if is_claimed:
                cause = error.strerror if isinstance(error, OSError) and error.errno else describe(error)[:200]
                self._unreadable.append(Rejected(source, InputError(f"cannot read {source.name}: {cause}")))
            return is_claimed
        return True

    def _add_header(self, header: pydicom.Dataset, source: Source) -> None:
        info = headers.series_info(header)
        if not info.uid:
            # Pixels and contours are described after the UIDs, so a file that has those was not cut before them.
            if not any(tag.group >= 0x0028 for tag in list(header.keys())):
                raise InputError("it is cut short")
            info = replace(info, uid=_substitute_uid(header, source))
        if info not in self._series:
            substitute = _substitute_uid(header, source)
            self._series[info] = _Collected(source, substitute, info.uid == substitute)
        collected = self._series[info]
        try:
            if info.modality in ("RTSTRUCT", "SEG"):
                annotation = Annotation.of(header, source, info)
                # A file may be approved, or anonymised, without getting a UID of its own.
                self._annotations[annotation.sop_uid or source, info, annotation.rank, source.size] = annotation
            if reason := headers.why_not_a_slice(header):
                collected.left_out[reason] += 1
            else:
                collected.frames += list(headers.frames_of(header, source))
        except Exception as error:
            collected.damaged[text_of(header, "SOPInstanceUID") or str(source)] = (
                f"{source.name} is unusable: {describe(error)[:200]}"
            )

    def _attach_annotations(self, series: list[Series], rejected: list[Rejected]) -> None:
        """The row of an annotation that fits no volume says so."""
        failed = [item.info.uid for item in rejected if item.info and isinstance(item.error, InputError)]
        linker, causes = Linker(series, failed), defaultdict(list)
        for annotation in self._annotations.values():
            try:
                linker.attach(annotation)
            except Exception as error:  # Its references are read only now, and may be damaged.
                cause = f"the {annotation.modality} {annotation.source.name} is unused: {describe(error)[:200]}"
                self.stray[annotation] = cause
                causes[annotation.info].append(cause)
        is_any_unlabelled = not all(volume.annotations for volume in series)
        for item in rejected:
            if item.info and item.info in causes and isinstance(item.error, NotApplicableError):
                kind = StrayAnnotationError if is_any_unlabelled else NotApplicableError
                item.error = kind("; ".join(causes[item.info]))


def _substitute_uid(header: pydicom.Dataset, source: Source) -> str:
    """Shared by the files of one folder that agree in all that describes a series."""
    described = ("PatientID", "PatientName", "Modality", "StudyDate", "SeriesNumber", "SeriesDescription")
    return uid_from(str(folder_of(source)), *(text_of(header, keyword) for keyword in described))


def _rejoined(series: dict[SeriesInfo, _Collected]) -> dict[SeriesInfo, _Collected]:
    """Some anonymisers give each file new UIDs. Such slices are one series again if they stack evenly."""
    alone = defaultdict(list)
    for info, collected in series.items():
        if len(collected.frames) == 1 and not collected.damaged:
            alone[collected.substitute_uid].append(info)
    rejoined = dict(series)
    for substitute, members in alone.items():
        frames = [series[info].frames[0] for info in members]
        stack, *others = separate(frames, members[0].modality)
        if not others and stack.positions > 2 and stack.is_even and are_in_line(frames):
            first = series[members[0]].first
            for info in members:
                del rejoined[info]
            rejoined[replace(members[0], uid=substitute)] = _Collected(first, substitute, True, frames)
    return rejoined


def _volumes(info: SeriesInfo, collected: _Collected) -> Iterator[Series | Rejected]:
    # A UID that several slices share does not make one of them the copy of a damaged file.
    counts = Counter(
        uid for uid, _ in {(frame.sop_uid, frame.position) for frame in collected.frames if not frame.index}
    )
    causes = [cause for sop_uid, cause in collected.damaged.items() if counts[sop_uid] != 1]
    if causes:
        yield Rejected(collected.first, InputError(causes[0]), info)
        return
    stacks = separate(collected.frames, info.modality) if collected.frames else []
    volumes = [stack for stack in stacks if stack.positions > 1]
    lone = sum(len(stack.frames) for stack in stacks if stack.positions == 1)
    if not volumes:
        reason = _why_no_volume(stacks) if stacks else next(iter(collected.left_out))
        yield Rejected(collected.first, NotApplicableError(reason), info)
    others = lone + collected.left_out.total()
    notes = [f"left out {others} image(s) that are no slices of the volume, such as scouts"] if others else []
    for stack in volumes:
        uid_notes = _notes_on_uids(info, stack, collected.is_substituted)
        if stack.repeats > 1:
            cause = f"up to {stack.repeats} images share a position, and no known tag tells their volumes apart"
            if collected.is_substituted:
                cause += "; they have no SeriesInstanceUID, so put each series in a folder of its own"
            elif len({frame.frame_of_reference for frame in stack.frames}) > 1:
                cause += "; each has its own FrameOfReferenceUID"
            yield Rejected(collected.first, InputError(cause), info, stack.part)
        else:
            split = [f"split from its series by {stack.part.replace('-', ' ')}"] if stack.part else []
            yield Series(info, stack.frames, stack.part, [*split, *notes, *uid_notes])


def _why_no_volume(stacks: list[Stack]) -> str:
    frames = [frame for stack in stacks for frame in stack.frames]
    if len(frames) == 1:
        return "a single slice is not a volume"
    if len(stacks) == 1:
        return f"its {len(frames)} images all lie at one position, so they form no volume"
    if len({frame.frame_of_reference for frame in frames}) >= len(stacks):
        return f"its {len(frames)} images differ in FrameOfReferenceUID and do not line up, so they form no volume"
    return f"its {len(frames)} images differ in orientation or size, so they form no volume"


def _notes_on_uids(info: SeriesInfo, stack: Stack, is_substituted: bool) -> list[str]:
    notes = []
    frames_of_reference = {frame.frame_of_reference for frame in stack.frames}
    if is_substituted:
        notes.append("its files share no SeriesInstanceUID, so they were grouped by folder and geometry")
    if len(frames_of_reference) > 1:
        notes.append("its slices differ in FrameOfReferenceUID, but their positions show one volume")
    uids = {
        "StudyInstanceUID": {info.study_uid},
        "SeriesInstanceUID": {info.uid},
        "SOPInstanceUID": {frame.sop_uid for frame in stack.frames},
        "FrameOfReferenceUID": frames_of_reference,
    }
    invalid = [keyword for keyword, values in uids.items() if not all(map(is_usable, values))]
    if invalid:
        notes.append(f"it has no valid {' or '.join(invalid)}, so DICOM results refer to substitutes")
    return notes
