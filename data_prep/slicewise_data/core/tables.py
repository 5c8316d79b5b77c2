"""Reading CSV files as spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from slicewise_data.core.errors import InputError
from slicewise_data.core.text import name_key

_MOST_LINES_ABOVE_HEADER = 50


def read_table(
    path: Path, columns: Mapping[str, Collection[str]], required: Sequence[str]
) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells by column. `columns` holds the titles that each column may have.

    The header is the first line that has the required columns, with whichever separator gives it the most columns.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        for number, line in enumerate(lines[:_MOST_LINES_ABOVE_HEADER]):
            headers = {delimiter: _header(line, delimiter, columns) for delimiter in ",;\t|"}
            delimiter = max(headers, key=lambda delimiter: len(set(headers[delimiter])))
            if set(required) <= set(headers[delimiter]):
                return _rows(path, lines, number + 1, delimiter, headers[delimiter], columns)
    except UnicodeDecodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    except csv.Error as error:
        raise InputError(f"{path.name} is not a CSV file: {error}") from error
    raise InputError(f"{path.name} needs a header line with the column(s) {' and '.join(map(repr, required))}")


def as_written(cell: str) -> str:
    """A cell without the quote with which `write_csv` keeps text from running as a formula."""
    return re.sub(r"^'(?=\s*[=+\-@])", "", cell.strip())


def _header(line: str, delimiter: str, columns: Mapping[str, Collection[str]]) -> list[str | None]:
    by_title = {title: column for column, titles in columns.items() for title in titles}
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [by_title.get(name_key(cell)) for cell in cells]


def _rows(
    path: Path,
    lines: Sequence[str],
    start: int,
    delimiter: str,
    header: Sequence[str | None],
    columns: Mapping[str, Collection[str]],
) -> list[tuple[int, dict[str, str]]]:
    for column in columns:
        if header.count(column) > 1:
            raise InputError(f"{path.name} has more than one {column} column")
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    rows = []
    for cells in reader:
        line = start + reader.line_num
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path.name}, line {line}, has more cells than the header; quote text with a '{delimiter}'"
            )
        padded = [*cells, *[""] * len(header)]
        row = {column: as_written(cell) for column, cell in zip(header, padded, strict=False) if column}
        repeats_header = all(name_key(cell) in columns[column] for column, cell in row.items())
        if any(row.values()) and not repeats_header:
            rows.append((line, row))
    return rows
