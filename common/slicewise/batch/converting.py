"""The task behind `slicewise convert`: DICOM, or any other volume, as NIfTI with its labels, and as slices."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from slicewise import __version__
from slicewise.batch.ledger import Row
from slicewise.batch.measurements import measure
from slicewise.batch.task import Task, Work
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.files import atomic_path, digest, stamp, write_json
from slicewise_data.core.names import structure_key
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.inputs import Input
from slicewise_data.dicom.archive import StrayAnnotationError
from slicewise_data.dicom.series import Series
from slicewise_data.formats import TRAITS_FILE, format_of, structure_files, write_labels, write_structures, write_traits
from slicewise_data.formats.nifti import write_array

SLICE_FORMATS = ("png", "npy")
# The Swin-Unet article's window.
_CT_WINDOW = (-200.0, 200.0)


@dataclass
class Converting(Task):
    """`structures` limits the labels to those names. `window` and `size` apply to the `slices`."""

    structures: tuple[str, ...] = ()
    slices: str | None = None
    window: tuple[float, float] | None = None
    size: int | None = None

    name = "convert"

    @property
    def identity(self) -> str:
        """The options and the version."""
        return digest(self.structures, self.slices, self.window, self.size, __version__)

    def signature(self, item: Input) -> str:
        """Also changes when an RTSTRUCT or SEG of the series does."""
        annotations = item.series.annotations if item.series else []
        return digest(super().signature(item), stamp(annotation.source.path for annotation in annotations))

    def load(self, item: Input) -> Work:
        """Labels that fit no series are a failure, if a scan is left without any."""
        if isinstance(item.error, StrayAnnotationError):
            item = replace(item, error=InputError(str(item.error)))
        return super().load(item)

    def screen(self, item: Input) -> None:
        """Skip pictures."""
        if not item.series and format_of(item.files[0]) == "pictures":
            raise NotApplicableError("a 2D image needs no conversion")

    def file_names(self, item: Input) -> list[str]:
        """The image first. Files whose names depend on the content are claimed as they are written."""
        if item.series:
            return [f"{item.key}/{name}" for name in ("image.nii.gz", "labels.nii.gz", "labels.json", TRAITS_FILE)]
        return [f"{item.key}.nii.gz"]

    def write_results(self, work: Work, volume: Volume) -> Row:
        """Write the image, its labels and its slices, and return the sizes of the image and of each structure."""
        item, labels = work.input, None
        with atomic_path(self.output / self.file_names(item)[0]) as partial:
            voxels = volume.voxels[0] if len(volume.voxels) == 1 else np.moveaxis(volume.voxels, 0, -1)
            write_array(voxels, volume.affine, partial, volume.header)
        if item.series and item.series.annotations:
            labels = self._convert_labels(work, item.series)
        if self.slices:
            self._write_slices(work, volume, labels)
        sizes = {
            "modality": volume.modality,
            "shape": " x ".join(map(str, volume.shape)),
            "spacing_mm": " x ".join(f"{step:.4g}" for step in volume.spacing),
        }
        return sizes | (measure(volume, labels) if labels else {})

    def _convert_labels(self, work: Work, series: Series) -> Structures | None:
        from slicewise_data.dicom.annotations import read_labels

        try:
            labels = read_labels(series, {structure_key(name) for name in self.structures} or None)
        except InputError as error:
            work.failure = f"the image was written, but not its labels: {error}"
            return None
        work.notes += labels.notes
        found = set(map(structure_key, labels.names.values()))
        absent = [name for name in self.structures if structure_key(name) not in found]
        if absent:
            work.notes.append(f"not drawn: {', '.join(absent)}")
        if not labels.names:
            work.notes.append("no labels were written")
            return None
        _, map_name, names_name, traits_name = self.file_names(work.input)
        write_labels(labels, self.output / map_name)
        write_json(self.output / names_name, labels.names)
        write_traits(labels, self.output / traits_name)
        if len(labels.layers) > 1:
            folder = f"{work.input.key}/structures"
            work.entry.claim_more(structure_files(labels.names, folder).values())
            write_structures(labels, self.output / folder)
        return labels

    def _write_slices(self, work: Work, volume: Volume, labels: Structures | None) -> None:
        """Axial slices in the radiological view, windowed to 0..1 (npy) or 0..255 (PNG)."""
        import cv2

        from slicewise.transforms.resampling import resize

        order = AxisOrder.of(volume.affine, thick_axis_first=True)
        image = order.turn(volume.voxels[0])[:, ::-1, ::-1]
        is_ct = volume.modality == "CT" or volume.looks_like_ct()
        low, high = self.window or (_CT_WINDOW if is_ct else np.percentile(image[:, ::2, ::2], (0.5, 99.5)))
        shape = (self.size, self.size) if self.size else image.shape[1:]
        digits = max(4, math.ceil(math.log10(len(image))))
        kinds = ["images", "labels"] if labels else ["images"]
        names = {
            (kind, n): f"{work.input.key}/{kind}/{n:0{digits}d}.{self.slices}"
            for kind in kinds
            for n in range(len(image))
        }
        work.entry.claim_more(names.values())
        for (kind, number), name in names.items():
            if kind == "labels" and labels:
                drawn = np.ascontiguousarray(order.turn(labels.voxels)[number, ::-1, ::-1])
                pixels = cv2.resize(drawn, shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            else:
                scaled = ((image[number].astype(np.float32) - low) / max(high - low, 1e-12)).clip(0, 1)
                pixels = resize(scaled.astype(np.float32, order="C"), shape)
                pixels = np.rint(255 * pixels).astype(np.uint8) if self.slices == "png" else pixels
            with atomic_path(self.output / name) as partial:
                _write_slice(pixels, partial)


def _write_slice(pixels: np.ndarray, path: Path) -> None:
    from PIL import Image

    np.save(path, pixels) if path.suffix == ".npy" else Image.fromarray(pixels).save(path)
