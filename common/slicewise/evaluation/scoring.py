"""`slicewise evaluate`: scores per case and per structure, their summary, and a report of the worst cases."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from slicewise.evaluation.predictions import ModelPredictions, Predictions
from slicewise.inference.probability_maps import Pairs
from slicewise.metrics.scores import METRICS, bootstrap, score_structure
from slicewise.reports.overlays import three_planes
from slicewise.reports.pages import render
from slicewise_data.core.boxes import joint_boxes, relabel
from slicewise_data.core.errors import InputError, SlicewiseError, UsageError, describe
from slicewise_data.core.files import write_csv, write_text
from slicewise_data.core.structures import Structures
from slicewise_data.core.text import name_key
from slicewise_data.datasets import Case, Dataset
from slicewise_data.datasets.survey import read_as, survey

_log = logging.getLogger(__name__)
_WORST_SHOWN = 12


@dataclass
class CaseScores:
    name: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    error: str = ""
    picture: bytes | None = None

    @property
    def dice(self) -> float | None:
        scored = [row["dice"] for row in self.rows if row["dice"] is not None]
        return float(np.mean(scored)) if scored else None

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.error, 1.0 if self.dice is None else self.dice


@dataclass
class Evaluation:
    cases: list[CaseScores]
    summary: list[dict[str, Any]]

    @property
    def mean_dice(self) -> float | None:
        means = [row["dice"] for row in self.summary if row["dice"] is not None]
        return float(np.mean(means)) if means else None

    def raise_failures(self) -> None:
        if failed := [case for case in self.cases if case.error]:
            raise InputError(
                f"{len(failed)} case(s) had no usable mask and count as missed; {failed[0].name}: {failed[0].error}"
            )


def evaluate(
    predictions: Predictions, dataset: Dataset, output: Path, tolerance: float = 2.0, notice: str = ""
) -> Evaluation:
    """Score the data set's test cases if it has any, and else all its cases."""
    if type(tolerance) not in (int, float) or not 0 <= tolerance < np.inf:
        raise UsageError(f"tolerance_mm is a distance, not '{tolerance}'")
    if dataset.test_cases:
        dataset = Dataset(dataset.layout, dataset.test_cases, names=dataset.names)
    elif not notice:
        notice = "No test cases are set aside, so all cases are scored. Those that a model was trained on flatter it."
        _log.warning(notice)
    _log.info("Scoring %d case(s).", len(dataset.cases))
    surveyed = survey(dataset)
    surveyed.raise_problems()
    labels = surveyed.labels
    if isinstance(predictions, ModelPredictions):
        labels = _in_model_terms(labels, predictions.model.labels, surveyed.is_named)
    cases: list[CaseScores] = []
    shown: list[CaseScores] = []
    for case in tqdm(dataset.cases, "Scoring", leave=False, disable=None):
        cases.append(_score_case(case, predictions, labels, tolerance))
        shown = sorted([*shown, cases[-1]], key=lambda scores: scores.rank)
        if len(shown) > _WORST_SHOWN:
            shown.pop().picture = None
    rows = [row for case in cases for row in case.rows]
    result = Evaluation(
        cases, [_summary(name, [row for row in rows if row["structure"] == name]) for name in labels.values()]
    )
    write_csv(output / "scores.csv", ["case", "structure", "outcome", *METRICS], map(_rounded, rows))
    write_csv(output / "summary.csv", list(result.summary[0]), map(_rounded, result.summary))
    page = render(
        "evaluation.html",
        subject=predictions.subject,
        notice=notice,
        mean_dice=result.mean_dice,
        case_count=len(cases),
        summary=result.summary,
        metrics=METRICS,
        values={name: value for value, name in labels.items()},
        worst=shown,
        tolerance=f"{tolerance:g}",
        unit="mm" if next(iter(surveyed.prints.values())).space == "patient" else "pixels",
    )
    write_text(output / "report.html", page)
    for row in result.summary:
        if row["dice"] is not None:
            _log.info("%(structure)s: Dice %(dice).3f (%(dice_low).3f to %(dice_high).3f), HD95 %(hd95_mm).1f", row)
    _log.info("Mean Dice %.3f; see %s", result.mean_dice or 0, output / "report.html")
    return result


def _in_model_terms(drawn: Mapping[int, str], known: Mapping[int, str], is_named: bool) -> dict[int, str]:
    """The data set's labels that the model has, under the model's names: matched by name, or by value if nameless."""
    names = {name_key(name): name for name in known.values()}
    shared = {value: names[name_key(name)] for value, name in drawn.items() if name_key(name) in names}
    if not is_named or (
        not shared and all(name == "foreground" or name.startswith("label_") for name in known.values())
    ):
        return dict(known)
    if not shared:
        raise InputError(
            f"the data set has {', '.join(drawn.values())}, but the model finds {', '.join(known.values())}"
        )
    if unscored := [name for value, name in drawn.items() if value not in shared]:
        _log.info("Not scored, as the model does not know them: %s", ", ".join(unscored))
    return shared


def _score_case(case: Case, predictions: Predictions, labels: Mapping[int, str], tolerance: float) -> CaseScores:
    image, truth = read_as(case, labels)
    scores = CaseScores(case.name)
    try:
        mask, probabilities = predictions.of(case, image, labels)
    except (SlicewiseError, OSError) as error:
        mask, probabilities = Structures(np.zeros(image.shape, np.uint8), image.affine), None
        scores.error = describe(error)
    own_values = {name_key(name): value for value, name in mask.names.items()}
    # Of named structures, `truth` lists only those that were drawn in this case.
    pending = {
        own_values.get(name_key(name), -value) if mask.names else value: value for value, name in truth.names.items()
    }

    shown = Structures(relabel(mask.voxels, {own: value for own, value in pending.items() if own > 0}), image.affine)

    boxes = joint_boxes(truth.voxels, shown.voxels)

    def score(own: int, pairs: Pairs | None) -> None:
        value = pending.pop(own)
        box = boxes[value]
        masks = truth.voxels[box] == value, shown.voxels[box] == value
        parts = pairs and (_counted(probability, part, value) for probability, part in pairs)
        figures = score_structure(*masks, image.spacing, tolerance, truth.ignored, parts, (box, image.shape))
        scores.rows.append({"case": case.name, "structure": labels[value], **figures})

    marked = truth.voxels if truth.ignored is None else np.where(truth.ignored, np.int32(-1), truth.voxels)
    for own, pairs in probabilities(marked) if probabilities else ():
        if own in pending:
            score(own, pairs)
    for own in list(pending):
        score(own, None)
    scores.picture = three_planes(image, shown, reference=truth)
    return scores


def _counted(probability: np.ndarray, marked: np.ndarray, value: int) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities and truth without the ignored voxels, which are marked below zero."""
    kept = marked >= 0 if marked.min() < 0 else ...
    return probability[kept], marked[kept] == value


def _summary(name: str, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    outcomes = [row["outcome"] for row in rows]
    summary: dict[str, Any] = {"structure": name, "cases": len(rows) - outcomes.count("absent")}
    summary |= {outcome: outcomes.count(outcome) for outcome in ("missed", "invented")}
    for metric in METRICS:
        values = [row[metric] for row in rows if row[metric] is not None]
        summary |= dict(
            zip((metric, f"{metric}_low", f"{metric}_high"), bootstrap(values) if values else [None] * 3, strict=True)
        )
    return summary


def _rounded(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: round(float(value), 6) if isinstance(value, float) else value for key, value in row.items()}
