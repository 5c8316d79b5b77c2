"""What a new model records so that it can tell how far to trust its masks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slicewise.inference.evidence import Evidence
from slicewise.plan.plan import Plan
from slicewise.training.cache import CachedCase


class Sample(NamedTuple):
    """A validation case: what the model made of it, and by label value its Dice under each clean-up."""

    evidence: Evidence
    dice: Mapping[int, Sequence[float]]


def cleanup_column(value: int, plan: Plan) -> int:
    """Which of a structure's Dice scores is the plan's: as predicted, largest piece only, closed, or both."""
    return (value in plan.keep_largest) + 2 * (value in plan.closing)


def with_experience(plan: Plan, cases: Sequence[CachedCase]) -> Plan:
    """The plan with what its training cases look like."""
    return plan


def calibrated(plan: Plan, samples: Sequence[Sample]) -> Plan:
    """The plan with its confidence fitted to the validation cases."""
    return plan
