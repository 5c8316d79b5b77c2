"""report.html: a table of the results, those that most need a look first, and a viewer for each."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from slicewise.batch.ledger import Entry, Row
from slicewise.batch.measurements import structures_in, units_in
from slicewise.reports.listing import Cell, Column, Line, Listing
from slicewise.reports.pages import render
from slicewise_data.core.anatomy import colour_of, hex_colour
from slicewise_data.core.files import write_text

_ORDER = {"failed": 0, "done": 1, "skipped": 2}
# What an export holds beside its scans. Nobody expects a mask of these.
_NOT_SCANS = {"RTSTRUCT", "RTPLAN", "RTDOSE", "RTRECORD", "RTIMAGE", "SEG", "SR", "REG", "KO", "PR", "DOC"}
_CONFIDENCE = Column("Confidence", digits=2, is_score=True)
_DESCRIBING = (Column("Status"), Column("Patient"), Column("Date"), Column("Description"), _CONFIDENCE)


def write_report(path: Path, results: Sequence[tuple[Row, Entry]]) -> None:
    """Failures come first, then the results from the least confident to the most, then what was skipped."""
    scans, others = [], Counter[str]()
    for row, entry in results:
        if row["status"] == "skipped" and entry.record.modality in _NOT_SCANS:
            others[entry.record.modality] += 1
        else:
            scans.append((row, entry))
    scans.sort(key=lambda pair: (_ORDER.get(pair[0]["status"], 0), pair[0].get("confidence") or 0))
    models = sorted({row["model"] for row, _ in scans if row.get("model")})
    sizes = _size_columns(scans)
    units = {column.unit for column in sizes.values()}
    means = list(dict.fromkeys(pair for row, _ in scans if structures_in(row) for pair in units_in(row).items()))
    mean_columns = [Column(f"Mean {ending[1:]}".strip(), unit) for ending, unit in means]
    listing = Listing(
        [*_DESCRIBING, *sizes.values(), Column("Remarks")],
        [Column("Size", " or ".join(sorted(units))), *mean_columns, _CONFIDENCE],
        [_line(row, entry, list(sizes), means, names_model=len(models) > 1) for row, entry in scans],
        no_slices="There are no slices of this result. Segmenting the scan into a new folder makes them.",
    )
    counts = Counter(row["status"] for row, _ in scans)
    write_text(path, render("batch.html", listing=listing, models=models, counts=counts, others=others))


def _size_columns(scans: Sequence[tuple[Row, Entry]]) -> dict[str, Column]:
    """By their names in results.csv. They come from the rows, since one folder may hold several models' results."""
    columns = {}
    for row, entry in scans:
        for number, name in enumerate(structures_in(row), start=1):
            key = _size_key(row, name)
            if key not in columns:
                unit = "mL" if key.endswith("_ml") else "pixels"
                columns[key] = Column(name, unit, colour=_colour(entry, name, number))
    return columns


def _line(
    row: Row, entry: Entry, size_keys: Sequence[str], means: Sequence[tuple[str, str]], names_model: bool
) -> Line:
    date = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", row.get("study_date") or "")
    # A series goes by its description and an image file by its name. A UID is the last resort.
    described: list[Cell] = [row.get("patient_id") or "", date, row.get("description") or row["input"]]
    structures, shades, units = [], {}, units_in(row)
    for number, name in enumerate(structures_in(row), start=1):
        key, confidence = _size_key(row, name), row.get(f"{name}_confidence")
        size = row.get(key) or "not found"
        found = [row[f"{name}_mean_intensity{end}"] if units.get(end) == unit else None for end, unit in means]
        structures.append([name, _colour(entry, name, number), size, *found, confidence])
        if confidence is not None:
            shades[len(_DESCRIBING) + size_keys.index(key)] = confidence
    whence = f"Result: {row['output']}" if row.get("output") else f"Input: {row['input']}"
    has_slices = row.get("output") and entry.preview.exists()
    return Line(
        [row["status"], *described, row.get("confidence"), *map(row.get, size_keys), row["reason"]],
        title=" · ".join(str(cell) for cell in described if cell),
        remarks=list(filter(None, [row["reason"], whence, row.get("model") if names_model else None])),
        has_failed=row["status"] == "failed",
        structures=structures,
        slices=entry.preview.relative_to(entry.output).as_posix() if has_slices else None,
        shades=shades,
    )


def _size_key(row: Row, name: str) -> str:
    return f"{name}_volume_ml" if f"{name}_volume_ml" in row else f"{name}_pixels"


def _colour(entry: Entry, name: str, number: int) -> str:
    return hex_colour(entry.record.colours.get(name) or colour_of(number))
