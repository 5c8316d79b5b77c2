"""The scans without a label that a run may learn from."""

import logging
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from slicewise.plan.plan import Plan
from slicewise_data.core.errors import InputError, NotApplicableError, SlicewiseError, describe
from slicewise_data.core.files import digest
from slicewise_data.core.text import is_url
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, Unlabelled, listed, patient_in
from slicewise_data.datasets.inputs import Input, Selection, find_inputs, read_one

if TYPE_CHECKING:
    from slicewise_data.dicom.headers import SeriesInfo
    from slicewise_data.dicom.pacs import Pacs

_log = logging.getLogger(__name__)


def scans_in(source: str, plan: Plan, work: Path) -> list[Unlabelled]:
    """The scans in any input of `slicewise segment`. Those on a server are fetched into `work` as they are read."""
    if is_url(source):
        scans = list(_on_server(source, plan, work))
    else:
        selection = Selection(pictures=plan.space == "picture", channels=plan.image_channels, series=plan.series)
        # The run's own folders may lie inside the input.
        found = find_inputs(Path(source).expanduser(), selection, lambda path: path.resolve() == work.resolve())
        scans = [_of_input(item) for item in found if not isinstance(item.error, NotApplicableError)]
    if not scans:
        raise InputError("there is no scan in the input that unlabelled names")
    return scans


def usable(scans: Sequence[Unlabelled], labelled: Collection[Case], held_back: Collection[Case]) -> list[Unlabelled]:
    """The scans in a fixed, mixed order, less the `labelled` ones and those of the patients who are `held_back`."""
    files, patients = {_identity(case.files[:1]) for case in labelled}, {case.patient for case in held_back}
    distinct = {(_identity(scan.files), scan.name if _is_shared(scan) else ""): scan for scan in scans}
    # A case's first file is its image, or one of its slices.
    new = [scan for scan in distinct.values() if _is_shared(scan) or _identity(scan.files[:1]) not in files]
    if barred := [scan.name for scan in new if scan.patient in patients]:
        _log.info("Left out of the unlabelled scans, as their patients are there to be scored: %s.", listed(barred))
    return sorted((scan for scan in new if scan.patient not in patients), key=lambda scan: digest(scan.name))


def _identity(files: Sequence[Path]) -> tuple[Path, ...]:
    return tuple(path.resolve() for path in files)


def _is_shared(scan: Unlabelled) -> bool:
    """Whether its files do not tell it from other scans, as on a server or in a zip."""
    return not scan.files or scan.files[0].suffix.lower() == ".zip"


def _of_input(item: Input) -> Unlabelled:
    def read() -> Volume:
        try:
            return item.read()
        except SlicewiseError as error:
            raise InputError(item.reveal(describe(error))) from error

    patient = (item.info.patient_id or item.info.study_uid) if item.info else patient_in(Path(item.key).name)
    return Unlabelled(item.name, tuple(item.files), read, patient)


def _on_server(url: str, plan: Plan, work: Path) -> Iterator[Unlabelled]:
    from slicewise_data.dicom.pacs import Pacs

    pacs, modalities = Pacs(url), plan.series.modalities if plan.series else [plan.modality]
    groups: dict[str, list[SeriesInfo]] = {}
    for info in pacs.series():
        if info.modality in modalities:
            # A model of several series takes a study at a time.
            groups.setdefault(info.study_uid if plan.series else info.uid, []).append(info)
    for name, infos in groups.items():
        yield Unlabelled(name, (), partial(_fetched, pacs, infos, plan, work), infos[0].patient_id or name)


def _fetched(pacs: Pacs, infos: Sequence[SeriesInfo], plan: Plan, work: Path) -> Volume:
    with TemporaryDirectory(prefix=".fetched-", dir=work) as folder:
        for number, info in enumerate(infos):
            (own := Path(folder, str(number))).mkdir()
            pacs.fetch(info, len(pacs.instance_uids(info)), own)
        return read_one(Path(folder), plan.series)
