"""Where the masks to be scored come from: a model, or a folder that any tool wrote."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from slicewise.inference.model import Model
from slicewise.inference.probability_maps import Pairs
from slicewise_data import formats
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures
from slicewise_data.core.text import name_key
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case
from slicewise_data.datasets.pairing import NameIndex, named

# A mask, and a function from the drawn labels to each value's probabilities beside them, where there are any.
Prediction = tuple[Structures, Callable[[np.ndarray], Iterator[tuple[int, Pairs]]] | None]


class Predictions(Protocol):
    @property
    def subject(self) -> str: ...

    def of(self, case: Case, image: Volume, labels: Mapping[int, str]) -> Prediction:
        """The mask on the image's grid. Its names, or failing those its values, identify its structures."""


@dataclass
class ModelPredictions:
    model: Model

    @property
    def subject(self) -> str:
        return " + ".join(bundle.root.name for bundle in self.model.bundles)

    def of(self, case: Case, image: Volume, labels: Mapping[int, str]) -> Prediction:
        mask, maps = self.model.segment_with_probabilities(image)
        return mask, maps.beside


class FolderPredictions:
    """A mask is found by its case's name: `CASE.nii.gz`, `CASE/mask.nii.gz`, or `CASE/STRUCTURE.nii.gz`."""

    def __init__(self, folder: Path) -> None:
        self.subject, files = folder.name, named(folder)
        if not files:
            raise UsageError(f"{folder} is neither a trained bundle nor a folder of masks")
        self._by_path = NameIndex(files)
        self._by_name = NameIndex((formats.stem_of(path), path) for _, path in files)
        self._by_folder = NameIndex((part, path) for name, path in files for part in name.split("/")[:-1])

    def of(self, case: Case, image: Volume, labels: Mapping[int, str]) -> Prediction:
        in_folder = self._by_folder.find(case.name)
        keys = {name_key(name) for name in labels.values()}
        if structures := [path for path in in_folder if name_key(formats.stem_of(path)) in keys]:
            masks = ((formats.stem_of(path), _read(path, image).voxels) for path in structures)
            return Structures.from_masks(masks, image.shape, image.affine), None
        found = (
            self._by_path.find(case.name)
            or self._by_name.find(case.name)
            or self._by_name.find(formats.stem_of(case.files[0]) if case.files[0].stem.startswith(case.name) else "")
            or [path for path in in_folder if formats.stem_of(path) in ("mask", "labels", "segmentation")]
        )
        if len(found) != 1:
            raise InputError(
                f"{len(found)} masks in {self.subject} have this case's name" if found else "there is no mask for it"
            )
        return _read(found[0], image), partial(self._probabilities, case, labels)

    def _probabilities(self, case: Case, labels: Mapping[int, str], drawn: np.ndarray) -> Iterator[tuple[int, Pairs]]:
        beside = [*self._by_folder.find(f"{case.name}.probabilities"), *self._by_folder.find(case.name)]
        for value in sorted(labels):
            for path in beside:
                if (
                    path.name == f"probability_{value}.nii.gz"
                    and (volume := formats.read_volume(path)).shape == drawn.shape
                ):
                    yield value, zip(volume.voxels[0].T, drawn.T, strict=True)


def _read(path: Path, image: Volume) -> Structures:
    return on_grid_of(formats.read_labels(path), image, path.name)
