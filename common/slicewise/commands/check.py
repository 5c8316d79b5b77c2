"""`slicewise check`: a data set's problems, its structures, a contact sheet, and the plan that it would get."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slicewise.commands.check_page import CheckPage, measured_cases, size_unit, sizes_in
from slicewise.plan.rules import Budget, Planner
from slicewise.reports.results import Table
from slicewise_data.core.anatomy import colour_of
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.files import content_digest, write_text
from slicewise_data.core.text import as_list
from slicewise_data.datasets import open_dataset
from slicewise_data.datasets.catalogue import Entry
from slicewise_data.datasets.oddities import leaked_test_cases
from slicewise_data.datasets.structure_table import table_named, write_table
from slicewise_data.datasets.survey import Survey, survey

_log = logging.getLogger(__name__)


class Checked(Table):
    """A row for each structure to train: its value, the number of cases that have it, and its sizes there.

    `cases` is a table of each structure's size in each case, and `labels` holds the structures' names by value.
    """

    def __init__(self, surveyed: Survey, page: Path) -> None:
        unit, cases = size_unit(surveyed).lower(), measured_cases(surveyed)
        sizes = {case.name: sizes_in(surveyed, case.name) for case in cases}
        rows = []
        for value, name in surveyed.labels.items():
            drawn = [size for case in sizes.values() if (size := case[name])]
            row: dict[str, Any] = {"structure": name, "value": value, "cases": len(drawn)}
            for title, figure in (("smallest", min), ("median", statistics.median), ("largest", max)):
                row[f"{title}_{unit}"] = figure(drawn) if drawn else None
            rows.append(row)
        heading = f"{surveyed.dataset.layout}: {len(cases)} cases, and no problems. See {page}"
        super().__init__(rows, heading, notes=surveyed.notes())
        self.labels = surveyed.labels
        self.cases = Table(
            {"case": case.name, "patient": case.patient}
            | {f"{name}_{unit}": size for name, size in sizes[case.name].items()}
            for case in cases
        )


def check(
    dataset_dir: str | Path,
    output_dir: str | Path = "slicewise_check",
    structures: str | Path | Sequence[str] | None = None,
    minutes: float | None = None,
    channels: str | Sequence[str] | None = None,
) -> Checked:
    """Write check.html and structures.csv into `output_dir`, then raise if the data set has problems.

    `structures` is the names of those to train, or an edited structures.csv. `minutes` is the time to plan for.
    `channels` names the series of each study that make one scan.
    """
    chosen = [str(structures)] if isinstance(structures, Path) else as_list(structures)
    dataset, output = open_dataset(Path(dataset_dir), ChannelChoice.of(channels)), Path(output_dir)
    page = CheckPage(dataset)
    surveyed = survey(dataset, chosen, page.look_at)
    surveyed.problems += leaked_test_cases(dataset.test_cases, surveyed.prints)
    names = ", ".join(f"{value} {name}" for value, name in surveyed.labels.items())
    _log.info("%s: %d cases. Labels: %s.", dataset.layout, len(dataset.cases), names or "none")
    planner = Planner(surveyed, list(surveyed.prints.values()), Budget.of(minutes, on_gpu=False))
    if not surveyed.problems:
        planner.derive()
    notes = surveyed.notes()
    for line in (*planner.reasons, *notes):
        _log.info(line)
    entries = _coloured_entries(surveyed)
    page.write(output / "check.html", surveyed, entries, planner.reasons)
    _log.info("Look over the labels in %s", output / "check.html")
    _offer_table(entries, output / "structures.csv", table_named(chosen))
    surveyed.raise_problems()
    _log.info(
        "No problems found, but read the notes above on how the labels were taken." if notes else "No problems found."
    )
    return Checked(surveyed, output / "check.html")


def _coloured_entries(surveyed: Survey) -> list[Entry]:
    """The trained structures in the order of their values and in the colours that they will have, then the others."""
    trained = {entry.name: entry for entry in surveyed.entries if entry.is_trained}
    coloured = [
        replace(trained[name], colour=trained[name].colour or colour_of(value))
        for value, name in surveyed.labels.items()
    ]
    return [*coloured, *(entry for entry in surveyed.entries if not entry.is_trained)]


def _offer_table(entries: Sequence[Entry], path: Path, in_use: Path | None) -> None:
    """Write the table, unless the file there is no longer the one that was last written."""
    record = path.with_name(".structures.digest")
    if path.exists():
        if in_use and in_use.samefile(path):
            return
        if not record.is_file() or record.read_bytes() != content_digest(path).encode():
            _log.warning(
                "Your edited %s is kept, but was not used: pass it as --structures, or delete it for a new one.",
                path,
            )
            return
    write_table(entries, path)
    write_text(record, content_digest(path))
    _log.info("To rename, merge or leave out structures, edit %s and pass it as --structures.", path)
