"""Starting from a trained bundle, whose labels and inputs may differ from the new data's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slicewise.inference.torch_runtime import load_network
from slicewise.networks import build_network, with_channels
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise_data.core.names import match_names

_INPUT_FIELDS = {
    *("channels", "window_range", "spacing", "interpolate_slices", "acquired_slices"),
    *("slice_size", "stretch", "planes", "neighbours", "patch_size", "suv"),
}


def inherited_fields(old: Plan, new: Plan) -> dict[str, Any]:
    """On the same kind of image, the network keeps seeing what it was trained on."""
    same_kind = (old.modality, old.space, old.image_channels) == (new.modality, new.space, new.image_channels)
    same_series = old.series and (new.series is None or new.series.names == old.series.names)
    kept = _INPUT_FIELDS | ({"series"} if same_series else set())
    # A short run cannot teach a network the coarse pass. One that knows it may have to drop it for a new lesion.
    if old.locating is None:
        kept |= {"locating"}
    return old.model_dump(include=kept) if same_kind else {}


def transfer_weights(source: Bundle, network: nn.Module, plan: Plan) -> None:
    """Copy all weights. A class keeps its outputs if its name is the same; a new class starts afresh."""
    old_plan, old, state = source.plan(), load_network(source).state_dict(), network.state_dict()
    # What depends on the number of classes shows in a network that has one more.
    larger = with_channels(source.network_definition(), old_plan.in_channels, old_plan.out_channels + 1)
    with torch.device("meta"):
        one_more = build_network(larger).state_dict()
    rows = _kept_outputs(old_plan, plan)
    for key, tensor in old.items():
        by_class = [axis for axis, size in enumerate(tensor.shape) if size != one_more[key].shape[axis]]
        if by_class:
            _copy_classes(tensor, state[key], by_class, rows, old_plan.out_channels)
        elif state[key].shape == tensor.shape:
            state[key].copy_(tensor)
        elif tensor.ndim > 1 and len(state[key]) == len(tensor):
            state[key].copy_(tensor.sum(dim=1, keepdim=True) / plan.in_channels)


def _copy_classes(old: Tensor, new: Tensor, axes: Sequence[int], rows: Mapping[int, int], old_classes: int) -> None:
    """Along `axes`, each class has a run of entries. `rows` gives the old class of each new one that is kept."""
    source, target = [torch.arange(size) for size in old.shape], [torch.arange(size) for size in old.shape]
    for axis in axes:
        run = old.shape[axis] // old_classes
        target[axis] = (run * torch.tensor(list(rows))[:, None] + torch.arange(run)).flatten()
        source[axis] = (run * torch.tensor(list(rows.values()))[:, None] + torch.arange(run)).flatten()
    new[torch.meshgrid(target, indexing="ij")] = old[torch.meshgrid(source, indexing="ij")]


def _kept_outputs(old_plan: Plan, plan: Plan) -> dict[int, int]:
    """For each output channel that the old network also had, its number there."""
    aliases = {value: traits.aliases for value, traits in old_plan.traits.items()}
    known = match_names(plan.labels.values(), old_plan.labels, aliases)
    rows: dict[int, int] = {}
    for values, channels in zip(plan.layer_values, plan.layer_channels, strict=True):
        kept = {
            plan.class_of[value]: old_plan.class_of[known[plan.labels[value]]]
            for value in values
            if plan.labels[value] in known
        }
        # A layer takes the background that its structures were learnt against.
        first = next(iter(kept.values()), 0)
        background = max(layer.start for layer in old_plan.layer_channels if layer.start <= first)
        rows |= {channels.start: background, **kept}
    return rows
