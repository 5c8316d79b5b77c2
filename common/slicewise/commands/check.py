"""`slicewise check`: a data set's problems, a contact sheet of its labels, and the plan that it would get."""

import logging
from collections.abc import Sequence
from pathlib import Path

from slicewise.plan.rules import Budget, Planner
from slicewise.reports.overlays import three_planes
from slicewise.reports.pages import data_url, render
from slicewise_data.core.files import write_text
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case, open_dataset
from slicewise_data.datasets.survey import survey

_log = logging.getLogger(__name__)
_MOST_PICTURES = 120


def check(
    dataset_dir: Path, output: Path, structures: Sequence[str] | None = None, minutes: float | None = None
) -> None:
    dataset = open_dataset(dataset_dir)
    shown = {case.name for case in dataset.cases[:: max(1, -(-len(dataset.cases) // _MOST_PICTURES))]}
    pictures: dict[str, tuple[str, dict[int, str]]] = {}

    def draw(case: Case, image: Volume, labels: Structures) -> None:
        if case.name in shown:
            pictures[case.name] = data_url(three_planes(image, labels)), labels.names

    surveyed = survey(dataset, structures, draw)
    names = ", ".join(f"{value} {name}" for value, name in surveyed.labels.items())
    _log.info("%s: %d cases. Labels: %s.", dataset.layout, len(dataset.cases), names or "none")
    planner = Planner(surveyed, list(surveyed.prints.values()), Budget.of(minutes, on_gpu=False))
    if not surveyed.problems:
        planner.derive()
    for line in (*planner.reasons, *surveyed.notes()):
        _log.info(line)
    page = render("check.html", survey=surveyed, reasons=planner.reasons, pictures=sorted(pictures.items()))
    write_text(output / "check.html", page)
    _log.info("Look over the labels in %s", output / "check.html")
    surveyed.raise_problems()
    _log.info("No problems found.")
