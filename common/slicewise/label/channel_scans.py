"""For a model of several series: all channels of the scan of which 3D Slicer shows one."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from slicewise.inference.segmenter import check_applicable
from slicewise.label.series_stores import PacsStore, SeriesStore
from slicewise.plan.plan import Plan
from slicewise_data import formats
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.files import atomic_path, digest
from slicewise_data.datasets.inputs import Input, find_inputs
from slicewise_data.dicom.archive import Rejected
from slicewise_data.dicom.channels import by_study, choose, study_of, title, to_fetch
from slicewise_data.dicom.headers import SeriesInfo
from slicewise_data.formats.nifti import write_array


def is_shown_for(plan: Plan, info: SeriesInfo) -> bool:
    """Whether the model's masks may lie on this series."""
    if plan.series:
        return plan.series.fits(plan.series.labelled or 0, info.modality, info.description, None)
    return info.modality in (("CT", "MR") if plan.modality == "unknown" else (plan.modality,))


@dataclass
class ChannelScans:
    """Keeps each study's channels as one NIfTI file. `export` is all that was found on disk; empty for a server."""

    store: SeriesStore
    export: Sequence[Input] = ()
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, image: Path, plan: Plan) -> Path:
        """The file with all channels for the store's copy of a series. Any other file stands for itself."""
        image_id = formats.stem_of(image)
        item = self.store.series_of(image_id) if image.parent.samefile(self.store.folder) else None
        if plan.series is None or item is None or item.info is None:
            return image
        listed = self._listed(item.info, plan.series)
        version = digest(plan.series.names, item.stamp(), [(other.name, other.stamp()) for other in listed])
        path = self.store.folder / "channels" / digest(plan.series.names) / image.name
        with self._lock:
            written = self.store.get_image_info(image_id).get("channels", {})
            if written.get(path.parent.name) != version or not path.exists():
                with self._fetched(listed) as inputs:
                    _write(item, inputs, plan, plan.series, path)
                self.store.update_image_info(image_id, {"channels": written | {path.parent.name: version}})
        return path

    def _listed(self, info: SeriesInfo, choice: ChannelChoice) -> list[Input]:
        """The series of the study that may be needed."""
        if not isinstance(self.store, PacsStore):
            images = [item for item in self.export if item.info and item.info.is_image]
            return [item for item in images if item.info and study_of(item.info) == study_of(info)]
        pacs = self.store.pacs
        needed = [info, *to_fetch(choice, pacs.series([info.study_uid])).get(info, [])]
        return [Input(one.uid, one.uid, "", info=one, version=digest(pacs.instance_uids(one))) for one in needed]

    @contextmanager
    def _fetched(self, listed: list[Input]) -> Iterator[list[Input]]:
        if not isinstance(self.store, PacsStore):
            yield listed
            return
        with TemporaryDirectory(prefix=".fetched-", dir=self.store.folder) as folder:
            self.store.pacs.fetch_each([item.info for item in listed if item.info], Path(folder))
            yield find_inputs(Path(folder))


def _write(shown: Input, inputs: list[Input], plan: Plan, choice: ChannelChoice, path: Path) -> None:
    opened = next((item.series for item in inputs if item.series and item.name == shown.name), None)
    if opened is None:
        raise InputError("the series is no longer one volume")
    rejected = [
        Rejected(item.source, item.error, item.info, item.part) for item in inputs if item.source and item.error
    ]
    studies = by_study([item.series for item in inputs if item.series], rejected)
    study = next(study for study in studies if any(volume is opened for volume in study))
    channels = choose(choice, study, lambda volume: volume is opened)
    if channels.series[channels.labelled] is not opened:
        raise NotApplicableError(f"the model's masks lie on {title(channels.series[channels.labelled])}; open that")
    volume = channels.read()
    # The file will no longer tell its units, or how much of each other its series cover.
    check_applicable(volume, plan)
    with atomic_path(path) as partial:
        write_array(np.moveaxis(volume.voxels, 0, -1), volume.affine, partial)
