"""DICOM series with RTSTRUCT or SEG as their labels."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path

from slicewise_data.core.errors import NotApplicableError
from slicewise_data.core.files import walk
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, Dataset, Problem
from slicewise_data.dicom.annotations import read_labels
from slicewise_data.dicom.archive import Archive
from slicewise_data.dicom.series import Series


def contoured_dicom(root: Path) -> Dataset | None:
    archive = Archive()
    for path in walk(root) if root.is_dir() else [root]:
        archive.add(path)
    found, rejected = archive.contents()
    if not archive.annotations:
        return None
    dataset = Dataset("DICOM with RTSTRUCT or SEG", [])
    labelled = [series for series in found if series.annotations]
    patients = {_patient(series) for series in labelled}
    uses = Counter(series.name for series in labelled)
    for series in labelled:
        sources = [
            *(frame.source for frame in series.frames),
            *(annotation.source for annotation in series.annotations),
        ]
        files = tuple(sorted({source.path for source in sources}))
        dataset.cases.append(Case(series.name, files, partial(_read, series), _patient(series)))
    dataset.problems += [
        Problem(name, "several patients or studies share this UID") for name, n in uses.items() if n > 1
    ]
    # A patient's other series are no problem, but a patient with no labels at all is likely a mistake.
    dataset.problems += [
        Problem(series.name, f"no RTSTRUCT or SEG refers to this series, in {series.frames[0].source.path.parent}")
        for series in found
        if _patient(series) not in patients
    ]
    used = {annotation for series in labelled for annotation in series.annotations}
    dataset.problems += [
        Problem(str(annotation.source), "the series that it refers to is missing or unreadable")
        for annotation in archive.annotations
        if annotation not in used
    ]
    needed = {uid for annotation in archive.annotations for uid in annotation.series_uids}
    dataset.problems += [
        Problem(item.info.uid if item.info else str(item.source), str(item.error))
        for item in rejected
        if not isinstance(item.error, NotApplicableError)
        and (item.info is None or item.info.uid in needed or item.info.modality in ("RTSTRUCT", "SEG"))
    ]
    return dataset


def _patient(series: Series) -> str:
    return series.info.patient_id or series.info.study_uid or series.info.uid


def _read(series: Series, wanted: Collection[str] | None) -> tuple[Volume, Structures]:
    return series.read(), read_labels(series, wanted)
