"""`slicewise evaluate`: scores per case and per structure, their summary, and a report of the worst cases."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from slicewise.evaluation.cases import Attempt, CaseScores, score_case
from slicewise.evaluation.fairness import counted_cases, notices
from slicewise.evaluation.matching import Scored
from slicewise.evaluation.predictions import ModelPredictions, Predictions
from slicewise.evaluation.report import WORST_SHOWN, evaluation_page
from slicewise.metrics.scores import METRICS, bootstrap
from slicewise.reports.results import Table
from slicewise.system.process import quick_thread_switches
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.files import write_csv, write_text
from slicewise_data.core.threads import LARGEST_OVERLAPPED
from slicewise_data.datasets import Case, Dataset
from slicewise_data.datasets.remarks import grouped
from slicewise_data.datasets.survey import survey

_log = logging.getLogger(__name__)
_PRINTED = (
    "structure",
    "cases",
    "missed",
    "dice",
    "dice_low",
    "dice_high",
    "hd95_mm",
    "volume_error_percent",
    "agreement",
)
_COLUMNS = list(
    dict.fromkeys(["case", "structure", "outcome", "dice", "confidence", *METRICS, "agreement", "scored_on", "seen_in"])
)


class Evaluation(Table):
    """The rows of summary.csv, one for each structure. `scores` is the table of scores.csv, with each case's own."""

    def __init__(self, cases: list[CaseScores], summary: list[dict[str, Any]], notes: Sequence[str] = ()) -> None:
        super().__init__(summary, shown=_PRINTED, notes=notes)
        self.cases, self.summary = cases, self.rows
        counted = counted_cases(cases)
        kind = "training case(s)" if counted[0].seen_in == "training" else "case(s)"
        self.heading = f"{self.mean_in_words} over {len(counted)} {kind}."
        rows = ({column: row[column] for column in _COLUMNS} for case in cases for row in case.rows)
        self.scores = Table(rows, shown=("case", "structure", "outcome", "dice", "hd95_mm", "volume_error_percent"))

    @property
    def mean_dice(self) -> float | None:
        """The mean over the structures of their means over the cases."""
        means = [row["dice"] for row in self.summary if row["dice"] is not None]
        return float(np.mean(means)) if means else None

    @property
    def mean_in_words(self) -> str:
        """The mean Dice, or where all labels are partial, the mean agreement with them."""
        agreements = [row["agreement"] for row in self.summary if row.get("agreement") is not None]
        if self.mean_dice is None and agreements:
            return f"Mean agreement with the partial labels {np.mean(agreements):.3f}"
        return f"Mean Dice {self.mean_dice or 0:.3f}"

    def raise_failures(self) -> None:
        """Raise if any case had no mask that could be scored."""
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
    are_set_aside, dataset = bool(dataset.test_cases or notice), replace(dataset, unlabelled=[])
    if dataset.test_cases:
        dataset = replace(dataset, cases=dataset.test_cases, test_cases=[], problems=[], notes=[])
    _log.info("Scoring %d case(s).", len(dataset.cases))
    surveyed = survey(dataset, measure=False)
    surveyed.raise_problems()
    scored = Scored.of(surveyed, predictions.plan if isinstance(predictions, ModelPredictions) else None)
    cases = _score_each(dataset.cases, predictions, scored, tolerance)
    scored.refuse_other_numbering(
        Counter(pair for case in cases for pair in case.suspects), Counter(v for case in cases for v in case.drawn)
    )
    unknown = _drop_unknown(cases, scored)
    rows = [row for case in cases for row in case.rows]
    names = [name for name in scored.labels.values() if name not in unknown]
    counted = [row for case in counted_cases(cases) for row in case.rows]
    metrics = [*METRICS, "agreement"] if any(row["scored_on"] for row in counted) else METRICS
    summary = [_summary(name, [row for row in counted if row["structure"] == name], metrics) for name in names]
    if all(case.seen_in == "training" for case in cases):
        summary = [row | {"seen_in": "training"} for row in summary]
    warnings = notices(cases, predictions, are_set_aside)
    notice = " ".join(filter(None, [notice, *warnings]))
    notes = [*surveyed.notes(missing="background"), *_notes(cases, [*scored.left_out, *unknown])]
    result = Evaluation(cases, summary, [notice, *notes] if notice else notes)
    write_csv(output / "scores.csv", _COLUMNS, map(_rounded, rows))
    write_csv(output / "summary.csv", result.columns, map(_rounded, summary))
    page = evaluation_page(
        cases,
        {name: scored.colour_of(value) for value, name in scored.labels.items() if name in names},
        next(iter(surveyed.readings.values())).space,
        subject=predictions.subject,
        notice=notice,
        notes=notes,
        heading=result.heading,
        summary=summary,
        tolerance=f"{tolerance:g}",
    )
    write_text(output / "report.html", page)
    for note in notes:
        _log.info(note)
    for row in result.summary:
        if row["dice"] is not None:
            _log.info("%(structure)s: Dice %(dice).3f (%(dice_low).3f to %(dice_high).3f), HD95 %(hd95_mm).1f", row)
        if row.get("agreement") is not None:
            _log.info("%(structure)s: agreement %(agreement).3f (%(agreement_low).3f to %(agreement_high).3f)", row)
    for warning in warnings:
        _log.warning(warning)
    _log.info("%s; see %s", result.mean_in_words, output / "report.html")
    return result


def _score_each(cases: Sequence[Case], predictions: Predictions, scored: Scored, tolerance: float) -> list[CaseScores]:
    """One case is scored while the next is segmented. Only the worst keep their slices."""
    done: list[CaseScores] = []
    shown: list[CaseScores] = []

    def score(attempt: Attempt) -> None:
        done.append(score_case(attempt, scored, tolerance, shown[-1] if len(shown) == WORST_SHOWN else None))
        shown[:] = sorted([*shown, done[-1]], key=lambda scores: scores.rank)
        if len(shown) > WORST_SHOWN:
            shown.pop().slices = None

    with ThreadPoolExecutor(1) as scorer, quick_thread_switches():
        scoring = None
        for case in tqdm(cases, "Scoring", leave=False, disable=None):
            attempt = Attempt.at(case, predictions, scored)
            if scoring:
                scoring.result()
            if attempt.image.voxels.size > LARGEST_OVERLAPPED:
                score(attempt)
            else:
                scoring = scorer.submit(score, attempt)
            # Or it would stay in memory beside the next.
            del attempt
        if scoring:
            scoring.result()
    return done


def _drop_unknown(cases: Sequence[CaseScores], scored: Scored) -> list[str]:
    """Take the structures that the masks' maker does not know out of the scores, and return their names."""
    masked = [case for case in cases if not case.error]
    unknown = [name for name in scored.labels.values() if masked and all(name in case.unknown for case in masked)]
    if len(unknown) == len(scored.labels):
        raise InputError(f"the data set has {', '.join(unknown)}, but the masks have none of these")
    for case in cases:
        case.rows = [row for row in case.rows if row["structure"] not in unknown]
    return unknown


def _notes(cases: Sequence[CaseScores], unscored: Sequence[str]) -> list[str]:
    notes = list(dict.fromkeys(note for case in cases for note in case.notes))
    notes += grouped({case.name: case.mask_notes for case in cases})
    if unscored:
        notes.append(f"Not scored, as the model does not know them: {', '.join(unscored)}.")
    if extra := dict.fromkeys(name for case in cases for name in case.extra):
        notes.append(f"Not scored, as the labels do not have them: {', '.join(extra)}.")
    return notes


def _summary(name: str, rows: Sequence[Mapping[str, Any]], metrics: Sequence[str]) -> dict[str, Any]:
    outcomes = [row["outcome"] for row in rows]
    summary: dict[str, Any] = {"structure": name, "cases": len(rows) - outcomes.count("absent")}
    summary |= {outcome: outcomes.count(outcome) for outcome in ("missed", "invented")}
    for metric in metrics:
        values = [row[metric] for row in rows if row[metric] is not None]
        summary |= dict(
            zip((metric, f"{metric}_low", f"{metric}_high"), bootstrap(values) if values else [None] * 3, strict=True)
        )
    return summary


def _rounded(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: round(float(value), 6) if isinstance(value, float) else value for key, value in row.items()}
