"""Starting from a trained bundle, whose labels and inputs may differ from the new data's."""

from typing import Any

import torch

from slicewise.inference.torch_runtime import load_network
from slicewise.networks import build_network
from slicewise.networks.base import SliceNetwork
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise_data.core.names import match_names

_INPUT_FIELDS = {
    *("channels", "window_range", "spacing", "interpolate_slices", "acquired_slices"),
    *("slice_size", "stretch", "planes", "neighbours", "patch_size"),
}


def inherited_fields(old: Plan, new: Plan) -> dict[str, Any]:
    """On the same kind of image, the network keeps seeing what it was trained on."""
    same_kind = (old.modality, old.space, old.image_channels) == (new.modality, new.space, new.image_channels)
    return old.model_dump(include=_INPUT_FIELDS) if same_kind else {}


def transfer_weights(source: Bundle, network: SliceNetwork, plan: Plan) -> None:
    """Copy all weights. A class keeps its outputs if its name is the same; a new class starts afresh."""
    old_plan, old, state = source.plan(), load_network(source).state_dict(), network.state_dict()
    with torch.device("meta"):
        one_more = build_network(
            {**source.network_definition(), "out_channels": old_plan.out_channels + 1}
        ).state_dict()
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
        rows |= {channels.start: max(layer.start for layer in old_plan.layer_channels if layer.start <= first), **kept}
    for key, tensor in old.items():
        if one_more[key].shape != tensor.shape:
            by_class = tensor.unflatten(0, (old_plan.out_channels, -1))
            state[key].unflatten(0, (plan.out_channels, -1))[list(rows)] = by_class[list(rows.values())]
        elif state[key].shape != tensor.shape:
            state[key].copy_(tensor.sum(dim=1, keepdim=True) / plan.in_channels)
        else:
            state[key].copy_(tensor)
