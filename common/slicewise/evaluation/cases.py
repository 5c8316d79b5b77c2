"""The scores of one case."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slicewise.evaluation.matching import Scored, value_lying_on
from slicewise.evaluation.predictions import Prediction, Predictions
from slicewise.inference.probability_maps import Pairs
from slicewise.metrics.pairs import pair_of
from slicewise.metrics.scores import METRICS, dice, outcome_of, score_structure
from slicewise.reports.scene import Scene
from slicewise.reports.slices import Slices, named, slices_of
from slicewise.store.seen import Use
from slicewise.transforms.grid import IGNORED
from slicewise_data.core.boxes import relabel
from slicewise_data.core.drawing import SCORED_ON, drawing_of
from slicewise_data.core.errors import SlicewiseError, describe
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case
from slicewise_data.datasets.survey import read_as

_BY_VALUE = "The masks or the labels have no names, so structures were matched by their values."
_FLAT = (
    "The labels overlap and the masks do not. A voxel that a mask rightly gives to the smaller structure "
    "counts as found for the larger one too."
)


@dataclass
class CaseScores:
    """A case's rows of scores.csv, and what the report says of it."""

    name: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    # Why it has no mask.
    error: str = ""
    slices: Slices | None = None
    # On how it was scored, and on how its mask was read.
    notes: list[str] = field(default_factory=list)
    mask_notes: list[str] = field(default_factory=list)
    # The labels that the mask's maker cannot find, and the mask's structures that are no label.
    unknown: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    # The label values that have voxels, and those that lie under another of the mask's values, with that value.
    drawn: list[int] = field(default_factory=list)
    suspects: list[tuple[int, int]] = field(default_factory=list)

    # What the model used this scan for, if anything.
    seen_in: Use | None = None

    @property
    def dice(self) -> float | None:
        """The mean over the structures."""
        scored = [row["dice"] for row in self.rows if row["dice"] is not None]
        return float(np.mean(scored)) if scored else None

    @property
    def rank(self) -> tuple[bool, float]:
        """Sorts the worst case first."""
        scores = [row[key] for row in self.rows for key in ("dice", "agreement") if row[key] is not None]
        return not self.error, float(np.mean(scores or [1.0]))


@dataclass
class Attempt:
    """A case's scan and labels with the mask to score, which is empty if there is an `error`."""

    case: Case
    image: Volume
    truth: Structures
    prediction: Prediction
    error: str = ""

    @classmethod
    def at(cls, case: Case, predictions: Predictions, scored: Scored) -> Attempt:
        """Read the case, and get its mask."""
        image, truth = read_as(case, scored.labels, scored.traits)
        try:
            return cls(case, image, truth, scored.in_regions(predictions.of(case, image, scored.labels, scored.traits)))
        except (SlicewiseError, OSError) as error:
            empty = Structures(np.zeros(image.shape, np.uint8), image.affine)
            return cls(case, image, truth, Prediction(empty, has_own_values=False), describe(error))


def score_case(attempt: Attempt, scored: Scored, tolerance: float, to_beat: CaseScores | None = None) -> CaseScores:
    """Score each structure that is drawn in the case. Without a usable mask, all of them count as missed.

    The case gets slices for the viewer unless it does at least as well as `to_beat`.
    """
    case, image, truth, prediction = attempt.case, attempt.image, attempt.truth, attempt.prediction
    scores = CaseScores(case.name, error=attempt.error)
    mask, own_values = prediction.mask, scored.values_in(prediction)
    # A file that names its structures may name none of these. A label map has them all, if only as absent.
    if not scored.surveyed.fixed_values and not scored.surveyed.readings[case.name].names:
        truth.names = {}
    rows, drawing, scores.seen_in = {}, drawing_of(truth), prediction.seen_in
    far = _far_from_strokes(truth) if drawing.coverage == "strokes" else None
    for value, probabilities in _with_probabilities(truth, prediction, own_values):
        box, drawn, found = pair_of(truth, mask, value, own_values, prediction.is_flat)
        figures: dict[str, Any] = {"agreement": None, "scored_on": "", "seen_in": scores.seen_in or ""}
        unknown, coverage = drawing.unknown(truth, value), drawing.coverage_of(value)
        if coverage == "whole" or unknown is None:
            figures |= score_structure(
                drawn, found, image.spacing, tolerance, unknown, probabilities, (box, image.shape)
            )
        else:
            counted = ~unknown[box] if far is None else ~unknown[box] | far[box]
            figures |= _partial_scores(drawn, found & counted) | {"scored_on": SCORED_ON[coverage]}
        confidence = prediction.confidences.get(mask.names.get(own_values.get(value, 0), ""))
        figures["confidence"] = None if confidence is None else round(confidence, 3)
        if image.space != "patient":
            figures["volume_error_ml"] = None
        rows[value] = {"case": case.name, "structure": scored.labels[value], **figures}
    scores.rows = [rows[value] for value in sorted(rows)]
    if not scores.error:
        _describe_matching(scores, rows, truth, prediction, own_values, scored)
    if to_beat is None or scores.rank < to_beat.rank:
        names = {own: scored.labels[value] for value, own in own_values.items() if value in rows}
        scores.slices = named(slices_of(Scene(image, mask, truth)), names, truth.names)
    return scores


def _far_from_strokes(truth: Structures) -> np.ndarray:
    """The voxels that no scribbled structure can reach, so that a mask which covers everything does not agree."""
    from slicewise.transforms.scribbles import with_far_background

    order, numbers = AxisOrder.of(truth.affine, thick_axis_first=True), {v: n for n, v in enumerate(truth.boxes, 1)}
    strokes = np.where(truth.ignored, np.uint8(IGNORED), relabel(truth.voxels, numbers))  # type: ignore[arg-type]
    return order.turn_back(with_far_background(order.turn(strokes), order.spacing(truth.affine).tolist())) == 0


def _partial_scores(drawn: np.ndarray, found: np.ndarray) -> dict[str, Any]:
    """Neither the structure's volume nor its surface is known, so only the overlap with what was drawn is scored."""
    return dict.fromkeys(METRICS) | {"outcome": outcome_of(drawn.any(), found.any()), "agreement": dice(drawn, found)}


def _describe_matching(
    scores: CaseScores,
    rows: Mapping[int, Mapping[str, Any]],
    truth: Structures,
    prediction: Prediction,
    own_values: Mapping[int, int],
    scored: Scored,
) -> None:
    mask = prediction.mask
    scores.drawn, scores.mask_notes = list(truth.boxes), mask.notes
    scores.extra = [mask.names.get(own, f"value {own}") for own in mask.boxes if own not in own_values.values()]
    if prediction.is_flat and len(truth.layers) > 1:
        scores.notes.append(_FLAT)
    if not scored.goes_by_value(prediction):
        if prediction.names_are_complete or (prediction.has_own_values and not own_values):
            scores.unknown = [name for value, name in scored.labels.items() if value not in own_values]
        return
    scores.notes.append(_BY_VALUE)
    for value, row in rows.items():
        other = value_lying_on(truth, value, mask, row["dice"] or row["agreement"] or 0)
        if other and other != own_values.get(value):
            scores.suspects.append((value, other))


def _with_probabilities(
    truth: Structures, prediction: Prediction, own_values: Mapping[int, int]
) -> Iterator[tuple[int, Pairs | None]]:
    """Each label that the case declares, with the mask's probabilities for it beside its truth, if there are any."""
    pending = set(truth.names)
    labels_of = {own: value for value, own in own_values.items()}
    for layer in truth.layers:
        marked = layer if truth.ignored is None else np.where(truth.ignored, np.int32(-1), layer)
        for own, pairs in prediction.probabilities(marked) if prediction.probabilities else ():
            value = labels_of.get(own, 0)
            if value in pending and truth.layer_of(value) is layer:
                pending.remove(value)
                yield value, _counted(pairs, value)
    for value in pending:
        yield value, None


def _counted(pairs: Pairs, value: int) -> Pairs:
    """Probabilities and truth without the ignored voxels, which are marked below zero."""
    for probability, marked in pairs:
        kept = marked >= 0 if marked.min() < 0 else ...
        yield probability[kept], marked[kept] == value
