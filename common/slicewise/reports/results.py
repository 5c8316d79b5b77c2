"""What the Python API returns: rows that print as a table, show in a notebook, and turn into a DataFrame."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from slicewise.reports.pages import render

if TYPE_CHECKING:
    import pandas as pd

_MOST_SHOWN = 60


class Table:
    """Rows with the same columns. Iterating gives each row as a dictionary.

    `heading` stands above the printed table and `notes` below it. `shown` names the columns to print, which are
    otherwise all of them; `to_dataframe` always has all.
    """

    def __init__(
        self,
        rows: Iterable[Mapping[str, Any]],
        heading: str = "",
        shown: Sequence[str] | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        self.rows = [dict(row) for row in rows]
        self.heading, self.notes = heading, list(notes)
        self.columns = list(dict.fromkeys(column for row in self.rows for column in row))
        self.shown = [column for column in shown or self.columns if column in self.columns]

    def to_dataframe(self) -> pd.DataFrame:
        """Every row and column as a pandas DataFrame."""
        import pandas as pd

        # A column with no value is NaN, as it is when pandas reads the same table from its CSV file.
        empty = [column for column in self.columns if all(row.get(column) in (None, "") for row in self.rows)]
        return pd.DataFrame(self.rows, columns=self.columns).assign(**dict.fromkeys(empty, float("nan")))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.rows[index]

    def __repr__(self) -> str:
        grid = [self.shown, *self._cells()] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        aligns = [str.ljust if self._is_text(column) else str.rjust for column in self.shown]
        lines = [
            "  ".join(align(cell, width) for align, cell, width in zip(aligns, cells, widths, strict=True)).rstrip()
            for cells in grid
        ]
        return "\n".join(filter(None, [self.heading, *lines, *self._remarks()]))

    def _repr_html_(self) -> str:
        return render("table.html", table=self, cells=self._cells(), remarks=self._remarks())

    def _cells(self) -> list[list[str]]:
        return [[_text(row.get(column)) for column in self.shown] for row in self.rows[:_MOST_SHOWN]]

    def _remarks(self) -> list[str]:
        hidden = len(self.rows) - _MOST_SHOWN
        return [f"... and {hidden} more rows", *self.notes] if hidden > 0 else self.notes

    def _is_text(self, column: str) -> bool:
        return any(isinstance(row.get(column), str) for row in self.rows)


def _text(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}"
    return str(value)
