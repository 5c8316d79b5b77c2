"""What a finished run comes to: whether it beats the model in use, and what is recorded and said of it."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from slicewise.inference.torch_runtime import TorchPredictor, load_network
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise.training.engine import SliceTrainer
from slicewise.training.publish import usage_hint
from slicewise.training.validation import Scores, Validator
from slicewise_data.core.files import read_json

_log = logging.getLogger(__name__)
_POOR_DICE = 0.5
_LEAST_SHARE_OF_RECORDED = 0.5


def beats(current: Bundle, plan: Plan, scores: Scores, validator: Validator, device: torch.device) -> bool:
    """Whether the new model, with `scores`, validates at least as well as the `current` one on the same cases."""
    dice = scores.mean(plan)
    recorded = read_json(current.scores_file).get("mean_dice", 0) if current.scores_file.is_file() else 0
    # Against wrong labels both models score next to nothing, and chance would pick between them.
    if dice < _LEAST_SHARE_OF_RECORDED * recorded:
        _log.warning(
            "Kept the current model: the new one's Dice of %.3f is far below the %.3f that it once validated at. "
            "Check that the labels have the model's names or values, or train for longer.",
            dice,
            recorded,
        )
        return False
    same_cases, current_plan = replace(validator, cases=validator.cases[: scores.cases]), current.plan()
    before = same_cases(current_plan, TorchPredictor(load_network(current), current_plan, device)).mean(current_plan)
    if dice < before:
        _log.info("Kept the current model: its Dice is %.3f, the new one's %.3f.", before, dice)
    return dice >= before


def facts(
    trainer: SliceTrainer, plan: Plan, scores: Scores, training_cases: int, began: float, credit: Mapping[str, str]
) -> dict[str, Any]:
    """The content of scores.json and the model card."""
    waiting = trainer.seconds_for_data / max(trainer.seconds_for_data + trainer.seconds_for_steps, 1e-9)
    given = {"licence": trainer.settings.licence, "credit": trainer.settings.credit}
    return {
        "mean_dice": round(scores.mean(plan), 4),
        "dice": {plan.labels[value]: round(dice, 4) for value, dice in scores.by_label(plan).items()},
        "training_cases": training_cases,
        "validation_cases": scores.cases,
        "steps": trainer.steps,
        "batch_size": trainer.batch_size,
        "minutes": round((time.monotonic() - began) / 60, 1),
        "device": trainer.device.type,
        "precision": str(trainer.dtype).removeprefix("torch."),
        "share_waiting_for_data": round(waiting, 3),
        "parameters": sum(parameter.numel() for parameter in trainer.network.parameters()),
        **credit,
        **{key: text for key, text in given.items() if text},
    }


def report(facts: Mapping[str, Any], output: Path) -> None:
    """Print the scores, and how to use the model."""
    by_structure = ", ".join(f"{name} {dice:.3f}" for name, dice in facts["dice"].items())
    _log.info("Validation Dice %.3f on %d case(s): %s", facts["mean_dice"], facts["validation_cases"], by_structure)
    poor = [name for name, dice in facts["dice"].items() if dice < _POOR_DICE]
    if poor:
        _log.warning("Do not rely on it for %s: train for longer or on more cases.", ", ".join(poor))
    _log.info("Wrote %s. %s", output, usage_hint(output))
