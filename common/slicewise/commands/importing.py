"""`slicewise import`: a checkpoint in the format that the Swin-Unet or ACSNet authors publish, as a bundle."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slicewise.inference.torch_runtime import read_weights
from slicewise.networks import build_network
from slicewise.plan.overrides import check_plan_overrides, overridden
from slicewise.plan.windows import parse_windows
from slicewise.store.bundle import Bundle
from slicewise.training.publish import TrainedModel, check_destination, publish, usage_hint
from slicewise_data.core.errors import InputError, UsageError

_log = logging.getLogger(__name__)
State = dict[str, Tensor]

# Published names to ours. Published decoders count from the deepest stage or the finest; ours do the opposite.
_SWIN_NAMES = (
    (r"patch_embed\.proj", "embed"),
    (r"patch_embed\.norm", "embed_norm"),
    (r"layers\.(\d)\.blocks", r"encoders.\1"),
    (r"layers\.(\d)\.downsample", r"merges.\1"),
    (r"norm", "bottleneck_norm"),
    *((rf"layers_up\.{up}\.blocks", f"decoders.{3 - up}") for up in (1, 2, 3)),
    *((rf"layers_up\.{up}\.upsample", f"expands.{2 - up}") for up in (1, 2)),
    (r"layers_up\.0", "expands.2"),
    *((rf"concat_back_dim\.{up}", f"joins.{3 - up}") for up in (1, 2, 3)),
    (r"norm_up", "head_norm"),
    (r"up", "head_expand"),
    (r"output", "classifier"),
)
_NON_LOCAL_PARTS = ((r"(g|phi)\.0", r"\1"), ("theta", "theta"), ("W", "out"))
_ACSNET_NAMES = (
    ("encoder1_conv", "encoder.resnet.conv1"),
    ("encoder1_bn", "encoder.resnet.bn1"),
    *((f"encoder{stage}", f"encoder.resnet.layer{stage - 1}") for stage in range(2, 6)),
    *((rf"decoder{stage}\.conv{conv}", f"decoders.{5 - stage}.{conv - 1}") for stage in range(1, 6) for conv in (1, 2)),
    *(
        (rf"sideout{stage}\.conv{conv}", f"sides.{5 - stage}.{2 * conv - 2}")
        for stage in range(2, 6)
        for conv in (1, 2)
    ),
    ("outconv", "head"),
    (r"gcm\.GCmodule\.([012])\.1", r"context.pooled.\1"),
    (r"gcm\.GCmodule\.3\.0", "context.attended.0"),
    *((rf"gcm\.GCmodule\.3\.2\.{theirs}", f"context.attended.2.{ours}") for theirs, ours in _NON_LOCAL_PARTS),
    (r"gcm\.GCoutmodel\.(\d)\.0", r"context.heads.\1"),
    *(
        (rf"asm{n}\.non_local\.{theirs}", f"non_locals.{4 - n}.{ours}")
        for n in range(1, 5)
        for theirs, ours in _NON_LOCAL_PARTS
    ),
    *((rf"asm{n}\.selayer\.fc", f"selections.{4 - n}.gate") for n in range(1, 5)),
)
_WHOLE_SLICES = {"window_range": (0, 1), "stretch": True, "interpolate_slices": False}


def import_checkpoint(
    name: str, checkpoint: Path, output: Path, labels: Sequence[str], overrides: Mapping[str, Any], overwrite: bool
) -> None:
    """Write `checkpoint` as a bundle of the template `name`. `overrides` changes the plan that is assumed."""
    output = output.resolve()
    check_destination(output, overwrite)
    check_plan_overrides(overrides)
    if not checkpoint.is_file():
        raise UsageError(f"the checkpoint {checkpoint} does not exist")
    published = read_weights(checkpoint)
    if not isinstance(published, dict) or not all(isinstance(tensor, Tensor) for tensor in published.values()):
        raise InputError(f"{checkpoint.name} is not a bare state dict")
    template = Bundle.find(name)
    try:
        state, options, fields = (_swin_unet if name == "swin_unet" else _acsnet)(published)
    except KeyError as error:
        raise InputError(f"{checkpoint.name} is no published {name} checkpoint: it lacks {error}") from error
    classes = options["out_channels"]
    if labels and len(labels) != classes - 1:
        raise UsageError(f"--labels gives {len(labels)} names, but the checkpoint has {classes - 1} structures")
    fields["labels"] = dict(enumerate(labels or [f"label_{value}" for value in range(1, classes)], start=1))
    if "window" in overrides:
        fields["channels"] = [{"window": window} for window in parse_windows(overrides["window"])]
    plan = overridden(fields, overrides)
    if plan.in_channels != options["in_channels"]:
        raise UsageError(
            f"the plan gives {plan.in_channels} input channel(s), but the checkpoint takes {options['in_channels']}"
        )
    definition = template.network_definition() | options
    network = build_network(definition)
    own = network.state_dict()
    needed = [key for key in own if "num_batches" not in key]
    wrong = [key for key in needed if key not in state or state[key].shape != own[key].shape]
    wrong += sorted(state.keys() - own.keys())
    if wrong:
        raise InputError(
            f"{checkpoint.name} does not fit {name}: {len(wrong)} missing, extra or misshapen tensor(s): {wrong[0]}"
        )
    network.load_state_dict(own | state)
    publish(TrainedModel(template, definition, plan, network.state_dict(), {}), output)
    _log.info("The published preprocessing is assumed. Check the result with slicewise evaluate.")
    _log.info("Wrote %s. %s", output, usage_hint(output))


def _swin_unet(published: State) -> tuple[State, dict[str, Any], dict[str, Any]]:
    buffers = ("attn_mask", "relative_position_index")
    kept = {key: tensor for key, tensor in published.items() if not key.endswith(buffers)}
    state = _renamed(kept, r"(module\.)?swin_unet\.", _SWIN_NAMES)
    # The published network copies a grey slice to three channels, which equals one channel with summed filters.
    state["embed.weight"] = state["embed.weight"].sum(dim=1, keepdim=True)
    state["classifier.weight"] = state["classifier.weight"].flatten(1)
    depths = []
    for stage in range(4):
        blocks = {key.split(".")[2] for key in state if key.startswith(f"encoders.{stage}.")}
        depths.append(len(blocks))
    window = (math.isqrt(len(state["encoders.0.0.attn.relative_position_bias_table"])) + 1) // 2
    options = {"in_channels": 1, "out_channels": len(state["classifier.weight"]), "depths": depths, "window": window}
    fields = {
        "modality": "CT",
        "hounsfield": True,
        "channels": [{"window": (-125, 275)}],
        "slice_size": (224, 224),
        "patch_size": (224, 224),
        # Finer than any scan, so that every slice is kept.
        "spacing": (0.01, 1, 1),
    }
    return state, options, _WHOLE_SLICES | fields


def _acsnet(published: State) -> tuple[State, dict[str, Any], dict[str, Any]]:
    state = _renamed(published, r"(module\.)?", _ACSNET_NAMES)
    if len(state["head.2.bias"]) == 1:
        # The softmax of (0, z) is the sigmoid of z.
        for key, tensor in state.items():
            if re.fullmatch(r"(head|sides\.\d)\.2\.(weight|bias)", key):
                state[key] = torch.cat([torch.zeros_like(tensor), tensor])
    options = {"in_channels": state["encoder.resnet.conv1.weight"].shape[1], "out_channels": len(state["head.2.bias"])}
    fields = {
        "modality": "picture",
        "space": "picture",
        "image_channels": 3,
        "channels": [{"source": source, "window": (0, 255)} for source in range(3)],
        "slice_size": (320, 320),
        "patch_size": (320, 320),
    }
    return state, options, _WHOLE_SLICES | fields


def _renamed(published: State, prefix: str, names: Sequence[tuple[str, str]]) -> State:
    """A name that no rule knows is kept, and then fails the strict load."""
    state = {}
    for key, tensor in published.items():
        bare = re.sub(f"^{prefix}", "", key)
        renamed = (re.sub(rf"^{theirs}(?=\.)", ours, bare) for theirs, ours in names)
        state[next((new for new in renamed if new != bare), key)] = tensor
    return state
