"""From whatever an inferer and stock transforms made of a scan to its mask on the scan's own grid."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Compose, Invertd, MapTransform

from slicewise.inference import segmenter
from slicewise.inference.model import Model
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.inference.segmenter import Prediction
from slicewise.inference.sliding import likely_classes
from slicewise.plan.plan import Plan
from slicewise.transforms.placement import Placement, resampled
from slicewise.transforms.tensors import SLICED, VOLUME, affine_of, derived, scan_geometry
from slicewise_data.core.boxes import relabel
from slicewise_data.core.errors import UsageError
from slicewise_data.core.volume import Volume, largest_shift

# The key of a `Carried`: in the metadata of a tensor that only stands for it, or in a pipeline's dictionary.
PREDICTION = "prediction"


class FinishLabelsd(MapTransform):
    """A network's output as one (1, i, j, k) map of label values on its scan's own grid, after the plan's clean-up.

    It takes logits, probabilities, one-hot channels or a map of channel numbers, on any grid. The `Mask`, with every
    layer and its confidence, is added under `<key>_mask`. Without a `model`, channel n becomes value n.
    """

    def __init__(
        self, keys: KeysCollection, model: Model | None = None, clean: bool = True, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.model, self.clean = model, clean

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """The dictionary with each of `keys` finished."""
        finished = dict(data)
        for key in self.key_iterator(data):
            pred = placed(data[key], data.get("image"))
            affine = data[VOLUME].affine if VOLUME in data else scan_geometry(pred)[0]
            if self.model is None:
                channels = len(pred) if len(pred) > 1 else int(pred.max()) + 1
                (values,) = _classes(pred, [slice(0, max(channels, 2))], False)
            else:
                plan = self.model.plan
                if not self.clean:
                    plan = plan.model_copy(update={"keep_largest": [], "closing": []})
                least = data.get("min_confidence", self.model.min_confidence)
                mask = segmenter.finish(_prediction(pred, data, plan), _scan(pred, data), plan, least)
                # Stock transforms may have moved the image before ToModelGridd saw it.
                mask.affine = affine
                finished[f"{key}_mask"], values = mask, mask.voxels
            finished[key] = label_tensor(pred, values, affine)
        return finished


class ChannelNumbersd(MapTransform):
    """A finished label map on its scan's grid, with each structure numbered as `channel_def` in metadata.json does."""

    def __init__(self, keys: KeysCollection, model: Model) -> None:
        super().__init__(keys)
        self.model = model

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """The dictionary with each of `keys` renumbered."""
        renumbered = dict(data)
        for key in self.key_iterator(data):
            pred = placed(data[key], None)
            affine, shape = scan_geometry(pred)
            numbers = relabel(values_on_grid(pred, affine, shape, self.model.labels), self.model.plan.class_of)
            renumbered[key] = label_tensor(pred, numbers, affine)
        return renumbered


def listed(transform: Any) -> list[Any]:
    """A Compose, a list of transforms, one transform or none, as a flat list."""
    return list(Compose(transform or ()).flatten().transforms) if transform is not None else []


def finishing_steps(postprocessing: Any, model: Model) -> tuple[list[Any], FinishLabelsd, list[Any]]:
    """A config's postprocessing as the steps before `FinishLabelsd`, that step, and those after it."""
    steps = listed(postprocessing)
    for index, step in enumerate(steps):
        if isinstance(step, FinishLabelsd) and step.model and "pred" in step.keys:
            # The mask now lies where Invertd would bring it, and Invertd would take it for one on the model's grid.
            after = [later for later in steps[index + 1 :] if not (isinstance(later, Invertd) and "pred" in later.keys)]
            return steps[:index], step, after
    return steps, FinishLabelsd("pred", model, clean=False), []


def placed(pred: Any, image: Any) -> MetaTensor:
    """A channel-first result with its geometry. One that has none must have the shape of the image."""
    knows_scan = isinstance(pred, MetaTensor) and "original_affine" in pred.meta
    if not knows_scan and isinstance(image, MetaTensor) and np.shape(pred)[1:] == image.shape[1:]:
        if isinstance(pred, MetaTensor) and pred.applied_operations:
            raise UsageError("'pred' was moved after it had lost its geometry, so the mask cannot be placed")
        pred = derived(image, pred.as_tensor() if isinstance(pred, MetaTensor) else pred, affine_of(image))
    if not isinstance(pred, MetaTensor) or pred.ndim != 4:
        raise UsageError("'pred' is no (channels, i, j, k) MetaTensor after the transforms, so it cannot be placed")
    return pred


def label_tensor(parent: MetaTensor, values: np.ndarray, affine: np.ndarray) -> MetaTensor:
    """A label map on its scan's grid as a tensor with one channel, and with no transform left to invert."""
    tensor = derived(parent, values[None] if values.itemsize == 1 else values[None].astype(np.int32), affine)
    tensor.applied_operations = []
    tensor.meta.pop(PREDICTION, None)
    tensor.meta.pop(SLICED, None)
    return tensor


def values_on_grid(pred: MetaTensor, affine: np.ndarray, shape: Sequence[int], labels: Iterable[int]) -> np.ndarray:
    """The (i, j, k) label map that a tensor holds, back on the scan's grid if a transform has moved it."""
    if len(pred) != 1:
        raise UsageError(f"after FinishLabelsd, 'pred' must stay one label map, but it has {len(pred)} channels")
    if tuple(pred.shape[1:]) == tuple(shape) and largest_shift(tuple(shape), affine, affine_of(pred)) < 0.01:
        values = pred.numpy()[0]
    else:
        values = np.concatenate(list(resampled(pred, affine, shape, "nearest")))
    known = [0, *labels]
    if not np.isin(values, known).all():
        raise UsageError(f"a transform after FinishLabelsd left values other than the model's, which are {known}")
    return values.astype(np.min_scalar_type(max(known)), copy=False)


def probability_slices(pred: MetaTensor, placement: Placement, layers: Sequence[slice]) -> Iterator[np.ndarray]:
    """(classes, y, x) probabilities for each z of the grid, from any form that a network's output may have by now."""
    backgrounds = np.zeros(layers[-1].stop, np.float32)
    backgrounds[[channels.start for channels in layers]] = 1
    probabilities = _probabilities(pred.as_tensor().detach().float().cpu(), layers)
    return placement.slices(derived(pred, probabilities, affine_of(pred)), backgrounds.tolist())


def restored(pred: MetaTensor, image: Any, plan: Plan, maps: ProbabilityMaps | None = None) -> Prediction:
    """The prediction that a network's output stands for. `image` is what the network was given."""
    placement = Placement.of(pred, plan.acquired_slices)
    slices = probability_slices(pred, placement, plan.layer_channels)
    if isinstance(image, MetaTensor) and image.ndim == 4 and len(image) == len(plan.channels):
        seen = np.moveaxis(np.stack(list(placement.slices(image, plan.fill))), 1, -1).astype(np.float16)
    else:
        seen = np.zeros((*placement.grid.shape, len(plan.channels)), np.float16)
    return segmenter.restored(maps.keeping(slices, placement.grid) if maps else slices, seen, placement.grid, plan)


def _scan(pred: MetaTensor, data: Mapping[Hashable, Any]) -> Volume:
    """A model judges a mask by its scan too."""
    if VOLUME in data:
        return data[VOLUME]
    for operation in getattr(data.get("image"), "applied_operations", pred.applied_operations):
        if VOLUME in operation.get("extra_info", {}):
            return operation["extra_info"][VOLUME].value
    raise UsageError(f"FinishLabelsd needs the scan: prepare 'image' with ToModelGridd, or give it as '{VOLUME}'")


def _prediction(pred: MetaTensor, data: Mapping[Hashable, Any], plan: Plan) -> Prediction:
    if PREDICTION in pred.meta:
        return pred.meta[PREDICTION].value
    if PREDICTION in data:
        # Confidence rests on the network's own probabilities, which an argmax since has turned into certainty.
        return replace(data[PREDICTION].value, classes=_classes(pred, plan.layer_channels, plan.acquired_slices))
    return restored(pred, data.get("image"), plan)


def _classes(pred: MetaTensor, layers: Sequence[slice], acquired_slices: bool) -> list[np.ndarray]:
    placement = Placement.of(pred, acquired_slices)
    slices = probability_slices(pred, placement, layers)
    likely = ([likely_classes(scores[channels]) for channels in layers] for scores in slices)
    return placement.grid.restore(likely, len(layers))


def _probabilities(values: torch.Tensor, layers: Sequence[slice]) -> torch.Tensor:
    count, low, high = layers[-1].stop, float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise UsageError("'pred' holds values that are not finite")
    if len(values) == 1 and low >= 0 and high < count and torch.equal(values, values.round()):
        values, high = (values == torch.arange(count).reshape(-1, 1, 1, 1)).float(), 1
    if len(values) != count:
        raise UsageError(f"'pred' must have the network's {count} channels, or be one map of their numbers")
    if low < 0 or high > 1 + 1e-3:
        return torch.cat([values[channels].softmax(dim=0) for channels in layers])
    if len(layers) > 1 and values.sum(dim=0).max() <= 1 and torch.equal(values, values.round()):
        raise UsageError("this model's structures overlap, which an argmax would lose; leave that to FinishLabelsd")
    parts = []
    for channels in layers:
        part = values[channels].clone()
        # Where a transform has left no class at all, there is background.
        part[0] += part.sum(dim=0) == 0
        parts.append(part / part.sum(dim=0))
    return torch.cat(parts)
