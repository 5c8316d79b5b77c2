"""The task behind `slicewise segment`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from slicewise import __version__
from slicewise.batch.dicom_results import write_dicom, write_measurements
from slicewise.batch.ledger import Entry, Row
from slicewise.batch.measurements import UNIT, by_channel, channel_names, measure, measurement_columns
from slicewise.batch.report import write_report
from slicewise.batch.rows import cause_of, joined
from slicewise.batch.runner import find_scans
from slicewise.batch.task import Task, Work
from slicewise.inference import segmenter
from slicewise.inference.mask import Mask
from slicewise.inference.model import Model
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.reports.scene import Scene
from slicewise.reports.slices import as_script, named, slices_of
from slicewise_data.core.errors import NotApplicableError, unknown_name
from slicewise_data.core.files import atomic_path, digest
from slicewise_data.core.text import as_list
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.inputs import Input, Selection
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.formats import format_of, structure_files, write_structures

FORMATS = {"nifti": "mask.nii.gz", "seg": "seg.dcm", "rtstruct": "rtstruct.dcm", "sr": "sr.dcm"}
DICOM_FORMATS = ("seg", "rtstruct", "sr")
PROBABILITIES = "probabilities"
_CONFIDENCE_DIGITS = 3


def parse_formats(value: str | Sequence[str]) -> list[str]:
    """The formats that `--formats` names. A report refers to the SEG, so `sr` brings that with it."""
    formats = [name.lower() for name in as_list(value)]
    for name in formats or [""]:
        if name not in (*FORMATS, PROBABILITIES):
            raise unknown_name("format", name, (*FORMATS, PROBABILITIES))
    return sorted({*formats, "seg"} if "sr" in formats else set(formats))


def scans_for(model: Model, source: Path, output: Path, selection: Selection | None = None) -> list[Input]:
    """The inputs under `source`, with channels, studies and pictures as the model takes them."""
    plan = model.plan
    selection = replace(selection or Selection(), pictures=plan.space == "picture", channels=plan.image_channels)
    return find_scans(source, output, replace(selection, series=plan.series))


@dataclass
class Segmenting(Task):
    """`formats` applies to DICOM. An image file always gets its mask as NIfTI, and a picture as PNG."""

    model: Model
    formats: Sequence[str] = ("nifti", "seg", "rtstruct")

    name = "segment"

    @property
    def identity(self) -> str:
        """The model, and all that decides which scans it takes. Where it runs does not count."""
        options = {name: value for name, value in self.model.options.items() if name != "device"}
        plans = [plan.model_dump_json() for plan in self.model.plans]
        return digest(self.model.identity, plans, options, __version__)

    @property
    def producer(self) -> Producer:
        """What SEG and RTSTRUCT say that they were made by."""
        return Producer(__version__, self.model.identity)

    def start(self) -> None:
        """Load the model."""
        self.model.load()

    def screen(self, item: Input) -> None:
        """Turn down a series of another modality."""
        plan, modality = self.model.plan, item.info.modality if item.info else None
        if not (plan.series and modality in plan.series.modalities):
            segmenter.check_modality(modality, plan)

    def file_names(self, item: Input) -> list[str]:
        """The masks, the overlapping structures and the probabilities, as far as they are wanted."""
        folder = self._structures_folder(item)
        structures = structure_files(self.model.labels, folder) if folder else {}
        return [*self._mask_names(item).values(), *structures.values(), *self._probability_names(item).values()]

    def prepare(self, volume: Volume) -> Any:
        """The scan on the model's grid."""
        return self.model.prepare(volume)

    def compute_result(self, work: Work, volume: Volume) -> tuple[Any, Iterable]:
        """What `infer` gives, and the probability maps if they are wanted."""
        maps = ProbabilityMaps(self.model.plan) if PROBABILITIES in self.formats else None
        return self.infer(work.result, maps), maps or ()

    def infer(self, prepared: Any, maps: ProbabilityMaps | None) -> Any:
        """Run the network."""
        return self.model.predict(prepared, maps)

    def finish(self, inferred: Any, volume: Volume) -> Mask:
        """The mask. A scan that the model turns down raises `NotApplicableError`."""
        return self.model.finish(inferred, volume)

    def write_results(self, work: Work, volume: Volume) -> Row:
        """Write each output on its own, so that one that cannot be written costs no other."""
        inferred, probabilities = work.result
        # Here, clean-up runs beside the next scan's network.
        mask = self.finish(inferred, volume)
        figures = self._figures(volume, mask)
        writers = self._writers(work.input, volume, mask, probabilities, figures)
        refusals, failures = [], []
        for what, write in writers.items():
            try:
                write()
            except NotApplicableError as error:
                # The scan lacks something that the format needs, so trying again would not help.
                refusals.append(f"no {what} was written: {error}")
            except Exception as error:
                failures.append(f"the {what} could not be written: {cause_of(error, work.input)}")
        work.failure = joined(*refusals) if len(refusals) == len(writers) else joined(*failures)
        work.notes += refusals
        try:
            work.preview = as_script(named(slices_of(Scene(volume, mask)), mask.names))
        except Exception as error:
            work.notes.append(f"the report has no picture of it: {cause_of(error, work.input)}")
        work.colours = {name: list(self.model.plan.colour_of(value)) for value, name in mask.names.items()}
        return figures

    def measurement_columns(self) -> list[str]:
        """The scan's confidence, then each structure's size, mean intensity and confidence."""
        columns, channels = ["confidence"], channel_names(self.model.plan)
        for name in self.model.labels.values():
            columns += [*measurement_columns([name], self.model.plan.space, channels), f"{name}_confidence"]
        return [*columns, *by_channel(UNIT, channels)]

    def conclude(self, results: Sequence[tuple[Row, Entry]]) -> None:
        """Write the report."""
        write_report(self.output / "report.html", results)

    def _figures(self, volume: Volume, mask: Mask) -> Row:
        confidences = {f"{name}_confidence": mask.confidences.get(name) for name in mask.names.values()}
        row: Row = dict(measure(volume, mask, self.model.plan))
        for column, figure in ({"confidence": mask.confidence} | confidences).items():
            row[column] = None if figure is None else round(float(figure), _CONFIDENCE_DIGITS)
        names = " + ".join(bundle.root.name for bundle in self.model.bundles)
        return row | {"model": f"{names} ({self.model.identity[:8]})"}

    def _writers(
        self, item: Input, volume: Volume, mask: Mask, probabilities: Iterable, figures: Row
    ) -> dict[str, Callable]:
        """What writes each output, by what a row calls it."""
        derived = DerivedMask(item.series, mask, self.producer) if item.series else None
        writers: dict[str, Callable] = {}
        for kind, name in self._mask_names(item).items():
            if derived and kind == "sr":
                paths = self.output / item.key / FORMATS["seg"], self.output / name
                writers["SR"] = partial(write_measurements, derived, volume, self.model.plan, figures, *paths)
            elif derived and kind != "nifti":
                writers[kind.upper()] = partial(write_dicom, kind, derived, self.output / name)
            else:
                writers["NIfTI mask" if name.endswith(".nii.gz") else "mask"] = partial(mask.save, self.output / name)
        folder = self._structures_folder(item)
        if folder:
            writers["file of each structure"] = partial(write_structures, mask, self.output / folder)
        if PROBABILITIES in self.formats:
            writers["probabilities"] = partial(self._write_probabilities, item, volume, probabilities)
        return writers

    def _write_probabilities(self, item: Input, volume: Volume, probabilities: Iterable) -> None:
        from slicewise_data.formats.nifti import write_array

        names = self._probability_names(item)
        for value, probability in probabilities:
            with atomic_path(self.output / names[value]) as path:
                write_array(probability, volume.affine, path, volume.header)

    def _mask_names(self, item: Input) -> dict[str, str]:
        if item.info:
            return {kind: f"{item.key}/{name}" for kind, name in FORMATS.items() if kind in self.formats}
        return {"image": item.key + (".png" if format_of(item.files[0]) == "pictures" else ".nii.gz")}

    def _structures_folder(self, item: Input) -> str | None:
        """A label map cannot hold structures that overlap, so each then gets a file too."""
        if len(self.model.plan.layer_values) == 1 or (item.info and "nifti" not in self.formats):
            return None
        return f"{item.key}/structures" if item.info else f"{item.key}.structures"

    def _probability_names(self, item: Input) -> dict[int, str]:
        folder = item.key if item.info else f"{item.key}.probabilities"
        wanted = self.model.labels if PROBABILITIES in self.formats else ()
        return {value: f"{folder}/probability_{value}.nii.gz" for value in wanted}


def job_of(
    model: Model, output: Path, formats: str | None, descriptions: str | None, uids: str | None
) -> tuple[Segmenting, Selection]:
    """The task and the filters that a command's options ask for. None leaves a choice to the bundle's config."""
    if formats is None:
        formats = model.stored_option("formats") or "nifti,seg,rtstruct"
    descriptions = model.stored_option("series_description") if descriptions is None else descriptions
    uids = model.stored_option("series_uid") if uids is None else uids
    return Segmenting(output, model, parse_formats(formats)), Selection(as_list(descriptions), as_list(uids))
