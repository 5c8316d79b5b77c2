"""The task behind `slicewise segment`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slicewise import __version__
from slicewise.batch.ledger import Row
from slicewise.batch.measurements import measure, measurement_columns
from slicewise.batch.runner import find_scans
from slicewise.batch.task import Task, Work
from slicewise.inference import segmenter
from slicewise.inference.mask import Mask
from slicewise.inference.model import Model
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.reports.overlays import three_planes
from slicewise.reports.pages import data_url, render
from slicewise_data.core.errors import NotApplicableError, unknown_name
from slicewise_data.core.files import atomic_path, digest, write_text
from slicewise_data.core.text import as_list
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.inputs import Input, Selection
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.formats import format_of

FORMATS = {"nifti": "mask.nii.gz", "seg": "seg.dcm", "rtstruct": "rtstruct.dcm"}
PROBABILITIES = "probabilities"


def parse_formats(value: str | Sequence[str]) -> list[str]:
    formats = [name.lower() for name in as_list(value)]
    for name in formats or [""]:
        if name not in (*FORMATS, PROBABILITIES):
            raise unknown_name("format", name, (*FORMATS, PROBABILITIES))
    return sorted(set(formats))


def scans_for(model: Model, source: Path, output: Path, selection: Selection | None = None) -> list[Input]:
    kind = {"pictures": model.plan.space == "picture", "channels": model.plan.image_channels}
    return find_scans(source, output, replace(selection or Selection(), **kind))  # type: ignore[arg-type]


@dataclass
class Segmenting(Task):
    """`formats` applies to DICOM. An image file always gets its mask as NIfTI, and a picture as PNG."""

    model: Model
    formats: Sequence[str] = tuple(FORMATS)

    name = "segment"

    @property
    def identity(self) -> str:
        return digest(self.model.identity, sorted(self.formats), __version__)

    @property
    def producer(self) -> Producer:
        return Producer(__version__, self.model.identity)

    def start(self) -> None:
        self.model.load()

    def screen(self, item: Input) -> None:
        segmenter.check_modality(item.info.modality if item.info else None, self.model.plan)

    def file_names(self, item: Input) -> list[str]:
        return [*self._mask_names(item).values(), *self._probability_names(item).values()]

    def prepare(self, volume: Volume) -> Any:
        return self.model.prepare(volume)

    def compute_result(self, work: Work, volume: Volume) -> tuple[Any, Iterable]:
        maps = ProbabilityMaps(self.model.plan) if PROBABILITIES in self.formats else None
        return self.infer(work.result, maps), maps or ()

    def infer(self, prepared: Any, maps: ProbabilityMaps | None) -> Any:
        return self.model.predict(prepared, maps)

    def finish(self, inferred: Any, volume: Volume) -> Mask:
        return self.model.finish(inferred, volume)

    def write_results(self, work: Work, volume: Volume) -> Row:
        (inferred, probabilities), series = work.result, work.input.series
        # Here, clean-up runs beside the next scan's network.
        mask = self.finish(inferred, volume)
        derived = DerivedMask(series, mask, self.producer) if series else None
        names, refusals = self._mask_names(work.input), []
        for kind, name in names.items():
            try:
                _write_mask(kind, mask, derived, self.output / name)
            except NotApplicableError as error:
                refusals.append(f"no {kind.upper()} was written: {error}")
        if len(refusals) == len(names):
            work.failure = "; ".join(refusals)
        else:
            work.notes += refusals
        for value, probability in probabilities:
            from slicewise_data.formats.nifti import write_array

            with atomic_path(self.output / self._probability_names(work.input)[value]) as partial:
                write_array(probability, volume.affine, partial, volume.header)
        with atomic_path(work.entry.preview) as partial:
            partial.write_bytes(three_planes(volume, mask))
        return measure(volume, mask)

    def measurement_columns(self) -> list[str]:
        return measurement_columns(self.model.labels.values(), self.model.plan.space)

    def conclude(self, rows: list[Row], previews: list[Path]) -> None:
        order = {"failed": 0, "done": 1, "skipped": 2}
        studies = [
            {
                "row": row,
                "picture": data_url(preview.read_bytes()) if row["status"] == "done" and preview.exists() else None,
            }
            for row, preview in sorted(zip(rows, previews, strict=True), key=lambda pair: order[pair[0]["status"]])
        ]
        models = [bundle.root.name for bundle in self.model.bundles]
        write_text(
            self.output / "report.html", render("batch.html", studies=studies, plan=self.model.plan, models=models)
        )

    def _mask_names(self, item: Input) -> dict[str, str]:
        if item.series:
            return {kind: f"{item.key}/{name}" for kind, name in FORMATS.items() if kind in self.formats}
        return {"image": item.key + (".png" if format_of(item.files[0]) == "pictures" else ".nii.gz")}

    def _probability_names(self, item: Input) -> dict[int, str]:
        folder = item.key if item.series else f"{item.key}.probabilities"
        wanted = self.model.labels if PROBABILITIES in self.formats else ()
        return {value: f"{folder}/probability_{value}.nii.gz" for value in wanted}


def _write_mask(kind: str, mask: Mask, derived: DerivedMask | None, path: Path) -> None:
    if derived and kind == "seg":
        from slicewise_data.dicom.seg_writer import write_seg

        write_seg(derived, path)
    elif derived and kind == "rtstruct":
        from slicewise_data.dicom.rtstruct_writer import write_rtstruct

        write_rtstruct(derived, path)
    else:
        mask.save(path)
