"""How far to trust a mask: each structure's expected Dice, and whether the scan is of the model's kind."""

from dataclasses import dataclass

import numpy as np

from slicewise.inference.evidence import Evidence, Finding, Region
from slicewise.inference.looks import distance_of_scan
from slicewise.plan.experience import USUAL_DICE, USUAL_EXPONENT, Usual
from slicewise.plan.plan import Plan
from slicewise_data.core.anatomy import anatomy_of, names_a_lesion

# These are shares of the Dice that a structure usually has, so that they suit hard tasks as well as easy ones.
_CONVINCING, _INVENTED, _ACCEPTABLE = 0.75, 0.3, 0.6
# With this share of the organs convincing, the anatomy itself shows that the scan is of the right kind.
_AMPLE_SUPPORT = 2 / 3
# The least share for a model that has no record of how its training scans looked.
_LEAST_SUPPORT = 0.4
# A size this many standard deviations from the usual halves the expected Dice.
_HALVING_DEVIATIONS = 7.0
_SCATTERS_ALLOWED, _MM_ALLOWED = 3.0, 15.0


@dataclass(frozen=True)
class Judgement:
    """What is to be made of one prediction."""

    # By label value, the Dice to expect. None for a structure that is not in the scan, whose mask is to be empty.
    by_value: dict[int, float | None]
    # Their mean; None where nothing is found and nothing is known to go by.
    overall: float | None
    # Below this, a scan is turned down unless the user sets another limit.
    acceptable: float
    # Why the scan is unlike the training scans, if it is.
    doubt: str | None


def expected_dice(finding: Finding, value: int, plan: Plan, exponent: float | None = None) -> float:
    """From the network's own certainty, and from the mask's size and pieces beside those of the training labels."""
    usual, keeps_largest = _usual(value, plan), value in plan.keep_largest
    agreement = finding.agreement_of_largest if keeps_largest else finding.agreement
    dice = agreement ** (exponent or (usual.exponent if usual else USUAL_EXPONENT))
    if usual is None:
        return dice
    region = _region(finding, value, plan)
    deviation = (np.log(region.size) - usual.log_size[0]) / usual.log_size[1]
    if region.is_cut or usual.is_incidental:
        deviation = max(deviation, 0)
    # Stray pieces are false positives, unless the clean-up drops them.
    share = 1.0 if keeps_largest or usual.is_incidental else min(finding.unity / usual.unity, 1)
    return float(dice * 2 * share / (1 + share) / (1 + (deviation / _HALVING_DEVIATIONS) ** 2))


def judge(evidence: Evidence, plan: Plan) -> Judgement:
    """Weigh what the network found against what the model has seen in training."""
    found = {value: expected_dice(finding, value, plan) for value, finding in evidence.findings.items()}
    organs = [value for value in plan.labels if not _is_incidental(value, plan)]
    anchors = [value for value in organs if found.get(value, 0) >= _CONVINCING * _usual_dice(value, plan) > 0]
    layout = _Layout(evidence, plan, anchors)
    for value in found.keys() & organs:
        found[value] *= layout.fit_of(value)
    anchors = [value for value in anchors if found[value] >= _CONVINCING * _usual_dice(value, plan)]

    by_value: dict[int, float | None] = dict.fromkeys(plan.labels)
    for value in plan.labels:
        is_due = value in organs and layout.expects(value)
        if is_due or found.get(value, -1) >= _INVENTED * _usual_dice(value, plan):
            by_value[value] = found.get(value, 0.0)
    counted = {value: dice for value, dice in by_value.items() if dice is not None}
    usual = float(np.mean([_usual_dice(value, plan) for value in counted or plan.labels]))
    # An empty mask of a healthy scan is taken to be as good as the model's masks usually are.
    overall = float(np.mean(list(counted.values()))) if counted else usual if plan.experience else None
    return Judgement(by_value, overall, _ACCEPTABLE * usual, _doubt(evidence, plan, organs, anchors))


class _Layout:
    """The usual arrangement of the organs, shifted onto those that were found convincingly."""

    def __init__(self, evidence: Evidence, plan: Plan, anchors: list[int]) -> None:
        self.evidence, self.plan, self.anchors = evidence, plan, anchors

    def expects(self, value: int) -> bool:
        """Whether the organ should lie within the scan."""
        if not self.anchors:
            return True
        if (usual := _usual(value, self.plan)) is None:
            # Without a record, only a scan that shows nearly all of the others can be held to show this one.
            return self.plan.experience is None and len(self.anchors) >= _AMPLE_SUPPORT * len(self.plan.labels)
        shift, slack = self._shift(self.anchors)
        height, margin = usual.centre[0] + shift[0], 2 * usual.scatter[0] + slack[0]
        return self.plan.space == "picture" or bool(margin <= height <= self.evidence.extent[0] - margin)

    def fit_of(self, value: int) -> float:
        """1 for an organ that lies where the others say it should, falling to 0 for one that lies far from there."""
        others, usual = [anchor for anchor in self.anchors if anchor != value], _usual(value, self.plan)
        if usual is None or len(others) < 2:
            return 1.0
        (shift, slack), (own_shift, own_slack) = self._shift(others), self._shift([value])
        allowed = _SCATTERS_ALLOWED * np.array(usual.scatter) + _MM_ALLOWED + slack + own_slack
        excess = max((np.abs(own_shift - shift) / allowed).max() - 1, 0)
        return float(np.exp(-(excess**2)))

    def _shift(self, values: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """From the usual centres to these organs', and how far off that may be since the scan cuts them all."""
        whole, cut = list[np.ndarray](), list[np.ndarray]()
        slack = np.inf
        for value in values:
            if usual := _usual(value, self.plan):
                region = _region(self.evidence.findings[value], value, self.plan)
                (cut if region.is_cut else whole).append(region.centre - usual.centre)
                slack = min(slack, usual.height / 2 if region.is_cut else 0)
        if not whole + cut:
            return np.zeros(3), np.full(3, np.inf)
        return np.median(whole or cut, axis=0), np.array([slack, 0, 0])


def _doubt(evidence: Evidence, plan: Plan, organs: list[int], anchors: list[int]) -> str | None:
    support = len(anchors) / max(len(organs), 1)
    if support >= _AMPLE_SUPPORT and len(anchors) > 1:
        return None
    shown = (
        f"only {len(anchors)} of its {len(organs)} organs are found clearly" if anchors else "no organ is found clearly"
    )
    if plan.experience is None or evidence.looks is None:
        return shown if organs and support < _LEAST_SUPPORT else None
    # A model of one organ has no second to bear it out, so finding it only earns some leeway.
    leeway = 2 if support >= _AMPLE_SUPPORT else 1
    if distance_of_scan(evidence.looks, plan.experience) <= leeway * plan.experience.look_limit:
        return None
    return "its slices look unlike theirs" + (f", and {shown}" if organs and leeway == 1 else "")


def _usual(value: int, plan: Plan) -> Usual | None:
    return plan.experience.structures.get(value) if plan.experience else None


def _usual_dice(value: int, plan: Plan) -> float:
    usual = _usual(value, plan)
    return usual.dice if usual else min(plan.recorded_dice.get(value, USUAL_DICE), USUAL_DICE)


def _region(finding: Finding, value: int, plan: Plan) -> Region:
    return finding.largest if value in plan.keep_largest else finding.whole


def _is_incidental(value: int, plan: Plan) -> bool:
    if usual := _usual(value, plan):
        return usual.is_incidental
    # Either no training case had it, or only its name is known.
    name = plan.labels[value]
    return bool(plan.experience) or names_a_lesion(name) or (len(plan.labels) == 1 and anatomy_of(name) is None)
