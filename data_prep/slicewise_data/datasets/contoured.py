"""DICOM series with RTSTRUCT or SEG as their labels."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from slicewise_data.core.errors import NotApplicableError
from slicewise_data.core.files import walk
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, Dataset, Problem, Unlabelled
from slicewise_data.dicom.annotations import read_labels
from slicewise_data.dicom.archive import Archive, Rejected
from slicewise_data.dicom.series import Series


def contoured_dicom(root: Path) -> Dataset | None:
    """A case for each volume that has labels; None if there is no RTSTRUCT or SEG under `root`."""
    archive = Archive()
    for path in walk(root) if root.is_dir() else [root]:
        archive.add(path)
    found, rejected = archive.contents()
    if not archive.annotations:
        return None
    dataset = Dataset("DICOM with RTSTRUCT or SEG", [])
    labelled = [series for series in found if series.annotations]
    for series in _fit_to_learn_from(labelled, dataset.notes):
        files = {frame.source.path for frame in series.frames} | {one.source.path for one in series.annotations}
        dataset.cases.append(Case(series.name, tuple(sorted(files)), partial(_read, series), _patient(series)))
    for name, count in Counter(series.name for series in labelled).items():
        if count > 1:
            dataset.problems.append(Problem(name, "several patients or studies share this UID"))
    # A labelled patient's other series were passed over by whoever drew, so they are likely of another kind.
    patients = {_patient(series) for series in labelled}
    for series in found:
        if _patient(series) not in patients:
            folder = series.info.scrub(str(series.frames[0].source.path.parent))
            lack = f"no RTSTRUCT or SEG refers to this series, in {folder}"
            paths = tuple(sorted({frame.source.path for frame in series.frames}))
            dataset.unlabelled.append(Unlabelled(series.name, paths, series.read, _patient(series), lack))
    unlabelled = sum(not series.annotations and _patient(series) in patients for series in found)
    if unlabelled:
        dataset.notes.append(f"Left out {unlabelled} other series of these patients, with no RTSTRUCT or SEG.")
    dataset.problems += _unusable_files(archive, rejected)
    return dataset


def _fit_to_learn_from(labelled: list[Series], notes: list[str]) -> Iterator[Series]:
    """A model's own results, left in the folder by `segment`, must not pass for labels among people's."""
    has_peoples = any(not annotation.is_our_result for series in labelled for annotation in series.annotations)
    for series in labelled:
        standing = [annotation for annotation in series.annotations if annotation.approval != "REJECTED"]
        if not standing:
            notes.append(f"Left out {series.name}, whose only labels were rejected.")
        elif has_peoples and all(annotation.is_our_result for annotation in standing):
            notes.append(f"Left out {series.name}, whose only labels are a slicewise model's unapproved results.")
        else:
            yield series


def _unusable_files(archive: Archive, rejected: list[Rejected]) -> Iterator[Problem]:
    for annotation, cause in archive.stray.items():
        scrub = annotation.info.scrub
        yield Problem(scrub(str(annotation.source)), scrub(cause))
    needed = {uid for annotation in archive.annotations for uid in annotation.series_uids}
    for item in rejected:
        if isinstance(item.error, NotApplicableError):
            continue
        if item.info is None:
            yield Problem(str(item.source), str(item.error))
        elif item.info.uid in needed or item.info.modality in ("RTSTRUCT", "SEG"):
            yield Problem(item.info.uid, item.info.scrub(str(item.error)))


def _patient(series: Series) -> str:
    return series.info.patient_id or series.info.study_uid or series.info.uid


def _read(series: Series, wanted: Collection[str] | None) -> tuple[Volume, Structures]:
    return series.read(), read_labels(series, wanted)
