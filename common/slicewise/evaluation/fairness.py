"""Which cases make a fair test of a model, and what has to be said of the others."""

from collections.abc import Sequence

from slicewise.evaluation.cases import CaseScores
from slicewise.evaluation.predictions import ModelPredictions, Predictions
from slicewise_data.datasets.case import listed


def counted_cases(cases: Sequence[CaseScores]) -> list[CaseScores]:
    """Those that the model was not trained on. If there are none, all of them, which `notices` then says."""
    return [case for case in cases if case.seen_in != "training"] or list(cases)


def notices(cases: Sequence[CaseScores], predictions: Predictions, are_set_aside: bool) -> list[str]:
    """All that keeps the scores from being a plain test. `are_set_aside` says that the cases are meant as one."""
    trained, validated = ([case.name for case in cases if case.seen_in == use] for use in ("training", "validation"))
    found = []
    if not are_set_aside and not (isinstance(predictions, ModelPredictions) and predictions.seen):
        found.append(
            "No test cases are set aside, so all cases are scored. Those that a model was trained on flatter it."
        )
    if len(trained) == len(cases):
        found.append("This is not a test: the model was trained on every one of these cases.")
    elif trained:
        found.append(f"Left out of the summary, as the model was trained on them: {listed(trained)}.")
    if validated:
        found.append(
            f"These cases validated the model and chose its weights, so they flatter it a little: {listed(validated)}."
        )
    for part in dict.fromkeys(row["scored_on"] for case in cases for row in case.rows if row["scored_on"]):
        names = [case.name for case in cases if any(row["scored_on"] == part for row in case.rows)]
        found.append(
            f"In {listed(names)}, only {part} could be scored. "
            "That overlap is given as agreement, and does not tell how well a whole structure is found."
        )
    return found
