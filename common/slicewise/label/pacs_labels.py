"""The SEGs and RTSTRUCTs on a DICOMweb server, fetched with the series that they were drawn on."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from slicewise_data.datasets.inputs import Input, find_inputs
from slicewise_data.dicom.archive import Archive
from slicewise_data.dicom.headers import IMAGE_MODALITIES, SeriesInfo
from slicewise_data.dicom.pacs import Pacs
from slicewise_data.dicom.references import Annotation


@dataclass
class PatientOnServer:
    """All series of one patient. Labels may lie in another study than their images."""

    pacs: Pacs
    series: list[SeriesInfo]

    @property
    def annotation_series(self) -> list[SeriesInfo]:
        """Those that hold RTSTRUCTs or SEGs."""
        return [info for info in self.series if info.modality in ("RTSTRUCT", "SEG")]

    @cached_property
    def annotation_uids(self) -> dict[SeriesInfo, list[str]]:
        """The instances in each of those."""
        return {info: self.pacs.instance_uids(info) for info in self.annotation_series}

    @contextmanager
    def labelled(self, wanted: Collection[SeriesInfo], scratch: Path) -> Iterator[Mapping[SeriesInfo, Input]]:
        """Those of the wanted series that people have labelled. Their files can be read within the block."""
        with TemporaryDirectory(prefix=".fetched-", dir=scratch) as name:
            folder, archive = Path(name), Archive()
            for number, (info, uids) in enumerate(self.annotation_uids.items()):
                self._fetch(info, len(uids), folder / f"labels-{number}")
            for path in folder.glob("*/*.dcm"):
                archive.add(path)
            meant: set[SeriesInfo] = set()
            for annotation in archive.annotations:
                series = self._may_be_drawn_on(annotation)
                if annotation.is_our_result or annotation.approval == "REJECTED" or series.isdisjoint(wanted):
                    annotation.source.path.unlink()
                else:
                    meant |= series
            # Also those that are not wanted, or their labels would be matched to another in their frame of reference.
            for number, info in enumerate(sorted(meant, key=lambda info: info.uid)):
                self._fetch(info, len(self.pacs.instance_uids(info)), folder / f"images-{number}")
            volumes = defaultdict(list)
            for item in find_inputs(folder):
                volumes[item.info].append(item)
            yield {
                info: found[0]
                for info in wanted
                if len(found := volumes[info]) == 1 and found[0].series and found[0].series.annotations
            }

    def _may_be_drawn_on(self, annotation: Annotation) -> set[SeriesInfo]:
        """The series that it names, or the images in its study if an anonymiser has broken its references."""
        named = {info for info in self.series if info.uid in annotation.series_uids}
        beside = {info for info in self.series if info.study_uid == annotation.info.study_uid}
        return named or {info for info in beside if info.modality in IMAGE_MODALITIES}

    def _fetch(self, info: SeriesInfo, count: int, folder: Path) -> None:
        folder.mkdir()
        self.pacs.fetch(info, count, folder)


def by_patient(pacs: Pacs, listed: Iterable[SeriesInfo]) -> dict[str, PatientOnServer]:
    """By PatientID. Where an anonymiser has emptied that, the study stands for the patient."""
    groups = defaultdict(list)
    for info in listed:
        groups[info.patient_id or info.study_uid].append(info)
    return {name: PatientOnServer(pacs, series) for name, series in groups.items()}
