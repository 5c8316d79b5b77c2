"""Validation as a MONAI engine, so that stock metrics and handlers attach to it."""

import logging
import math
import operator
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric
from monai import handlers
from monai.engines import Evaluator, IterationEvents

from slicewise.inference.sliding import Predictor
from slicewise.plan.plan import Plan
from slicewise.training.calibration import cleanup_column
from slicewise.training.failures import blamed
from slicewise.training.validation import Compared, Scores, Validator
from slicewise.transforms.grid import IGNORED
from slicewise_data.core.errors import UsageError

_LOWER_IS_BETTER = (
    handlers.HausdorffDistance,
    handlers.SurfaceDistance,
    handlers.MeanAbsoluteError,
    handlers.MeanSquaredError,
    handlers.RootMeanSquaredError,
)


class StructureDice(Metric):
    """The mean over the structures of their Dice over the cases, as the model card gives it."""

    def reset(self) -> None:
        """Forget all cases."""
        self._dice: dict[int, list[float]] = defaultdict(list)

    def update(self, output: Any) -> None:
        """Add the cases of a `CaseEvaluator`'s output."""
        for case in output:
            for value, dice in case["dice"].items():
                self._dice[value].append(dice)

    def compute(self) -> float:
        """0 if there was nothing to score."""
        return float(np.mean([float(np.mean(scores)) for scores in self._dice.values()] or [0.0]))


class CaseEvaluator(Evaluator):
    """Takes one whole case per iteration. The first of `metrics` decides which weights are best.

    `state.output` lists that case, with its `dice` by label value. For any other metric or handler than ours it also
    has `image`, and `label` and `pred` as one-hot (1 + structures, i, j, k) tensors in the order of the label values.
    """

    def __init__(self, validator: Validator, plan: Plan, metrics: Mapping[str, Metric], has_handlers: bool) -> None:
        key_metric = next(iter(metrics.values()))
        self._sign = -1 if isinstance(key_metric, _LOWER_IS_BETTER) else 1
        is_better = operator.gt if self._sign > 0 else operator.lt
        super().__init__("cpu", validator.cases, key_val_metric=dict(metrics), metric_cmp_fn=is_better, decollate=False)
        self.logger.setLevel(logging.CRITICAL)
        self.validator, self.plan = validator, plan
        # One-hot volumes take a byte per voxel and structure.
        self._gives_volumes = has_handlers or not all(isinstance(metric, StructureDice) for metric in metrics.values())

    def validate(self, predict: Predictor, epoch: int, deadline: float = math.inf) -> Scores:
        """Score the cases in order. After the first, stop when another would overrun `deadline`."""
        self._scores, self._predict, self._deadline, self._slowest = Scores(), predict, deadline, 0.0
        with blamed("validation"):
            self.run(max(epoch, 1))
        self.state.output = self.state.batch = None
        value = torch.as_tensor(self.state.metrics[self.state.key_metric_name], dtype=torch.float64)
        if value.numel() != 1:
            raise UsageError("the first metric in validate#key_metric must give one number; reduce it to its mean")
        self._scores.merit = -math.inf if value.isnan() else self._sign * value.item()
        return self._scores

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        began, plan = time.monotonic(), self.plan
        compared = self.validator.score(batchdata, plan, self._predict, self._scores)
        rows = self._scores.samples[-1].dice
        case: dict[str, Any] = {"dice": {value: row[cleanup_column(value, plan)] for value, row in rows.items()}}
        if self._gives_volumes:
            case |= _as_tensors(compared, plan)
        self.state.batch = self.state.output = [case]
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        self._slowest = max(self._slowest, time.monotonic() - began)
        if time.monotonic() + self._slowest > self._deadline:
            self.terminate_epoch()
        return [case]


def named_metrics(key_metric: Any) -> dict[str, Metric]:
    """A config's `validate#key_metric`, which is one metric or several by name, as the latter."""
    metrics = key_metric
    if not isinstance(key_metric, dict):
        metrics = {"val_mean_dice" if isinstance(key_metric, StructureDice) else "val_metric": key_metric}
    if not metrics or not all(hasattr(metric, "attach") for metric in metrics.values()):
        raise UsageError(
            "validate#key_metric takes Ignite metrics, such as MONAI's handlers MeanDice or MeanIoUHandler"
        )
    return metrics


def _as_tensors(compared: Compared, plan: Plan) -> dict[str, torch.Tensor]:
    """Undrawn structures are empty on both sides, and so are ignored voxels."""
    channel_of = {value: channel for channel, value in enumerate(sorted(plan.labels), start=1)}
    label, pred = np.zeros((2, 1 + len(channel_of), *compared.image.shape[1:]), np.uint8)
    for (drawn, predicted), values in zip(compared.layers, plan.layer_values, strict=True):
        counted = drawn != IGNORED
        for number, value in enumerate(values, start=1):
            if value not in compared.undrawn:
                label[channel_of[value]] = drawn == number
                pred[channel_of[value]] = (predicted == number) & counted
    for one_hot in (label, pred):
        one_hot[0] = ~one_hot[1:].any(axis=0)
    arrays = {"image": compared.image.astype(np.float32), "label": label, "pred": pred}
    return {key: torch.from_numpy(array) for key, array in arrays.items()}
