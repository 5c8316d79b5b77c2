"""The task behind `slicewise convert`: DICOM, or any other volume, as NIfTI with its labels, and as slices."""

import math
from dataclasses import dataclass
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
from slicewise_data.formats import format_of, write_labels
from slicewise_data.formats.nifti import write_array

SLICE_FORMATS = ("png", "npy")
# The Swin-Unet article's window.
_CT_WINDOW = (-200.0, 200.0)


@dataclass
class Converting(Task):
    structures: tuple[str, ...] = ()
    slices: str | None = None
    window: tuple[float, float] | None = None
    size: int | None = None

    name = "convert"

    @property
    def identity(self) -> str:
        return digest(self.structures, self.slices, self.window, self.size, __version__)

    def signature(self, item: Input) -> str:
        annotations = item.series.annotations if item.series else []
        return digest(super().signature(item), stamp(annotation.source.path for annotation in annotations))

    def screen(self, item: Input) -> None:
        if not item.series and format_of(item.files[0]) == "pictures":
            raise NotApplicableError("a 2D image needs no conversion")

    def file_names(self, item: Input) -> list[str]:
        if item.series:
            return [f"{item.key}/{name}" for name in ("image.nii.gz", "labels.nii.gz", "labels.json")]
        return [f"{item.key}.nii.gz"]

    def write_results(self, work: Work, volume: Volume) -> Row:
        item, labels = work.input, None
        image_name, *label_names = self.file_names(item)
        with atomic_path(self.output / image_name) as partial:
            voxels = volume.voxels[0] if len(volume.voxels) == 1 else np.moveaxis(volume.voxels, 0, -1)
            write_array(voxels, volume.affine, partial, volume.header)
        if item.series and item.series.annotations:
            from slicewise_data.dicom.annotations import read_labels

            try:
                labels = read_labels(item.series, {structure_key(name) for name in self.structures} or None)
            except InputError as error:
                work.failure = f"the image was written, but not its labels: {error}"
            else:
                write_labels(labels, self.output / label_names[0])
                write_json(self.output / label_names[1], labels.names)
        if self.slices:
            self._write_slices(work, volume, labels)
        sizes = {
            "modality": volume.modality,
            "shape": " x ".join(map(str, volume.shape)),
            "spacing_mm": " x ".join(f"{step:.4g}" for step in volume.spacing),
        }
        return sizes | {
            item.scrub(column): figure for column, figure in (measure(volume, labels) if labels else {}).items()
        }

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
