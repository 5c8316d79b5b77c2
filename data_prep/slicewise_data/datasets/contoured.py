"""DICOM series with RTSTRUCT or SEG as their labels."""

import operator
import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.files import walk
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, Dataset, Problem, Unlabelled, listed
from slicewise_data.dicom.annotations import read_labels
from slicewise_data.dicom.archive import Archive, Rejected
from slicewise_data.dicom.channels import Candidate, Channels, by_study, choose, fits, title
from slicewise_data.dicom.series import Series


def contoured_dicom(root: Path, choice: ChannelChoice | None = None) -> Dataset | None:
    """A case for each volume that has labels; None if there is no RTSTRUCT or SEG under `root`.

    With a `choice`, the case's channels are those series of its study.
    """
    archive = Archive()
    for path in walk(root) if root.is_dir() else [root]:
        archive.add(path)
    found, rejected = archive.contents()
    if not archive.annotations:
        return None
    dataset = Dataset("DICOM with RTSTRUCT or SEG", [])
    labelled = [series for series in found if series.annotations]
    learnt, studies = list(_fit_to_learn_from(labelled, dataset.notes)), by_study(found, rejected)
    if choice:
        used = _add_studies(dataset, choice, learnt, studies)
    else:
        dataset.cases, used = [_case(series, None) for series in learnt], []
    for name, count in Counter(series.name for series in labelled).items():
        if count > 1:
            dataset.problems.append(Problem(name, "several patients or studies share this UID"))
    # A labelled patient's other series were passed over by whoever drew, so they are likely of another kind.
    patients = {_patient(series) for series in labelled}
    if choice:
        _add_unlabelled_studies(dataset, [study for study in studies if _patient(study[0]) not in patients], choice)
    else:
        dataset.unlabelled = [_unlabelled(series, None) for series in found if _patient(series) not in patients]
    taken = set(map(id, [*used, *labelled]))
    if unused := [series for series in found if id(series) not in taken and _patient(series) in patients]:
        dataset.notes.append(_on_unused(unused, choice))
    dataset.problems += _unusable_files(archive, rejected)
    return dataset


def _add_studies(
    dataset: Dataset, choice: ChannelChoice, labelled: list[Series], studies: list[list[Candidate]]
) -> list[Series]:
    """Add a case or a problem for each labelled series, and return the series that became channels."""
    chosen, ids = [], set(map(id, labelled))
    for study in studies:
        drawn_on = [series for series in study if isinstance(series, Series) and id(series) in ids]
        fitting = [series for series in drawn_on if any(fits(choice, n, series) for n in range(len(choice.names)))]
        for series in drawn_on:
            stray = f"its labels were drawn on {title(series)}, which is none of the channels {', '.join(choice.names)}"
            if fitting and not any(series is one for one in fitting):
                dataset.notes.append(f"Left out {series.name}: {stray}.")
                continue
            try:
                channels = choose(replace(choice, labelled=None), study, partial(operator.is_, series))
                if channels.series[channels.labelled] is not series:
                    raise InputError(stray)
            except InputError as error:
                dataset.problems.append(Problem(series.name, series.info.scrub(str(error))))
            else:
                chosen.append(channels)
                dataset.cases.append(_case(series, channels))
    if chosen:
        modalities = statistics.mode(tuple(one.info.modality for one in channels.series) for channels in chosen)
        usual = statistics.mode(sorted(channels.labelled for channels in chosen))
        dataset.series, dataset.modalities = ChannelChoice(choice.names, usual, modalities), list(modalities)
    return [series for channels in chosen for series in channels.series]


def _add_unlabelled_studies(dataset: Dataset, studies: list[list[Candidate]], choice: ChannelChoice) -> None:
    for study in studies:
        try:
            channels = choose(dataset.series or choice, study, lambda _: True)
        except InputError as error:
            dataset.notes.append(f"Left out a study without labels: {error}.")
        else:
            dataset.unlabelled.append(_unlabelled(channels.series[channels.labelled], channels))


def _on_unused(unused: list[Series], choice: ChannelChoice | None) -> str:
    counts = Counter(map(title, unused))
    kinds = listed([f"{kind} ({count})" for kind, count in counts.most_common()])
    if choice:
        return f"Not used as channels are {len(unused)} other series of these patients: {kinds}."
    return (
        f"Left out {len(unused)} other series of these patients, with no RTSTRUCT or SEG: {kinds}. "
        "To learn from several series of a study, name them with --channels."
    )


def _case(series: Series, channels: Channels | None) -> Case:
    files = sorted(_image_files(series, channels) | {annotation.source.path for annotation in series.annotations})
    return Case(series.name, tuple(files), partial(_read, series, channels), _patient(series))


def _unlabelled(series: Series, channels: Channels | None) -> Unlabelled:
    folder = series.info.scrub(str(series.frames[0].source.path.parent))
    files, lack = sorted(_image_files(series, channels)), f"no RTSTRUCT or SEG refers to this series, in {folder}"
    return Unlabelled(series.name, tuple(files), (channels or series).read, _patient(series), lack)


def _image_files(series: Series, channels: Channels | None) -> set[Path]:
    return {frame.source.path for one in (channels.series if channels else [series]) for frame in one.frames}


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


def _patient(series: Candidate) -> str:
    assert series.info is not None
    return series.info.patient_id or series.info.study_uid or series.info.uid


def _read(series: Series, channels: Channels | None, wanted: Collection[str] | None) -> tuple[Volume, Structures]:
    return (channels or series).read(), read_labels(series, wanted)
