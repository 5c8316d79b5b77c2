"""Sorting whatever an archive exported into volumes, and saying what the rest is."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pydicom
from pydicom.uid import MediaStorageDirectoryStorage

from slicewise_data.core.errors import InputError, NotApplicableError, SlicewiseError, describe
from slicewise_data.dicom import headers
from slicewise_data.dicom.headers import Annotation, Frame, SeriesInfo
from slicewise_data.dicom.series import Series
from slicewise_data.dicom.sources import HEAD_BYTES, Source, has_preamble, is_zip, may_be_dicom, zip_members
from slicewise_data.dicom.stacks import separate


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
    frames: list[Frame] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    # By SOPInstanceUID, so that a sound copy can make up for a damaged one.
    damaged: dict[str, str] = field(default_factory=dict)


class Archive:
    def __init__(self) -> None:
        self._series: dict[SeriesInfo, _Collected] = {}
        self._annotations: dict[str, Annotation] = {}
        self._unreadable: list[Rejected] = []

    def add(self, path: Path) -> bool:
        """Take in a file if its content is DICOM or a zip, and say whether it was."""
        return self._add(Source(path))

    def contents(self) -> tuple[list[Series], list[Rejected]]:
        found = [item for info, collected in self._series.items() for item in _volumes(info, collected)]
        series = [item for item in found if isinstance(item, Series)]
        self._attach_annotations(series)
        return series, [*(item for item in found if isinstance(item, Rejected)), *self._unreadable]

    @property
    def annotations(self) -> list[Annotation]:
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
            raise InputError("it is cut short, or has no SeriesInstanceUID")
        collected = self._series.setdefault(info, _Collected(source))
        try:
            if info.modality in ("RTSTRUCT", "SEG"):
                annotation = headers.annotation_of(header, source)
                self._annotations[annotation.sop_uid or str(source)] = annotation
            if reason := headers.why_not_a_slice(header):
                collected.left_out[reason] += 1
            else:
                collected.frames += list(headers.frames_of(header, source))
        except Exception as error:
            collected.damaged[str(header.get("SOPInstanceUID"))] = f"{source.name} is unusable: {describe(error)[:200]}"

    def _attach_annotations(self, series: list[Series]) -> None:
        by_uid, by_frame_of_reference = defaultdict(list), defaultdict(list)
        for one in series:
            by_uid[one.info.uid].append(one)
            by_frame_of_reference[one.frames[0].frame_of_reference].append(one)
        for annotation in self._annotations.values():
            matches = [one for uid in annotation.series_uids for one in by_uid.get(uid, [])]
            if not any(annotation.series_uids) and annotation.frame_of_reference:
                matches = by_frame_of_reference.get(annotation.frame_of_reference, [])
            if len(matches) > 1:
                matches = [one for one in matches if any(f.sop_uid == annotation.first_image_uid for f in one.frames)]
            for one in matches:
                one.annotations.append(annotation)


def _volumes(info: SeriesInfo, collected: _Collected) -> Iterator[Series | Rejected]:
    sound = {frame.sop_uid for frame in collected.frames}
    if causes := [cause for sop_uid, cause in collected.damaged.items() if sop_uid not in sound]:
        yield Rejected(collected.first, InputError(causes[0]), info)
        return
    stacks = separate(collected.frames, info.modality) if collected.frames else []
    volumes = [stack for stack in stacks if stack.positions > 1]
    lone = sum(len(stack.frames) for stack in stacks if stack.positions == 1)
    if not volumes:
        if len(stacks) > 1:
            reason = f"its {lone} images differ in orientation or size, so they form no volume"
        elif stacks:
            reason = (
                "a single slice is not a volume"
                if lone == 1
                else f"its {lone} images all lie at one position, so they form no volume"
            )
        else:
            reason = next(iter(collected.left_out))
        yield Rejected(collected.first, NotApplicableError(reason), info)
    others = lone + collected.left_out.total()
    notes = [f"left out {others} image(s) that are no slices of the volume, such as scouts"] if others else []
    for stack in volumes:
        if stack.repeats > 1:
            cause = f"up to {stack.repeats} images share a position, and no known tag tells their volumes apart"
            yield Rejected(collected.first, InputError(cause), info, stack.part)
        else:
            split = [f"split from its series by {stack.part.replace('-', ' ')}"] if stack.part else []
            yield Series(info, stack.frames, stack.part, [*split, *notes])
