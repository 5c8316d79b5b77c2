"""The table of scans that reports share. The browser sorts and filters it, and a line opens the viewer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slicewise.reports.slices import Slices

Cell = str | float | None


class Column(NamedTuple):
    """A column of the table, or of the viewer's list of structures."""

    title: str
    unit: str = ""
    # After the decimal point. None gives three significant digits, which suits sizes.
    digits: int | None = None
    # As `#rrggbb`, for a column that belongs to a structure.
    colour: str = ""
    # Whether it runs from 0 to 1, and is shaded by how poor it is.
    is_score: bool = False


@dataclass
class Line:
    """One scan."""

    cells: Sequence[Cell]
    title: str
    # What the viewer says under the title. The filter searches these too.
    remarks: Sequence[str] = ()
    has_failed: bool = False
    # Each structure's name and colour, then a cell for each of the listing's `details`.
    structures: Sequence[Sequence[Cell]] = ()
    # The slices themselves, or the path from the page to their script.
    slices: Slices | str | None = None
    # By column number, the score by which a cell that is no score is shaded.
    shades: dict[int, float] = field(default_factory=dict)


@dataclass
class Listing:
    """`lines` are in the order in which the page opens. `details` are the columns of the viewer's structures."""

    columns: Sequence[Column]
    details: Sequence[Column]
    lines: Sequence[Line]
    # What the viewer says of a line that has structures but no slices.
    no_slices: str = "There are no slices of this scan."

    def as_json(self) -> dict[str, Any]:
        """What table.js reads."""
        return {
            "columns": [column._asdict() for column in self.columns],
            "details": [column._asdict() for column in self.details],
            "lines": [vars(line) for line in self.lines],
            "no_slices": self.no_slices,
        }
