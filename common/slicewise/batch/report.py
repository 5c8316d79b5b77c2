"""report.html: every row with its picture, those that most need a look first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slicewise.batch.ledger import Entry, Row
from slicewise.batch.measurements import structures_in
from slicewise.reports.pages import data_url, render
from slicewise_data.core.anatomy import colour_of
from slicewise_data.core.files import write_text

_ORDER = {"failed": 0, "done": 1, "skipped": 2}


def write_report(path: Path, results: Sequence[tuple[Row, Entry]]) -> None:
    """Failures come first, then the results from the least confident to the most, then what was skipped."""
    ordered = sorted(results, key=lambda pair: (_ORDER.get(pair[0]["status"], 0), pair[0].get("confidence") or 0))
    studies = [
        {"row": row, "picture": _picture(row, entry), "structures": _structures(row, entry)} for row, entry in ordered
    ]
    models = sorted({row["model"] for row, _ in results if row.get("model")})
    write_text(path, render("batch.html", studies=studies, models=models))


def _picture(row: Row, entry: Entry) -> str | None:
    return data_url(entry.preview.read_bytes()) if row.get("output") and entry.preview.exists() else None


def _structures(row: Row, entry: Entry) -> list[dict[str, Any]]:
    """From the row itself, since the results in one folder may be those of several models."""
    return [
        {
            "name": name,
            "colour": entry.record.colours.get(name) or colour_of(number),
            "size": row.get(f"{name}_volume_ml", row.get(f"{name}_pixels")),
            "is_volume": f"{name}_volume_ml" in row,
            "mean": row[f"{name}_mean_intensity"],
            "confidence": row.get(f"{name}_confidence"),
        }
        for number, name in enumerate(structures_in(row), start=1)
    ]
