"""Between a Volume and MONAI's MetaTensor. The metadata is plain, so that a data loader can collate it."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from slicewise.transforms.slicing import neighbour_indices
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.volume import Volume

# The key under which a pipeline's dictionary may hold the Volume that its image was read as.
VOLUME = "volume"
# In the metadata of what `ToSlicesd` made: the plane of the slices.
SLICED = "sliced_along"
# In the metadata of what `ToModelGridd` made: the plan's `acquired_slices`.
ACQUIRED = "acquired_slices"


@dataclass
class Carried[T]:
    """Something large in a tensor's metadata. MONAI copies that deeply at each operation; this is shared instead."""

    value: T

    def __deepcopy__(self, _: Any) -> Carried[T]:
        return self


def tensor_of(volume: Volume) -> MetaTensor:
    """A (channels, i, j, k) MetaTensor, which shares the volume's memory where it can."""
    voxels = volume.voxels
    if voxels.dtype.kind == "u" and voxels.itemsize > 1:
        # torch can do next to nothing with its unsigned types above 8 bits.
        voxels = voxels.astype(np.float32)
    meta = {
        "spatial_shape": np.array(volume.shape),
        "original_affine": volume.affine,
        "original_channel_dim": 0,
        "filename_or_obj": volume.source,
    }
    for field in fields(volume):
        if isinstance(getattr(volume, field.name), str):
            meta[f"scan_{field.name}"] = getattr(volume, field.name)
    return MetaTensor(_shared(voxels), torch.tensor(volume.affine), meta)


def volume_of(tensor: MetaTensor, scan: Volume | None = None) -> Volume:
    """A tensor's voxels and affine, with what else is known of the scan that it came from."""
    if scan:
        return replace(scan, voxels=tensor.numpy(), affine=affine_of(tensor))
    known = {field.name: tensor.meta.get(f"scan_{field.name}") for field in fields(Volume)}
    facts: dict[str, Any] = {name: value for name, value in known.items() if value}
    return Volume(tensor.numpy(), affine_of(tensor), **facts)


def channel_first(value: Any) -> MetaTensor:
    """A MetaTensor as (channels, i, j, k), which notes its present grid as its scan's unless it knows another."""
    if not isinstance(value, MetaTensor):
        raise UsageError(f"an image must be a MetaTensor to be placed in the patient, not {type(value).__name__}")
    loaded = tuple(int(size) for size in value.meta.get("spatial_shape", ()))
    values = value.as_tensor()
    if not value.applied_operations:
        # LoadImaged gives no channel axis, or gives it last.
        if values.ndim == 3 and len(loaded) != 2:
            values = values[None]
        elif values.ndim == 4 and values.shape[:3] == loaded != values.shape[1:]:
            values = values.movedim(-1, 0)
    if values.ndim != 4:
        raise UsageError(
            f"an image must be (channels, i, j, k), not {tuple(values.shape)}; "
            "read it with LoadVolumed, or put EnsureChannelFirstd after LoadImaged"
        )
    tensor = derived(value, values, affine_of(value))
    if "original_affine" not in tensor.meta or len(loaded) != 3:
        tensor.meta |= {"original_affine": affine_of(value), "spatial_shape": np.array(values.shape[1:])}
    return tensor


def derived(parent: MetaTensor, values: np.ndarray | torch.Tensor, affine: np.ndarray) -> MetaTensor:
    """Other values on another grid, which keep their parent's scan and its record of transforms."""
    meta = {key: value for key, value in parent.meta.items() if key != "affine"}
    values = _shared(values) if isinstance(values, np.ndarray) else values
    return MetaTensor(values, torch.tensor(affine), meta, list(parent.applied_operations))


def affine_of(tensor: MetaTensor) -> np.ndarray:
    """From a tensor's voxel indices to RAS."""
    affine = np.asarray(tensor.affine, dtype=float)
    if affine.shape != (4, 4) or tensor.meta.get("space", "RAS") != "RAS":
        raise InputError("an image needs one 4x4 affine into RAS to be placed in the patient")
    return affine


def scan_geometry(tensor: MetaTensor) -> tuple[np.ndarray, tuple[int, ...]]:
    """The affine and shape of the scan that a tensor came from, under the keys that MONAI's readers use."""
    affine, shape = tensor.meta.get("original_affine"), tensor.meta.get("spatial_shape")
    if affine is None or shape is None:
        raise UsageError("a transform dropped the scan's geometry from the metadata, so the mask cannot be placed")
    return np.asarray(affine, dtype=float), tuple(int(size) for size in shape)


def with_neighbours(image: np.ndarray, axis: int, neighbours: int) -> np.ndarray:
    """A channel-first image in which each slice along a spatial axis also has the channels of its neighbours."""
    count = image.shape[axis + 1]
    sources = np.array([neighbour_indices(index, count, neighbours) for index in range(count)])
    return np.concatenate([image.take(indices, axis + 1) for indices in sources.T])


def _shared(array: np.ndarray) -> torch.Tensor:
    can_share = array.flags.writeable and min(array.strides) >= 0 and array.dtype.isnative
    return torch.from_numpy(array if can_share else array.astype(array.dtype.newbyteorder("=")))
