"""Finding the volumes that an RTSTRUCT or SEG was drawn on, by whichever of its references still holds."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cached_property

from slicewise_data.core.errors import InputError
from slicewise_data.dicom.headers import folder_of
from slicewise_data.dicom.references import Annotation, ImageReference
from slicewise_data.dicom.series import Series
from slicewise_data.dicom.uids import usable

_BY_FRAME = "does not refer to this series, and was matched by its frame of reference"
_BY_PLACE = "does not refer to this series, and was matched by its patient and its study or folder"


class Linker:
    """Attaches annotations to `volumes`. `failed` has the UIDs of the series that are there but unreadable."""

    def __init__(self, volumes: list[Series], failed: Collection[str]) -> None:
        self._volumes, self._failed = volumes, {usable(uid, "series") for uid in failed}
        self._by_uid = self._index(lambda volume: [usable(volume.info.uid, "series")])
        self._by_frame_of_reference = self._index(_frames_of_reference)
        self._by_patient = self._index(lambda volume: [volume.info.patient_id])

    def attach(self, annotation: Annotation) -> None:
        """Add it to the annotations of each volume that it belongs to, or raise an `InputError`."""
        volumes, link = self._by_series_or_images(annotation), ""
        if not volumes:
            volumes, link = self._by_other_means(annotation)
        for volume in volumes:
            self._add(annotation, volume, link)
        # Each ROI has its own frame of reference, so some may belong to another series.
        covered = {frame for volume in volumes for frame in _frames_of_reference(volume)}
        if annotation.frames_of_reference & covered:
            for frame in annotation.frames_of_reference - covered:
                others = self._in_frames(annotation, [frame])
                others = [one for one in others if usable(one.info.uid, "series") in annotation.series_uids] or others
                if len(others) == 1:
                    self._add(annotation, others[0], _BY_FRAME)

    def _add(self, annotation: Annotation, volume: Series, link: str) -> None:
        elsewhere = (annotation.frames_of_reference & self._by_frame_of_reference.keys()) - _frames_of_reference(volume)
        volume.annotations.append(replace(annotation, link=link, frames_elsewhere=frozenset(elsewhere)))

    def _by_series_or_images(self, annotation: Annotation) -> list[Series]:
        volumes = _found(self._by_uid, annotation.series_uids)
        volumes = [volume for volume in volumes if volume.info.patient_id == annotation.info.patient_id] or volumes
        volumes = [one for one in volumes if _frames_of_reference(one) & annotation.frames_of_reference] or volumes
        if len(volumes) == 1:
            return volumes
        for images in annotation.images():
            candidates = volumes or _found(self._by_image, {uid for uid, _ in images})
            holding = [volume for volume in candidates if _holds_any(volume, images)]
            if holding:
                return holding
        if len({volume.info.uid for volume in volumes}) < len(volumes):
            raise InputError(
                f"its series holds {len(volumes)} volumes, and it refers to the images of none; keep only one with it"
            )
        return volumes

    def _by_other_means(self, annotation: Annotation) -> tuple[list[Series], str]:
        if annotation.series_uids & self._failed:
            raise InputError("the series that it refers to is unreadable")
        volumes, link = self._in_frames(annotation, annotation.frames_of_reference), _BY_FRAME
        if not volumes:
            volumes, link = self._beside(annotation), _BY_PLACE
        if len(volumes) > 1:
            raise InputError(
                f"the series that it refers to is missing, and {len(volumes)} others could be meant; "
                "add that series, or keep only the right one with it"
            )
        if not volumes:
            raise InputError("the series that it refers to is missing; add it, or remove this file")
        return volumes, link

    def _in_frames(self, annotation: Annotation, frames: Iterable[str]) -> list[Series]:
        # Some anonymisers give every patient the same frame of reference.
        volumes = _found(self._by_frame_of_reference, frames)
        volumes = [volume for volume in volumes if volume.info.patient_id == annotation.info.patient_id]
        return _nearest(annotation, volumes)

    def _beside(self, annotation: Annotation) -> list[Series]:
        """Where one of the two has lost its frame of reference, nothing contradicts their study or folder."""
        volumes = [
            volume
            for volume in self._by_patient.get(annotation.info.patient_id, [])
            if not annotation.frames_of_reference or len(_frames_of_reference(volume)) != 1
        ]
        if annotation.info.study_uid:
            volumes = [volume for volume in volumes if volume.info.study_uid in (annotation.info.study_uid, "")]
        if not (annotation.info.patient_id or annotation.info.study_uid):
            volumes = [volume for volume in volumes if _shares_folder(annotation, volume)]
        return _nearest(annotation, volumes)

    @cached_property
    def _by_image(self) -> dict[str, list[Series]]:
        return self._index(lambda volume: {usable(frame.sop_uid, "image") for frame in volume.frames})

    def _index(self, keys_of: Callable[[Series], Iterable[str]]) -> dict[str, list[Series]]:
        index = defaultdict(list)
        for volume in self._volumes:
            for key in keys_of(volume):
                index[key].append(volume)
        return index


def _found(index: dict[str, list[Series]], keys: Iterable[str]) -> list[Series]:
    return list({id(volume): volume for key in sorted(keys) for volume in index.get(key, [])}.values())


def _frames_of_reference(volume: Series) -> set[str]:
    return {usable(uid, "frame") for uid in {frame.frame_of_reference for frame in volume.frames} if uid}


def _holds_any(volume: Series, images: set[ImageReference]) -> bool:
    for frame in volume.frames:
        uid = usable(frame.sop_uid, "image")
        if (uid, None) in images or (uid, frame.index or 0) in images:
            return True
    return False


def _nearest(annotation: Annotation, volumes: list[Series]) -> list[Series]:
    """Those in the annotation's study, and then in its folder, where there are any."""
    volumes = [volume for volume in volumes if volume.info.study_uid == annotation.info.study_uid] or volumes
    return [volume for volume in volumes if _shares_folder(annotation, volume)] or volumes


def _shares_folder(annotation: Annotation, volume: Series) -> bool:
    return folder_of(annotation.source) == folder_of(volume.frames[0].source)
