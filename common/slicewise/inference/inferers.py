"""Our inferer, and what lets MONAI's own inferers drive a network that takes slices with their neighbours."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SliceInferer

from slicewise.inference import segmenter
from slicewise.inference.finishing import PREDICTION, FinishLabelsd, label_tensor, listed, restored
from slicewise.inference.model import Model
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.inference.segmenter import Member, Prediction, Prepared
from slicewise.inference.torch_runtime import TorchPredictor
from slicewise.plan.plan import PLANE_AXES, Plan
from slicewise.transforms.placement import Placement
from slicewise.transforms.tensors import (
    SLICED,
    Carried,
    affine_of,
    channel_first,
    derived,
    scan_geometry,
    with_neighbours,
)
from slicewise_data.core.errors import UsageError
from slicewise_data.core.orientation import AxisOrder

_SLICES_PER_BATCH = 8


class VolumeInferer(Inferer):
    """Slides the network over every plane of the plan, whichever way the image's axes are stored.

    From a prepared (N, C, a, b, c) MetaTensor it makes logits on the same grid. Where `postprocessing` begins with
    `FinishLabelsd`, nothing needs those, and the volume streams to its scan's grid a slab at a time instead.
    """

    def __init__(self, model: Model, postprocessing: Any = None) -> None:
        self.model = model
        self.streams = any(isinstance(step, FinishLabelsd) for step in listed(postprocessing)[:1])

    def __call__(self, inputs: MetaTensor, network: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """`network` is a torch module, or a function from tiles to probabilities such as the model's own runtime."""
        if len(inputs) != 1:
            raise UsageError(f"VolumeInferer takes one scan at a time, not a batch of {len(inputs)}")
        image, plan = as_stack(inputs[0]), self.model.plan
        predict = TorchPredictor(network, plan, inputs.device) if isinstance(network, torch.nn.Module) else network
        members = [Member(plan, predict)]
        if self.streams:
            return standing_for(self.predict(image, members), image)[None]
        return self.logits(image, members)[None]

    def predict(self, image: MetaTensor, members: list[Member], maps: ProbabilityMaps | None = None) -> Prediction:
        """The prediction for one channel-first image, on its scan's grid."""
        plan = self.model.plan
        placement = Placement.of(image, plan.acquired_slices)
        if not placement.holds(image):
            return restored(self.logits(image, members), own_channels(image, plan), plan, maps)
        return segmenter.predict(self._prepared(image, placement), members, self.model.flips, maps)

    def logits(self, image: MetaTensor, members: list[Member]) -> MetaTensor:
        """The logarithm of each class's probability, on the grid of one channel-first image."""
        placement = Placement.of(image, self.model.plan.acquired_slices)
        scores = np.empty((self.model.plan.out_channels, *image.shape[1:]), np.float32)
        slices = segmenter.probabilities(self._prepared(image, placement), members, self.model.flips)
        for target, found in zip(placement.order(image).turn(scores).swapaxes(0, 1), slices, strict=True):
            target[:] = found
        return derived(image, torch.from_numpy(scores).clamp_(min=1e-12).log_(), affine_of(image))

    def _prepared(self, image: MetaTensor, placement: Placement) -> Prepared:
        values = own_channels(image, self.model.plan).as_tensor().cpu().half().numpy()
        upright = np.ascontiguousarray(np.moveaxis(placement.order(image).turn(values), 0, -1))
        return Prepared([replace(placement.grid, shape=upright.shape[:3])], [upright])


def standing_for(prediction: Prediction, image: MetaTensor) -> MetaTensor:
    """A tensor that carries a whole prediction to `FinishLabelsd`, and shows its first layer."""
    tensor = label_tensor(image, prediction.classes[0], scan_geometry(image)[0])
    tensor.meta[PREDICTION] = Carried(prediction)
    return tensor


def as_stack(image: Any) -> MetaTensor:
    """A prepared image with its channels first, also where `ToSlicesd` has made a batch of it."""
    image = channel_first(image)
    if SLICED not in image.meta:
        return image
    if image.applied_operations and image.applied_operations[-1]["class"] != "ToSlicesd":
        raise UsageError("a spatial transform after ToSlicesd loses the geometry; put it before")
    return derived(image, image.as_tensor().movedim(0, 1), affine_of(image))


def own_channels(image: MetaTensor, plan: Plan) -> MetaTensor:
    """The image with the plan's channels, without those of neighbouring slices that it may have been given."""
    count = len(plan.channels)
    if len(image) == count:
        return image
    if len(image) != plan.in_channels:
        raise UsageError(f"preprocessing gives {len(image)} channel(s), but the model takes {count}")
    return derived(image, image.as_tensor()[plan.neighbours * count :][:count], affine_of(image))


def stock_logits(inferer: Callable, image: MetaTensor, network: torch.nn.Module, plan: Plan) -> MetaTensor:
    """Run one of MONAI's inferers over a channel-first image. The network sees upright slices with their neighbours."""
    order = Placement.of(image, plan.acquired_slices).order(image)
    axis = _slice_axis(inferer, image, order, plan)
    inputs = image.numpy()
    if len(image) != plan.in_channels:
        inputs = with_neighbours(own_channels(image, plan).numpy(), axis, plan.neighbours)
        if order.reversed[order.axes.index(axis)]:
            inputs = inputs.reshape(-1, len(plan.channels), *inputs.shape[1:])[::-1].reshape(inputs.shape).copy()
    volume = torch.from_numpy(inputs).float()
    on_windows = _OnWindows(network, order, axis)
    with torch.inference_mode():
        if np.size(getattr(inferer, "roi_size", ())) == 2 and not isinstance(inferer, SliceInferer):
            logits = inferer(volume.movedim(axis + 1, 0), on_windows).movedim(0, axis + 1)
        else:
            logits = inferer(volume[None], on_windows)[0]
    if logits.shape[1:] != image.shape[1:]:
        raise UsageError("the inferer's output is not on the grid of its input, so the mask cannot be placed")
    return derived(image, logits.cpu().clone(), affine_of(image))


class _OnWindows:
    """A slice network as a function of 2D or 3D windows, which are cut from an image whose axes lie in any order."""

    def __init__(self, network: torch.nn.Module, order: AxisOrder, axis: int) -> None:
        self.network, self.order, self.axis = network, order, axis
        self.device = next(network.parameters()).device

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        if windows.ndim == 4:
            return self(windows.unsqueeze(self.axis + 2)).squeeze(self.axis + 2)
        upright_axis = 2 + self.order.axes.index(self.axis)
        stacks = np.moveaxis(self.order.turn(windows.cpu().numpy()), upright_axis, 1)
        slices = torch.from_numpy(stacks.copy()).flatten(0, 1)
        outputs = [self.network(batch.to(self.device)).float().cpu() for batch in slices.split(_SLICES_PER_BATCH)]
        logits = torch.cat(outputs).unflatten(0, stacks.shape[:2]).numpy()
        return torch.from_numpy(self.order.turn_back(np.moveaxis(logits, 1, upright_axis)).copy()).to(windows.device)


def _slice_axis(inferer: Any, image: MetaTensor, order: AxisOrder, plan: Plan) -> int:
    """The stored axis along which the inferer's slices are stacked."""
    window = list(np.atleast_1d(getattr(inferer, "roi_size", ())))
    if isinstance(inferer, SliceInferer):
        axis = inferer.spatial_dim
    elif len(window) == 3 and 1 in window:
        axis = window.index(1)
    else:
        axis = 0 if SLICED in image.meta else order.axes[PLANE_AXES[plan.planes[0]]]
    learnt = [0] if SLICED in image.meta else [order.axes[PLANE_AXES[plane]] for plane in plan.planes]
    if axis not in learnt or image.meta.get(SLICED, plan.planes[0]) not in plan.planes:
        raise UsageError(
            f"the inferer cuts along axis {axis}, but the network has learnt only from {' and '.join(plan.planes)} "
            f"slices, which preprocessing leaves along axis {order.axes[PLANE_AXES[plan.planes[0]]]}"
        )
    return axis
