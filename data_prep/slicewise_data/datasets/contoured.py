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
    """A case for each volume that has labels; None if there is no RTSTRUCT or SEG under `root`."""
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
        Problem(name, "several patients or studies share this UID") for name, count in uses.items() if count > 1
    ]
    # A patient's other series are no problem, but a patient with no labels at all is likely a mistake.
    for series in found:
        if _patient(series) not in patients:
            folder = series.info.scrub(str(series.frames[0].source.path.parent))
            dataset.problems.append(Problem(series.name, f"no RTSTRUCT or SEG refers to this series, in {folder}"))
    unlabelled = sum(not series.annotations and _patient(series) in patients for series in found)
    if unlabelled:
        dataset.notes.append(f"Left out {unlabelled} other series of these patients, with no RTSTRUCT or SEG.")
    for annotation, error in archive.stray.items():
        scrub = annotation.info.scrub
        dataset.problems.append(Problem(scrub(str(annotation.source)), scrub(str(error))))
    needed = {uid for annotation in archive.annotations for uid in annotation.series_uids}
    for item in rejected:
        if isinstance(item.error, NotApplicableError):
            continue
        if item.info is None:
            dataset.problems.append(Problem(str(item.source), str(item.error)))
        elif item.info.uid in needed or item.info.modality in ("RTSTRUCT", "SEG"):
            dataset.problems.append(Problem(item.info.uid, item.info.scrub(str(item.error))))
    return dataset


def _patient(series: Series) -> str:
    return series.info.patient_id or series.info.study_uid or series.info.uid


def _read(series: Series, wanted: Collection[str] | None) -> tuple[Volume, Structures]:
    return series.read(), read_labels(series, wanted)
