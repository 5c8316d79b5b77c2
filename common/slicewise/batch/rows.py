"""The rows of results.csv. They are shared, so nothing in them names the patient."""

import errno
from collections.abc import Iterable, Sequence
from pathlib import Path

from slicewise.batch.ledger import Row
from slicewise_data.core.errors import describe
from slicewise_data.core.files import write_csv
from slicewise_data.datasets.inputs import Input

_FIRST = ("input", "status", "reason")
_LAST = ("output", "patient_id", "study_date", "description", "model")


def row_of(item: Input, status: str, *reasons: str) -> Row:
    """The columns that every row has. The reasons must have passed through `cause_of` or `Input.redact`."""
    row = {"input": item.name, "status": status, "reason": joined(*reasons)}
    if item.info:
        row["patient_id"] = item.info.patient_id
        row["study_date"] = item.scrub(item.info.study_date)
        row["description"] = item.scrub(item.info.description)
    return row


def with_reasons(row: Row, *reasons: str) -> Row:
    """The row with more reasons before its own."""
    return row | {"reason": joined(*reasons, row["reason"])}


def joined(*reasons: str) -> str:
    """Reasons as one cell."""
    return "; ".join(dict.fromkeys(filter(None, reasons)))


def cause_of(error: Exception, item: Input) -> str:
    """An error as a row's reason. A full disk is raised instead, as it would fail every input."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(error.errno, "The disk is full. Free some space, then run the same command") from error
    return item.redact(error.strerror if isinstance(error, OSError) and error.strerror else describe(error))


def write_table(path: Path, rows: Sequence[Row], measured: Iterable[str] = ()) -> None:
    """Write the rows, with the `measured` columns first among the measurements."""
    found = [*measured, *(column for row in rows for column in row)]
    last = [column for column in _LAST if column != "model" or column in found]
    columns = dict.fromkeys([*_FIRST, *(column for column in found if column not in _LAST), *last])
    write_csv(path, list(columns), rows)
