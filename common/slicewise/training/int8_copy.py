"""The quicker 8-bit copy of a trained network, which is kept only if it costs each structure next to nothing."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from slicewise.inference.sliding import Predictor
from slicewise.inference.torch_runtime import TorchPredictor
from slicewise.networks.base import SliceNetwork
from slicewise.networks.int8 import in_int8
from slicewise.plan.plan import Plan
from slicewise.system.privacy import without_telemetry
from slicewise.system.processor import has_int8_kernels
from slicewise.training.cache import CachedCase
from slicewise.training.engine import SliceTrainer
from slicewise.training.sampling import Patches
from slicewise.transforms.grid import IGNORED
from slicewise_data.core.errors import describe
from slicewise_data.datasets import Case

if TYPE_CHECKING:
    import openvino as ov

_log = logging.getLogger(__name__)
_MOST_DICE_LOST = 0.003
# Scribbles keep away from outlines, so the two networks' masks are also compared with each other.
_LEAST_AGREEMENT = 0.95
# Added to both sides of each Dice, so that a few pixels of a structure that is hardly found decide nothing.
_STRAY_PIXELS = 100
_EXAMPLES, _BATCH = 64, 32
_PATCHES_PER_STRUCTURE, _FEWEST_PATCHES, _MOST_PATCHES = 48, 192, 640
_MOST_VOLUMES = 8
# A shorter run has better uses for its time, and one of fewer steps is a trial.
_SHORTEST_RUN, _FEWEST_STEPS = 180, 200
_SHARE_OF_RUN, _LEAST_SECONDS, _MOST_SECONDS = 0.025, 10, 40


@dataclass(frozen=True)
class Int8Copy:
    """The converted network, and the most Dice that any structure lost by it."""

    graph: ov.Model
    dice_lost: float


def seconds_for_int8(network: nn.Module, minutes: float | None) -> float:
    """How much of a run's time to set aside for the copy; 0 if it gets none."""
    seconds = math.inf if minutes is None else 60 * minutes
    gains = isinstance(network, SliceNetwork) and network.gains_from_int8 and has_int8_kernels()
    if not gains or seconds < _SHORTEST_RUN:
        return 0
    needed = float(np.clip(_SHARE_OF_RUN * seconds, _LEAST_SECONDS, _MOST_SECONDS))
    return needed if torch.get_num_threads() > 1 else 1.6 * needed


def trial_cases(validation: Sequence[Case], plan: Plan) -> Sequence[Case]:
    """As many validation cases as the copy's trial needs."""
    return validation[: _MOST_PATCHES if plan.space == "picture" else _MOST_VOLUMES]


def int8_copy(
    network: nn.Module, trainer: SliceTrainer, validation: Sequence[CachedCase], deadline: float
) -> Int8Copy | None:
    """Take the ranges from the training patches, and compare the copy with `network` on the validation cases."""
    if trainer.steps < _FEWEST_STEPS or trainer.diverged:
        return None
    learnt = trainer.loader.dataset
    try:
        trial = Patches(_holding_all(validation, learnt.cases), learnt.plan, learnt.settings, learnt.processes, None)
        return _tried(network, learnt, trial, deadline)
    except Exception as error:  # No fault in a mere speed-up may cost the trained weights.
        _log.warning("The network could not be made quicker with 8-bit integers: %s", describe(error)[:200])
        return None


def _holding_all(validation: Sequence[CachedCase], training: Sequence[CachedCase]) -> list[CachedCase]:
    """The validation cases, and the training cases with a structure that none of those has."""

    def structures(case: CachedCase) -> set[int]:
        return set(case.array("points")[:, 0].tolist())

    validated = set[int]().union(*map(structures, validation))
    return [*validation, *(case for case in training if not case.is_guessed and structures(case) - validated)]


def _tried(network: nn.Module, examples: Patches, trial: Patches, deadline: float) -> Int8Copy | None:
    with without_telemetry():
        from slicewise.inference.openvino_runtime import OpenVinoPredictor, converted

    plan = trial.plan
    graph = converted(in_int8(network, examples.batch(0, _EXAMPLES)["image"]), plan)
    exact = TorchPredictor(network, plan, torch.device("cpu"), torch.float32)
    counts = _overlaps(trial, [exact, OpenVinoPredictor(graph, plan, "float32")], deadline)
    before, after, agreement = (2 * counts[:, 0] + _STRAY_PIXELS) / (counts[:, 1] + _STRAY_PIXELS)
    lost = before - after
    harmed = [
        plan.labels[value]
        for value, channel in plan.class_of.items()
        if lost[channel] >= _MOST_DICE_LOST or agreement[channel] < _LEAST_AGREEMENT
    ]
    if harmed:
        _log.info("In 8-bit integers it would be quicker but lose accuracy on %s; it stays exact.", ", ".join(harmed))
        return None
    return Int8Copy(graph, max(0.0, *(float(lost[channel]) for channel in plan.class_of.values())))


def _overlaps(trial: Patches, predictors: Sequence[Predictor], deadline: float) -> np.ndarray:
    """(pairs, 2, channels): the pixels that two masks share, and their sizes added up.

    The pairs are the labels with each predictor's masks, and those with each other.
    """
    plan = trial.plan
    patches = int(np.clip(_PATCHES_PER_STRUCTURE * len(plan.labels), _FEWEST_PATCHES, _MOST_PATCHES))
    counts = np.zeros((3, 2, plan.out_channels), np.int64)
    for number in range(patches // _BATCH):
        if number * _BATCH >= patches / 2 and time.monotonic() > deadline:
            break
        batch = trial.batch(number, _BATCH)
        labels, is_drawn = batch["label"].numpy(), ~batch["unknown"].numpy()
        scores = [predict(batch["image"].contiguous().numpy()) for predict in predictors]
        for layer, channels in enumerate(plan.layer_channels):
            drawn, first, second = labels[:, layer], *(each[:, channels].argmax(axis=1) for each in scores)
            for own, channel in enumerate(range(channels.start + 1, channels.stop), start=1):
                known = (drawn != IGNORED) & is_drawn[:, channel, None, None]
                truth, one, other = drawn == own, first == own, second == own
                for pair, (a, b) in enumerate([(truth, one & known), (truth, other & known), (one, other)]):
                    counts[pair, :, channel] += np.count_nonzero(a & b), np.count_nonzero(a) + np.count_nonzero(b)
    return counts
