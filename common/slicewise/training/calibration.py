"""What a new model records so that it can tell how far to trust its masks."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2

from slicewise.inference.cleanup import main_part
from slicewise.inference.confidence import expected_dice
from slicewise.inference.evidence import Evidence, Finding, Region
from slicewise.inference.looks import as_text, distance_of_scan, distances, looks_of
from slicewise.plan.experience import USUAL_DICE, USUAL_EXPONENT, Experience, Usual
from slicewise.plan.plan import Plan
from slicewise.training.cache import CachedCase
from slicewise.training.partial import filled
from slicewise_data.core.anatomy import anatomy_of, names_a_lesion
from slicewise_data.core.boxes import label_boxes
from slicewise_data.core.drawing import Coverage

# More would sharpen the averages little, and take time from training.
_MOST_VOLUMES, _MOST_PICTURES = 40, 400
_CLUSTERS = 48
# A scan's median slice may be this many times as far from the clusters as nine in ten slices of other patients.
_LOOK_LEEWAY = 1.25
_NARROWEST_LOOK_LIMIT = 0.1
# What is assumed of the spread of log sizes, and of centres in mm, weighs as much as one case.
_PRIOR_LOG_SPREAD, _PRIOR_SCATTER = 0.4, 15.0
# An organ is nearly always there. Its log size, and its place as a share of the scan's width, vary by less than this.
_ORGAN_PRESENCE, _ORGAN_LOG_SPREAD, _ORGAN_SIDEWAYS_SPREAD = 0.9, 0.7, 0.1
# The exponent for all structures weighs as much as this many cases of one, and so does the usual exponent for all.
_PRIOR_CASES = 2
_EXPONENTS = np.geomspace(0.25, 100, 120)


class Sample(NamedTuple):
    """A validation case: what the model made of it, and by label value its Dice under each clean-up."""

    evidence: Evidence
    dice: Mapping[int, Sequence[float]]
    coverage: Mapping[int, Coverage] = {}

    def coverage_of(self, value: int) -> Coverage:
        """How fully the structure is labelled in this case."""
        return self.coverage.get(value, "whole")


class _Drawn(NamedTuple):
    region: Region
    unity: float
    # Of the prepared scan, in mm.
    width: float


def cleanup_column(value: int, plan: Plan) -> int:
    """Which of a structure's Dice scores is the plan's: as predicted, main part only, closed, or both."""
    return (value in plan.keep_largest) + 2 * (value in plan.closing)


def with_experience(plan: Plan, cases: Sequence[CachedCase]) -> Plan:
    """The plan with what its training cases look like."""
    most = _MOST_PICTURES if plan.space == "picture" else _MOST_VOLUMES
    cases = cases[:: (len(cases) - 1) // most + 1]
    drawn = [_drawn_in(case, plan) for case in cases]
    centres = _aligned_centres(drawn)
    structures = {}
    for value in plan.labels:
        if found := [case[value] for case in drawn if value in case]:
            looked_for = sum(plan.class_of[value] not in case.unknown for case in cases)
            is_incidental = _is_incidental(plan.labels[value], found, looked_for)
            structures[value] = _usual(found, centres[value], is_incidental)
    looks = [looks_of(case.array("image"), case.array("spacing"), plan) for case in cases]
    # Each half of the cases is held against the other's clusters, as a new patient will be against all.
    halves = [looks[0::2], looks[1::2] or looks]
    apart = np.concatenate([distances(np.concatenate(one), _clusters(other)) for one, other in (halves, halves[::-1])])
    experience = Experience(
        structures=structures,
        looks=as_text(_clusters(looks)),
        look_limit=round(max(_LOOK_LEEWAY * float(np.percentile(apart, 90)), _NARROWEST_LOOK_LIMIT), 4),
        stretch=max(1, int(np.median([len(case) for case in looks])) // 2),
    )
    return plan.model_copy(update={"experience": experience})


def calibrated(plan: Plan, samples: Sequence[Sample]) -> Plan:
    """The plan with its confidence fitted to the validation cases."""
    if (experience := plan.experience) is None:
        return plan
    scored = {
        value: [
            (sample.evidence.findings.get(value), sample.dice[value][cleanup_column(value, plan)])
            for sample in samples
            # Agreement with scribbles says nothing of the Dice to expect.
            if value in sample.dice and sample.coverage_of(value) != "strokes"
        ]
        for value in experience.structures
    }
    shared = _fitted_exponent(scored, plan, USUAL_EXPONENT)
    overall = np.mean([dice for pairs in scored.values() for _, dice in pairs] or [USUAL_DICE if samples else 0.0])
    structures = {}
    for value, pairs in scored.items():
        dice, exponent = (
            np.mean([dice for _, dice in pairs] or [overall]),
            _fitted_exponent({value: pairs}, plan, shared),
        )
        fitted = {"dice": round(float(dice), 4), "exponent": round(exponent, 3)}
        structures[value] = experience.structures[value].model_copy(update=fitted)
    # Validation cases are of the model's kind by definition.
    farthest = [
        distance_of_scan(sample.evidence.looks, experience) for sample in samples if sample.evidence.looks is not None
    ]
    limit = max(experience.look_limit, round(_LOOK_LEEWAY * float(np.percentile(farthest or [0], 90)), 4))
    fitted_experience = experience.model_copy(update={"structures": structures, "look_limit": limit})
    return plan.model_copy(update={"experience": fitted_experience})


def _fitted_exponent(scored: Mapping[int, Sequence[tuple[Finding | None, float]]], plan: Plan, prior: float) -> float:
    """The exponent at which the expected Dice is right on average, drawn towards `prior` where cases are few."""
    found = [(finding, value, dice) for value, pairs in scored.items() for finding, dice in pairs if finding]
    if not found:
        return prior
    errors = [
        abs(sum(expected_dice(finding, value, plan, exponent) - dice for finding, value, dice in found))
        for exponent in _EXPONENTS
    ]
    logarithms = np.log([_EXPONENTS[np.argmin(errors)], prior])
    return float(np.exp(np.average(logarithms, weights=[len(found), _PRIOR_CASES])))


def _drawn_in(case: CachedCase, plan: Plan) -> dict[int, _Drawn]:
    drawn, spacing = {}, case.array("spacing")
    for layer, values in zip(np.moveaxis(case.array("classes"), -1, 0), plan.layer_values, strict=True):
        if case.coverage != "whole":
            layer = filled(layer, spacing)
        boxes = label_boxes(layer)
        for number, value in enumerate(values, start=1):
            if number in boxes:
                inside = layer[boxes[number]] == number
                unity = np.count_nonzero(main_part(inside)) / np.count_nonzero(inside)
                drawn[value] = _Drawn(
                    Region.of(inside, boxes[number], len(layer), spacing), unity, layer.shape[2] * spacing[2]
                )
    return drawn


def _aligned_centres(cases: Sequence[Mapping[int, _Drawn]]) -> dict[int, np.ndarray]:
    """By label value, its centre in each case that has it, after shifting the cases onto each other."""
    values = sorted(set[int]().union(*cases))
    absent = np.full(3, np.nan)
    centres = np.array([[case[v].region.centre if v in case else absent for v in values] for case in cases if case])
    for _ in range(3 if values else 0):
        centres -= np.nanmedian(centres - np.nanmedian(centres, axis=0), axis=1, keepdims=True)
    return {value: centres[np.isfinite(centres[:, index, 0]), index] for index, value in enumerate(values)}


def _is_incidental(name: str, found: Sequence[_Drawn], looked_for: int) -> bool:
    """A lesion shows by its name, or by being often absent, of any size, or anywhere from left to right."""
    if anatomy_of(name):
        return False
    sizes = [drawn.region.size for drawn in found]
    sideways = np.std([drawn.region.centre[2] / drawn.width for drawn in found])
    varies = np.log(sizes).std() > _ORGAN_LOG_SPREAD or sideways > _ORGAN_SIDEWAYS_SPREAD
    return bool(names_a_lesion(name) or len(found) < _ORGAN_PRESENCE * looked_for or varies)


def _usual(found: Sequence[_Drawn], centres: np.ndarray, is_incidental: bool) -> Usual:
    sizes, count = np.log([drawn.region.size for drawn in found]), len(found)
    spread = np.sqrt((count * sizes.var() + _PRIOR_LOG_SPREAD**2) / count)
    scatter = np.sqrt((count * centres.var(axis=0) + _PRIOR_SCATTER**2) / count)
    return Usual(
        log_size=(round(sizes.mean(), 3), round(spread, 3)),
        centre=np.median(centres, axis=0).round(1).tolist(),
        scatter=scatter.round(1).tolist(),
        height=round(np.median([drawn.region.height for drawn in found]), 1),
        unity=round(np.median([drawn.unity for drawn in found]), 3) or 0.001,
        is_incidental=is_incidental,
    )


def _clusters(looks: Sequence[np.ndarray]) -> np.ndarray:
    distinct = np.unique(np.concatenate(looks), axis=0)
    # A cluster that ends up empty keeps its start, which is a real look too.
    with warnings.catch_warnings(action="ignore"):
        return kmeans2(distinct, min(_CLUSTERS, len(distinct)), minit="++", rng=0)[0]
