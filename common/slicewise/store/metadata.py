"""What metadata.json says of a network's input and output, in the terms of MONAI's bundle specification."""

from typing import Any

from slicewise.plan.plan import Plan


def inert(text: str) -> str:
    """MONAI would run text that starts with one of these as code, a reference or a macro."""
    return text.lstrip("$@% ")


def data_format(plan: Plan) -> dict[str, Any]:
    """The `network_data_format` of a model with this plan."""
    inputs = []
    for offset in range(-plan.neighbours, plan.neighbours + 1):
        for channel in plan.channels:
            scaling = "window {:g} to {:g}".format(*channel.window) if channel.window else "standardised"
            inputs.append(f"slice {offset:+d}, image channel {channel.source}, {scaling}")
    names = {value: inert(name) for value, name in plan.labels.items()}
    outputs = ["background"] * plan.out_channels
    for value, number in plan.class_of.items():
        outputs[number] = names[value]
    patch = {"type": "image", "spatial_shape": list(plan.patch_size), "dtype": "float32", "is_patch_data": True}
    image = {
        # The network is given scaled values, never Hounsfield units.
        "format": "magnitude",
        "modality": "n/a" if plan.modality == "unknown" else inert(plan.modality),
        "num_channels": plan.in_channels,
        "value_range": list(plan.window_range) if all(channel.window for channel in plan.channels) else [],
        "channel_def": _numbered(inputs),
    }
    pred: dict[str, Any] = {
        # Of `labels` the largest channel wins; several `classes` may hold at once, here one in each layer.
        "format": "labels" if len(plan.layer_values) == 1 else "classes",
        "num_channels": plan.out_channels,
        "value_range": [],
        "channel_def": _numbered(outputs),
    }
    mask = {
        "type": "image",
        "format": "segmentation",
        "num_channels": 1,
        "spatial_shape": ["*", "*", "*"],
        "dtype": "uint8" if max(names) < 256 else "int32",
        "value_range": [0, max(names)],
        "is_patch_data": False,
        "channel_def": {"0": "background"} | {str(value): names[value] for value in sorted(names)},
    }
    return {
        "inputs": {"image": patch | image},
        "outputs": {"pred": patch | pred},
        "post_processed_outputs": {"pred": mask},
    }


def _numbered(channels: list[str]) -> dict[str, str]:
    return {str(number): text for number, text in enumerate(channels)}
