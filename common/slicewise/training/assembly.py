"""Putting a trainer together from the plan, the prepared cases and the parts that train.json names."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, RandomizableTrait
from torch import Tensor, nn

from slicewise.inference.sliding import count_tiles
from slicewise.networks import build_network
from slicewise.networks.base import SliceNetwork
from slicewise.networks.imagenet import initialise_from_imagenet
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise.training.cache import CachedCase
from slicewise.training.engine import Parts, SliceTrainer
from slicewise.training.evaluator import CaseEvaluator, named_metrics
from slicewise.training.failures import blamed
from slicewise.training.finetune import transfer_weights
from slicewise.training.losses import LayeredLoss
from slicewise.training.processes import Processes
from slicewise.training.sampling import Patches
from slicewise.training.settings import Settings
from slicewise.training.slots import Slots
from slicewise.training.small_maps import use_small_map_convs
from slicewise.training.streams import suitable_streams
from slicewise.training.validation import Validator
from slicewise_data.core.errors import UsageError, describe

_log = logging.getLogger(__name__)
# With no limit given, a run lasts this many passes over the slices, within these numbers of steps.
_PASSES, _FEWEST_STEPS, _MOST_STEPS = 100, 4000, 40_000


def initial_network(definition: Mapping[str, Any], plan: Plan, settings: Settings, device: torch.device) -> nn.Module:
    """The network with its starting weights, on `device`."""
    torch.manual_seed(settings.seed)
    network = build_network(definition)
    if not isinstance(network, SliceNetwork):
        _check_fit(network, plan)
    if settings.finetune:
        transfer_weights(Bundle.find(settings.finetune), network, plan)
    elif settings.pretrained:
        initialise_from_imagenet(network, settings.pretrained if isinstance(settings.pretrained, Path) else None)
    network.to(device, memory_format=torch.channels_last).train()
    if isinstance(network, SliceNetwork):
        network.recompute_activations = settings.checkpointing
        if device.type == "cpu":
            use_small_map_convs(network)
    return network


def assemble(
    slots: Slots, network: nn.Module, cases: Sequence[CachedCase], plan: Plan, settings: Settings, processes: Processes
) -> SliceTrainer:
    """The engine, without its handlers. `slots` has been opened for this network."""
    if slots.build("network") is not network:
        raise UsageError("network has no effect unless it is @network_def; name the network in network_def")
    patches = Patches(cases, plan, settings, processes, slots.build("train#preprocessing"))
    _warn_of_fixed_steps(patches.transform)
    slots.provide("train#dataset", patches)
    loader = slots.build("train#dataloader")
    size = getattr(loader, "batch_size", None)
    if getattr(loader, "dataset", None) is not patches or not isinstance(size, int) or size < 1:
        raise UsageError('train#dataloader needs "dataset": "@train#dataset", and a batch_size of 1 or more')
    if isinstance(network, SliceNetwork) and settings.priors and not settings.finetune:
        network.set_priors(patches.log_shares(size))
    loss = slots.build("loss")
    if isinstance(loss, nn.Module):
        loss.to(processes.device)
    layered = LayeredLoss(loss, plan.layer_channels, settings.side_weight)
    streams = _streams(network, settings, processes)
    parts = Parts(network, layered, _optimizer(slots, network), loader, slots.build("train#inferer"), streams)
    per_step = size * settings.accumulation * streams * processes.count
    trainer = SliceTrainer(parts, settings, processes, *_lengths(cases, plan, settings, per_step))
    slots.provide("train#trainer", trainer)
    return trainer


def attach_handlers(
    slots: Slots, trainer: SliceTrainer, validator: Validator, plan: Plan, more: Sequence[Any]
) -> CaseEvaluator:
    """Attach the config's handlers, and `more`, to the trainer. Returns the evaluator, with its own attached."""
    has_handlers = bool(slots.parser.get("validate#handlers"))
    evaluator = CaseEvaluator(validator, plan, named_metrics(slots.build("validate#key_metric")), has_handlers)
    training, validating = [*slots.handlers("train#handlers"), *more], slots.handlers("validate#handlers")
    for slot, engine, handlers in (("train#handlers", trainer, training), ("validate#handlers", evaluator, validating)):
        with blamed(slot):
            for handler in handlers:
                handler.attach(engine)
    trainer.hand_over_schedule([*training, *validating])
    return evaluator


def _check_fit(network: nn.Module, plan: Plan) -> None:
    """Ours take any size and give logits of that size. Another network has to show that it does."""
    name, wanted = type(network).__name__, (1, plan.out_channels, *plan.patch_size)
    try:
        with torch.no_grad():
            logits = network.eval()(torch.zeros(1, plan.in_channels, *plan.patch_size))
    except Exception as error:  # A config can name any code.
        raise UsageError(
            f"{name} does not take {plan.in_channels} channel(s) of {list(plan.patch_size)} pixels; it must be 2D, "
            f"and may need another patch_size in the plan ({describe(error)[:160]})"
        ) from error
    found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if found != wanted:
        raise UsageError(f"{name} gives {found} for one patch, where the plan needs logits of the shape {wanted}")


def _warn_of_fixed_steps(transform: Compose) -> None:
    fixed = [type(step).__name__ for step in transform.flatten().transforms if not isinstance(step, RandomizableTrait)]
    if fixed:
        _log.warning("%s will change the training patches only: inference follows the plan.", ", ".join(fixed))


def _optimizer(slots: Slots, network: nn.Module) -> torch.optim.Optimizer:
    optimizer = slots.build("optimizer")
    held = set[Tensor]()
    for group in getattr(optimizer, "param_groups", ()):
        held.update(group["params"])
    if held.isdisjoint(network.parameters()):
        raise UsageError('optimizer must be a torch optimiser with "params": "$@network.parameters()"')
    return optimizer


def _streams(network: nn.Module, settings: Settings, processes: Processes) -> int:
    """A batch size that the user or a recipe chose is the whole step, unless they also ask for streams."""
    if processes.device.type == "cpu" and processes.count == 1:
        return settings.streams or (1 if settings.batch_size else suitable_streams(network))
    if (settings.streams or 1) > 1:
        raise UsageError("streams has no effect on a GPU or under torchrun; raise batch_size instead")
    return 1


def _lengths(cases: Sequence[CachedCase], plan: Plan, settings: Settings, patches_per_step: int) -> tuple[int, int]:
    """The steps of the run, and those of an epoch."""
    shapes = [case.array("classes").shape[:3] for case in cases]
    epoch_steps = settings.epoch_steps
    if epoch_steps == "slices":
        epoch_steps = math.ceil(sum(shape[0] for shape in shapes) / patches_per_step)
    steps_per_pass = sum(count_tiles(shape, plan) for shape in shapes) / patches_per_step
    by_data = int(np.clip(_PASSES * steps_per_pass, _FEWEST_STEPS, _MOST_STEPS))
    return settings.steps or (settings.epochs * epoch_steps if settings.epochs else by_data), epoch_steps
