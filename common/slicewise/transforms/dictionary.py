"""MONAI dictionary transforms around the library's own steps. The inference config and MONAI Label chain them."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from slicewise.inference.model import Model, as_volume
from slicewise.plan.plan import Plane
from slicewise.transforms.slicing import along, neighbour_indices
from slicewise_data.core.volume import Volume


class _Step(MapTransform):
    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self.apply(data[key]) for key in self.key_iterator(data)}}

    def apply(self, value: Any) -> Any:
        raise NotImplementedError


class _ModelStep(_Step):
    def __init__(self, keys: KeysCollection, model: Model) -> None:
        super().__init__(keys)
        self.model = model


class LoadVolumed(_Step):
    """An image file, a folder with one DICOM series, or a `Volume`, as a (channels, i, j, k) MetaTensor."""

    def apply(self, value: Any) -> MetaTensor:
        volume = as_volume(value)
        # torch can do next to nothing with its unsigned types above 8 bits.
        voxels = (
            volume.voxels.astype(np.float32)
            if volume.voxels.dtype.kind == "u" and volume.voxels.itemsize > 1
            else volume.voxels
        )
        return with_source(np.require(voxels, requirements="W") if min(voxels.strides) >= 0 else voxels.copy(), volume)


class ToModelGridd(_ModelStep):
    """Orientation, cropping, windowing or normalisation, and resampling, by the plan: (channels, z, y, x)."""

    def apply(self, value: MetaTensor) -> MetaTensor:
        source: Volume = value.meta["source"].volume
        volume = Volume(
            value.numpy(), value.affine.numpy(), source.modality, source.space, source.source, header=source.header
        )
        prepared = self.model.prepare(volume)
        image = with_source(np.moveaxis(prepared.images[0], -1, 0), volume)
        image.meta["source"].grid = prepared.grids[0]
        return image


class ToSlicesd(_Step):
    """A (channels, z, y, x) image as a batch of slices along `plane`, with neighbouring slices as channels."""

    def __init__(self, keys: KeysCollection, plane: Plane = "axial", neighbours: int = 0) -> None:
        super().__init__(keys)
        self.plane, self.neighbours = plane, neighbours

    def apply(self, value: torch.Tensor) -> torch.Tensor:
        stack = along(np.moveaxis(value.numpy(), 0, -1), self.plane)
        groups = stack[[neighbour_indices(index, len(stack), self.neighbours) for index in range(len(stack))]]
        return torch.from_numpy(groups).movedim(-1, 2).flatten(1, 2).float()


class FinishLabelsd(_ModelStep):
    """The plan's clean-up, then the data set's own label values in place of class numbers."""

    def apply(self, value: MetaTensor) -> MetaTensor:
        volume = value.meta["source"].volume
        values = self.model.finish(value.meta["source"].prediction, volume).voxels
        return with_source(values[None] if values.itemsize == 1 else values[None].astype(np.int32), volume)


class _Source:
    """What later steps need of the scan. MONAI copies metadata deeply at each operation; this is shared instead."""

    def __init__(self, volume: Volume) -> None:
        self.volume = volume
        self.grid: Any = None
        self.prediction: Any = None

    def __deepcopy__(self, _: Any) -> _Source:
        return self


def with_source(array: np.ndarray, volume: Volume) -> MetaTensor:
    # MONAI Label restores a mask's geometry from the last two entries.
    meta = {"source": _Source(volume), "spatial_shape": volume.shape, "original_affine": volume.affine}
    return MetaTensor(torch.from_numpy(array), torch.from_numpy(volume.affine), meta)
