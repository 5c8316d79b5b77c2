"""What a finished run comes to: whether it beats the model in use, and what is recorded and said of it."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slicewise.inference.torch_runtime import TorchPredictor, load_network
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise.training.course import Outcome
from slicewise.training.engine import SliceTrainer
from slicewise.training.publish import usage_hint
from slicewise.training.validation import Scores, Validator
from slicewise_data.core.drawing import SCORED_ON
from slicewise_data.core.files import read_json
from slicewise_data.core.names import match_names
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case

_log = logging.getLogger(__name__)
_POOR_DICE = 0.5
_LEAST_SHARE_OF_RECORDED = 0.5


def beats(current: Bundle, plan: Plan, scores: Scores, validator: Validator, device: torch.device) -> bool:
    """Whether the new model, with `scores`, validates at least as well as the `current` one on the same cases."""
    dice = scores.mean(plan)
    recorded = read_json(current.scores_file).get("mean_dice") if current.scores_file.is_file() else None
    # Against wrong labels both models score next to nothing, and chance would pick between them.
    if recorded and not scores.is_partial and dice < _LEAST_SHARE_OF_RECORDED * recorded:
        _log.warning(
            "Kept the current model: the new one's Dice of %.3f is far below the %.3f that it once validated at. "
            "Check that the labels have the model's names or values, or train for longer.",
            dice,
            recorded,
        )
        return False
    old_plan = current.plan()
    old_values = _old_values(plan, old_plan)
    undrawn = {
        case.name: old_plan.labels.keys()
        - {old for value, old in old_values.items() if value not in validator.uncontoured.get(case.name, ())}
        for case in validator.cases
    }
    same_cases = _InOldTerms(validator.cases[: scores.cases], undrawn, validator.find_gaps, plan, old_values)
    old_dice = same_cases(old_plan, TorchPredictor(load_network(current), old_plan, device)).by_label(old_plan)
    # A structure that only the new model has counts for neither.
    pairs = [
        (old_dice.get(old_values[value]), own) for value, own in scores.by_label(plan).items() if value in old_values
    ]
    before, after = np.mean([pair for pair in pairs if pair[0] is not None] or [(0.0, dice)], axis=0)
    if after < before:
        measure = "agreement with the partial labels" if scores.is_partial else "Dice"
        _log.info("Kept the current model: its %s is %.3f, the new one's %.3f.", measure, before, after)
    return bool(after >= before)


@dataclass
class _InOldTerms(Validator):
    """Reads the cases as the new model does, in all the spellings that its survey found, for an older model."""

    new_plan: Plan | None = None
    old_values: Mapping[int, int] = field(default_factory=dict)

    def read(self, case: Case, plan: Plan) -> tuple[Volume, Structures]:
        volume, labels = super().read(case, self.new_plan or plan)
        return volume, labels.renumbered(self.old_values, plan.labels)


def _old_values(plan: Plan, old_plan: Plan) -> dict[int, int]:
    """The old model's value for each structure that it shares with the new one, by any name or alias of either."""
    aliases = {value: traits.aliases for value, traits in old_plan.traits.items()}
    found = match_names(plan.labels.values(), old_plan.labels, aliases)
    values = {value: found[name] for value, name in plan.labels.items() if name in found}
    for value in plan.labels.keys() - values.keys():
        spellings = plan.traits.get(value, Traits()).aliases
        if free := set(match_names(spellings, old_plan.labels, aliases).values()) - set(values.values()):
            values[value] = min(free)
    return values


def facts(
    trainer: SliceTrainer, plan: Plan, outcome: Outcome, training_cases: int, began: float, credit: Mapping[str, str]
) -> dict[str, Any]:
    """The content of scores.json and the model card."""
    waiting = trainer.seconds_for_data / max(trainer.seconds_for_data + trainer.seconds_for_steps, 1e-9)
    given = {"licence": trainer.settings.licence, "credit": trainer.settings.credit}
    return {
        **_score_facts(outcome.scores, plan),
        "training_cases": training_cases,
        "validation_cases": outcome.scores.cases,
        **({"validation_joined_at": round(outcome.joined_at, 2)} if outcome.joined_at else {}),
        **({"unlabelled_scans": len(outcome.guessed)} if outcome.guessed or outcome.trial else {}),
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


def _score_facts(scores: Scores, plan: Plan) -> dict[str, Any]:
    """Only a score on a whole structure is called Dice."""
    dice, agreement = {}, {}
    for value, (coverage, score) in scores.reported(plan).items():
        if coverage == "whole":
            dice[plan.labels[value]] = score
        else:
            agreement[plan.labels[value]] = {"with": SCORED_ON[coverage], "overlap": round(score, 4)}
    return {
        "mean_dice": None if agreement else round(float(np.mean(list(dice.values()) or [0.0])), 4),
        "dice": {name: round(score, 4) for name, score in dice.items()},
        **({"agreement": agreement} if agreement else {}),
    }


def report(facts: Mapping[str, Any], output: Path) -> None:
    """Print the scores, and how to use the model."""
    by_structure = ", ".join(f"{name} {dice:.3f}" for name, dice in facts["dice"].items())
    cases, scores = facts["validation_cases"], dict(facts["dice"])
    if facts["mean_dice"] is not None:
        _log.info("Validation Dice %.3f on %d case(s): %s", facts["mean_dice"], cases, by_structure)
    elif by_structure:
        _log.info("Validation Dice on %d case(s): %s", cases, by_structure)
    for part in SCORED_ON.values():
        if own := {
            name: found["overlap"] for name, found in facts.get("agreement", {}).items() if found["with"] == part
        }:
            listed = ", ".join(f"{name} {overlap:.3f}" for name, overlap in own.items())
            _log.info("Agreement with %s of %d validation case(s): %s", part, cases, listed)
            scores |= own
    if "agreement" in facts:
        _log.info("Only what was drawn is scored. To learn how well whole structures are found, label a scan in full.")
    poor = [name for name, score in scores.items() if score < _POOR_DICE]
    if poor:
        _log.warning("Do not rely on it for %s: train for longer or on more cases.", ", ".join(poor))
    _log.info("Wrote %s. %s", output, usage_hint(output))
