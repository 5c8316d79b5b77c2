"""check.html: a data set's problems and structures, a table of its cases, and their labels over their scans."""

import math
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

from slicewise.reports.listing import Cell, Column, Line, Listing
from slicewise.reports.overlays import Panel, painted, panels_of
from slicewise.reports.pages import render
from slicewise.reports.scene import Scene
from slicewise.reports.slices import Slices, as_script, named, slices_of
from slicewise_data.core.anatomy import colour_of, hex_colour
from slicewise_data.core.files import atomic_path, digest, write_text
from slicewise_data.core.privacy import impersonal_name, without_paths
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case, Dataset, Problem
from slicewise_data.datasets.catalogue import Entry
from slicewise_data.datasets.survey import Survey

_MOST_PICTURES = 120
# A score that gives the lighter of the two shades.
_SHADED = 0.6
_SLICES_FOLDER = ".slicewise-check"


class CheckPage:
    """Give `look_at` to the survey, so that no scan is read twice, and then `write`."""

    def __init__(self, dataset: Dataset) -> None:
        self._shown = {case.name for case in dataset.cases[:: math.ceil(len(dataset.cases) / _MOST_PICTURES) or 1]}
        self._panels: dict[str, list[Panel]] = {}
        self._slices: dict[str, Slices] = {}

    def look_at(self, case: Case, image: Volume, labels: Structures) -> None:
        """Keep a case's pictures. Their names and colours are settled only when all cases have been read."""
        if case.name in self._shown:
            scene = Scene(image, labels)
            self._panels[case.name], self._slices[case.name] = panels_of(scene), slices_of(scene)

    def write(self, path: Path, surveyed: Survey, entries: Sequence[Entry], reasons: Sequence[str]) -> None:
        """Write the page, and beside it the slices that its viewer loads. `reasons` explain the plan."""
        colours = {value: traits.colour or colour_of(value) for value, traits in surveyed.traits.items()}
        swatches = {name: hex_colour(colours[value]) for value, name in surveyed.labels.items()}
        bodies = {value for value, traits in surveyed.traits.items() if traits.type == "EXTERNAL"}
        shutil.rmtree(path.with_name(_SLICES_FOLDER), ignore_errors=True)
        cases_of = Counter(case.patient for case in surveyed.dataset.cases)
        lines, pictures = [], {}
        for number, case in enumerate(measured_cases(surveyed)):
            reading, sizes = surveyed.readings[case.name], sizes_in(surveyed, case.name)
            # A UID tells nobody anything, so a case goes by its patient unless that has several.
            is_alone = cases_of[case.patient] == 1 and case.patient not in case.name
            title = case.patient if is_alone else " · ".join(dict.fromkeys([case.patient, case.name]))
            own_name = "" if case.name == case.patient else case.name
            cells: list[Cell] = [case.patient, *sizes.values(), own_name, "; ".join(reading.notes)]
            undrawn = {at: _SHADED for at, cell in enumerate(cells) if cell is None}
            line = Line(cells, title, [f"Case: {case.name}", *reading.notes], shades=undrawn)
            line.structures = [[name, swatches[name], size] for name, size in sizes.items()]
            if case.name in self._panels:
                panels = [panel.renumbered(reading.values) for panel in self._panels[case.name]]
                pictures[number] = painted(panels, colours.__getitem__, bodies)
                names = {own: surveyed.labels[value] for own, value in reading.values.items()}
                line.slices = f"{_SLICES_FOLDER}/{digest(case.name)}.js"
                with atomic_path(path.parent / line.slices) as partial:
                    partial.write_bytes(as_script(named(self._slices[case.name], names)))
            lines.append(line)
        unit = size_unit(surveyed)
        structures = [Column(name, unit, colour=colour) for name, colour in swatches.items()]
        listing = Listing(
            [Column("Patient"), *structures, Column("Case"), Column("Notes")],
            [Column("Size", unit)],
            lines,
            no_slices=f"Only {len(pictures)} cases, spread evenly over the data set, have slices.",
        )
        page = render(
            "check.html",
            survey=surveyed,
            problems=[_impersonal(problem, surveyed.dataset) for problem in surveyed.problems],
            notes=surveyed.notes(),
            entries=entries,
            colours=colours,
            listing=listing,
            reasons=reasons,
            pictures=pictures,
        )
        write_text(path, page)


def measured_cases(surveyed: Survey) -> list[Case]:
    """The cases that could be read, patient by patient."""
    cases = [case for case in surveyed.dataset.cases if case.name in surveyed.prints]
    return sorted(cases, key=lambda case: (case.patient, case.name))


def size_unit(surveyed: Survey) -> str:
    """Millilitres, unless a case has no spacing."""
    return "mL" if all(print_.space == "patient" for print_ in surveyed.prints.values()) else "pixels"


def sizes_in(surveyed: Survey, case: str) -> dict[str, float | None]:
    """Each label's size in a case by name, or None where it is not drawn."""
    print_ = surveyed.prints[case]
    unit = float(print_.spacing.prod()) / 1000 if size_unit(surveyed) == "mL" else 1
    sizes: dict[int, float | None] = dict.fromkeys(surveyed.uncontoured.get(case, ()))
    sizes |= {value: structure.voxels * unit for value, structure in print_.structures.items()}
    return {name: sizes.get(value, 0.0) for value, name in surveyed.labels.items()}


def _impersonal(problem: Problem, dataset: Dataset) -> Problem:
    """A DICOM export's files and folders may be named after patients, so only the console says where they lie."""
    if not dataset.layout.startswith("DICOM") or problem.case == "all cases":
        return problem
    is_case = any(case.name == problem.case for case in dataset.cases)
    name = problem.case if is_case else impersonal_name(PurePath(problem.case).name)
    return Problem(name, without_paths(re.sub(r"(?<=this series), in .*", "", problem.cause)))
