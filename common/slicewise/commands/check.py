"""`slicewise check`: a data set's problems, its structures, a contact sheet, and the plan that it would get."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from slicewise.plan.rules import Budget, Planner
from slicewise.reports.overlays import Panel, painted, panels_of
from slicewise.reports.pages import render
from slicewise_data.core.anatomy import colour_of
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.files import content_digest, write_text
from slicewise_data.core.structures import Structures
from slicewise_data.core.text import as_list
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case, open_dataset
from slicewise_data.datasets.catalogue import Entry
from slicewise_data.datasets.oddities import leaked_test_cases
from slicewise_data.datasets.structure_table import table_named, write_table
from slicewise_data.datasets.survey import Survey, survey

_log = logging.getLogger(__name__)
_MOST_PICTURES = 120


def check(
    dataset_dir: str | Path,
    output: str | Path,
    structures: str | Path | Sequence[str] | None = None,
    minutes: float | None = None,
    channels: str | Sequence[str] | None = None,
) -> Survey:
    """Write check.html and structures.csv into `output`, then raise if the data set has problems.

    `structures` is the names of those to train, or an edited structures.csv. `minutes` is the time to plan for.
    `channels` names the series of each study that make one scan.
    """
    chosen = [str(structures)] if isinstance(structures, Path) else as_list(structures)
    dataset, output = open_dataset(Path(dataset_dir), ChannelChoice.of(channels)), Path(output)
    shown = {case.name for case in dataset.cases[:: math.ceil(len(dataset.cases) / _MOST_PICTURES) or 1]}
    panels: dict[str, list[Panel]] = {}

    def keep_panels(case: Case, image: Volume, labels: Structures) -> None:
        if case.name in shown:
            panels[case.name] = panels_of(image, labels)

    surveyed = survey(dataset, chosen, keep_panels)
    surveyed.problems += leaked_test_cases(dataset.test_cases, surveyed.prints)
    names = ", ".join(f"{value} {name}" for value, name in surveyed.labels.items())
    _log.info("%s: %d cases. Labels: %s.", dataset.layout, len(dataset.cases), names or "none")
    planner = Planner(surveyed, list(surveyed.prints.values()), Budget.of(minutes, on_gpu=False))
    if not surveyed.problems:
        planner.derive()
    notes = surveyed.notes()
    for line in (*planner.reasons, *notes):
        _log.info(line)
    write_text(output / "check.html", _page(surveyed, planner.reasons, panels))
    _log.info("Look over the labels in %s", output / "check.html")
    _offer_table(_coloured_entries(surveyed), output / "structures.csv", table_named(chosen))
    surveyed.raise_problems()
    _log.info(
        "No problems found, but read the notes above on how the labels were taken." if notes else "No problems found."
    )
    return surveyed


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


def _page(surveyed: Survey, reasons: Sequence[str], panels: Mapping[str, Sequence[Panel]]) -> str:
    colours = {value: traits.colour or colour_of(value) for value, traits in surveyed.traits.items()}
    bodies = {value for value, traits in surveyed.traits.items() if traits.type == "EXTERNAL"}
    cases = [case for case in surveyed.dataset.cases if case.name in surveyed.prints]
    cases.sort(key=lambda case: (case.patient, case.name))
    titles = {case.name: case.name if case.patient in case.name else f"{case.patient}: {case.name}" for case in cases}
    pictures = {}
    for case in filter(panels.__contains__, titles):
        renumbered = [panel.renumbered(surveyed.readings[case].values) for panel in panels[case]]
        pictures[case] = painted(renumbered, colours.__getitem__, bodies)
    has_volumes = all(print_.space == "patient" for print_ in surveyed.prints.values())
    return render(
        "check.html",
        survey=surveyed,
        notes=surveyed.notes(),
        entries=_coloured_entries(surveyed),
        colours=colours,
        unit="mL" if has_volumes else "pixels",
        grid=[(title, _sizes(surveyed, case, has_volumes)) for case, title in titles.items()],
        reasons=reasons,
        titles=titles,
        pictures=pictures,
    )


def _sizes(surveyed: Survey, case: str, in_ml: bool) -> list[float | None]:
    """Each label's size in a case, or None where it is not drawn."""
    print_ = surveyed.prints[case]
    unit = float(print_.spacing.prod()) / 1000 if in_ml else 1
    sizes: dict[int, float | None] = dict.fromkeys(surveyed.uncontoured.get(case, ()))
    sizes |= {value: structure.voxels * unit for value, structure in print_.structures.items()}
    return [sizes.get(value, 0) for value in surveyed.labels]
