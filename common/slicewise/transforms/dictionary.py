"""MONAI dictionary transforms around the library's own steps. Each keeps a true affine, and works without a model."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform

from slicewise.inference import segmenter
from slicewise.inference.finishing import FinishLabelsd
from slicewise.inference.model import Model, as_volume
from slicewise.plan.plan import PLANE_AXES, Channel, Plan, Plane
from slicewise.plan.windows import parse_windows
from slicewise.transforms.grid import ModelGrid
from slicewise.transforms.placement import Placement, grid_affine, resampled, turned
from slicewise.transforms.tensors import (
    ACQUIRED,
    SLICED,
    VOLUME,
    Carried,
    affine_of,
    channel_first,
    derived,
    tensor_of,
    volume_of,
    with_neighbours,
)
from slicewise_data.core.errors import UsageError, unknown_name
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.core.volume import Volume

__all__ = ["FinishLabelsd", "LoadVolumed", "ToModelGridd", "ToSlicesd", "Windowd"]

type Data = Mapping[Hashable, Any]


class _Step(MapTransform):
    def __call__(self, data: Data) -> dict[Hashable, Any]:
        return {**data, **{key: self._apply(data[key], data) for key in self.key_iterator(data)}}

    def _apply(self, value: Any, data: Data) -> Any:
        raise NotImplementedError


class _SpatialStep(_Step, InvertibleTransform):
    """Records the grid that it left, to which `Invertd` then resamples. What it cropped away becomes 0."""

    def inverse(self, data: Data) -> dict[Hashable, Any]:
        """Back to the grid on which this transform found the image."""
        return {**data, **{key: self._undo(data[key]) for key in self.key_iterator(data)}}

    def _record(self, before: MetaTensor, after: MetaTensor, shape: Sequence[int], **more: Any) -> MetaTensor:
        # Invertd turns `mode` to nearest where it is asked to.
        details = {"affine": affine_of(before), "made": tuple(shape), "mode": "bilinear", **more}
        return self.push_transform(after, orig_size=tuple(before.shape[1:]), extra_info=details)

    def _undo(self, value: MetaTensor) -> MetaTensor:
        value = derived(value, value.as_tensor(), affine_of(value))
        record = self.pop_transform(value)
        details = record["extra_info"]
        if tuple(value.shape[1:]) != tuple(details["made"]):
            raise UsageError(f"{type(self).__name__} cannot be inverted for a tensor that is no longer on its grid")
        affine = np.asarray(details["affine"])
        slices = resampled(value, affine, record["orig_size"], str(details["mode"]))
        restored = derived(value, np.stack(list(slices), axis=1), affine)
        restored.meta.pop(SLICED, None)
        return restored


class LoadVolumed(_Step):
    """An image file, one DICOM series, a `Volume` or a MetaTensor, as a (channels, i, j, k) MetaTensor."""

    def _apply(self, value: Any, data: Data) -> MetaTensor:
        if isinstance(value, torch.Tensor | np.ndarray):
            return channel_first(value)
        tensor = tensor_of(as_volume(value))
        if not isinstance(value, Volume):
            tensor.meta["filename_or_obj"] = str(value)
        return tensor


class Windowd(_Step):
    """Clips a channel-first image to CT windows, and scales each to `output_range` as a channel of its own.

    `window` is `abdomen`, `lung`, `bone`, `brain`, `[lowest, highest]` in Hounsfield units, or several of those.
    """

    def __init__(
        self,
        keys: KeysCollection,
        window: Any = "abdomen",
        output_range: Sequence[float] = (0.0, 1.0),
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.windows, self.output_range = parse_windows(window), output_range

    def _apply(self, value: Any, data: Data) -> torch.Tensor:
        values = value.float() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value, np.float32))
        bottom, top = self.output_range
        shares = [(values.clamp(low, high) - low) / (high - low) for low, high in self.windows]
        return torch.cat(shares) * (top - bottom) + bottom


class ToModelGridd(_SpatialStep):
    """Orientation, cropping, windowing or normalisation, and resampling: (channels, z, y, x) with its affine.

    A `model` does this by its plan, and turns down a scan that is not for it. Without one, nothing is cropped,
    `spacing` is (z, y, x) in mm, and each `window` is scaled to run from -2 to 2; with none, channels are standardised.
    """

    def __init__(
        self,
        keys: KeysCollection,
        model: Model | None = None,
        spacing: Sequence[float] | None = None,
        window: Any = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if model and (spacing or window):
            raise UsageError("ToModelGridd takes either a model, whose plan has both, or a spacing and a window")
        self.model, self.spacing = model, spacing
        self.windows = parse_windows(window) if window else [None]

    def _apply(self, value: Any, data: Data) -> MetaTensor:
        before = channel_first(value)
        volume = volume_of(before, data.get(VOLUME))
        if self.model:
            plan = self.model.plan
            prepared = segmenter.prepare(volume, [plan], self.model.any_size)
            grid, image = prepared.grids[0], prepared.images[0]
        else:
            plan = self._plan_for(volume)
            grid = ModelGrid.of(volume, plan)
            image = grid.image(volume, plan)
        values = torch.from_numpy(image).float().movedim(-1, 0)
        after = derived(before, values, grid_affine(grid, volume.affine, volume.shape))
        after.meta[ACQUIRED] = plan.acquired_slices
        # A model judges its mask by the scan too. A data loader does not try to collate what is recorded here.
        scan = {VOLUME: Carried(volume)} if self.model else {}
        return self._record(before, after, grid.shape, **scan)

    def _plan_for(self, volume: Volume) -> Plan:
        sources = range(len(volume.voxels))
        fields = {
            "labels": {1: "any"},
            "modality": "unknown",
            "patch_size": (32, 32),
            "space": volume.space,
            "image_channels": len(sources),
            "channels": [Channel(source=source, window=window) for source in sources for window in self.windows],
            "spacing": self.spacing or AxisOrder.of(volume.affine).spacing(volume.affine).tolist(),
        }
        return Plan.parse(fields, "argument of ToModelGridd")


class ToSlicesd(_SpatialStep):
    """A channel-first volume as (slices, channels, height, width) along `plane`, with neighbours as more channels.

    A MetaTensor's affine says where the plane lies, and the result's maps (slice, row, column) to RAS.
    Any other array is taken as (channels, z, y, x).
    """

    def __init__(
        self, keys: KeysCollection, plane: Plane = "axial", neighbours: int = 0, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if plane not in PLANE_AXES:
            raise unknown_name("plane", plane, PLANE_AXES)
        self.plane, self.neighbours = plane, neighbours

    def _apply(self, value: Any, data: Data) -> torch.Tensor:
        axis = PLANE_AXES[self.plane]
        if not isinstance(value, MetaTensor):
            return self._cut(np.moveaxis(np.asarray(value), axis + 1, 1))
        before = channel_first(value)
        upright = Placement.of(before, bool(before.meta.get(ACQUIRED))).order(before)
        axes = [axis, *(other for other in range(3) if other != axis)]
        order = AxisOrder(tuple(upright.axes[at] for at in axes), tuple(upright.reversed[at] for at in axes))
        affine, shape = turned(affine_of(before), before.shape[1:], order)
        after = derived(before, self._cut(order.turn(before.numpy())), affine)
        after.meta[SLICED] = self.plane
        return self._record(before, after, shape)

    def _cut(self, stack: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(with_neighbours(stack, 0, self.neighbours).astype(np.float32)).movedim(1, 0)

    def _undo(self, value: MetaTensor) -> MetaTensor:
        count = self.get_most_recent_transform(value)["extra_info"]["made"][0]
        if value.shape[0] == value.shape[1] == count > 1:
            raise UsageError("ToSlicesd cannot be inverted where there are as many channels as slices")
        # Results come as a batch of slices, or with their channels first.
        values = value.as_tensor().movedim(0, 1) if len(value) == count else value.as_tensor()
        return super()._undo(derived(value, values, affine_of(value)))
