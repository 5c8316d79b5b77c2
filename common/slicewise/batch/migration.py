"""Output folders of release 0.2, whose ledger has only finished results and does not say what their inputs were."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from slicewise.batch.ledger import Entry, Record, Row
from slicewise_data import formats
from slicewise_data.core.errors import SlicewiseError
from slicewise_data.core.files import digest, safe_name
from slicewise_data.core.privacy import impersonal_name, without_paths
from slicewise_data.datasets.inputs import Input

# Stands for the input folder, which those records do not give.
UNKNOWN_ROOT = "unknown"
_TEXT_COLUMNS = ("input", "status", "reason", "on_server", "output", "patient_id", "study_date", "description")


def migrate(output: Path, task: str, entries: Sequence[Entry]) -> None:
    """Give each result its key and name, and each row that only results.csv has a record. It may be repeated."""
    table = _table(output)
    servers = {row.get("output"): row["on_server"] for row in table if row.get("on_server")}
    for entry in entries:
        record = entry.record
        if record.row and not record.key:
            name = record.row["output"]
            is_folder = entry.path.stem == digest(name)
            record.key = name if is_folder else name.removesuffix(formats.suffix_of(Path(name)))
            record.name, record.root = record.row["input"], UNKNOWN_ROOT
            if name in servers:
                record.row["on_server"] = servers[name]
            entry.save()
    finished = {(entry.record.name, (entry.record.row or {}).get("patient_id", "")) for entry in entries}
    for number, row in enumerate(table):
        if row["status"] != "done" and (row["input"], row.get("patient_id", "")) not in finished:
            _keep_row(output, task, row, number)


def is_made_from(entry: Entry, item: Input) -> bool:
    """Whether a migrated entry of the input's name is that input's, and not another patient's."""
    row = entry.record.row or entry.record.last_row or {}
    if item.info:
        # That release struck the name from the ID too.
        pattern = ".*".join(map(re.escape, row.get("patient_id", "").removeprefix("'").split("***")))
        return bool(re.fullmatch(pattern, item.info.patient_id))
    if not (item.is_image_file and entry.is_intact):
        return True
    try:
        volume, result = item.read(), formats.read_volume(entry.output / row["output"])
    except SlicewiseError:
        return True
    if result.shape != volume.shape or not np.allclose(result.affine, volume.affine, atol=0.01):
        return False
    # The mean intensities under its mask are a fingerprint of the scan.
    means = [mean for column, mean in row.items() if column.endswith("_mean_intensity") and mean is not None]
    if not means or volume.space == "picture":
        return True
    labels, image = result.voxels[0], volume.voxels[0]
    found = [image[labels == value].mean(dtype=float) for value in np.unique(labels) if value]
    return all(any(math.isclose(mean, other, rel_tol=1e-4, abs_tol=1e-6) for other in found) for mean in means)


def _table(output: Path) -> list[Row]:
    if not (output / "results.csv").is_file():
        return []
    # A spreadsheet may have saved it since.
    with (output / "results.csv").open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = [{column: row[column] for column in _TEXT_COLUMNS if row.get(column)} for row in csv.DictReader(file)]
    return [{"reason": ""} | row for row in rows if "input" in row and "status" in row]


def _keep_row(output: Path, task: str, row: Row, number: int) -> None:
    name, path = row["input"], Path(row["input"])
    is_series = not {"patient_id", "study_date", "description"}.isdisjoint(row)
    is_stray = not is_series and not formats.format_of(path)
    if is_stray and name != "a folder":
        row = row | {"input": impersonal_name(name), "reason": row["reason"].replace(name, impersonal_name(name))}
    row = row | {"reason": without_paths(row["reason"])}
    # The key becomes a path once the input is mended.
    key = path.with_name(formats.stem_of(path)).as_posix() if formats.format_of(path) else safe_name(row["input"])
    entry = Entry.of(output, task, key)
    if entry.record.key and entry.record.last_row != row:
        key = f"{key}_{number}"
        entry = Entry.of(output, task, key)
    entry.record = Record(key, row["input"], root=UNKNOWN_ROOT, files=entry.record.files, last_row=row)
    if is_stray:
        entry.record.is_stray, entry.record.folders = True, [UNKNOWN_ROOT]
    entry.save()
