"""The names of a label map's values, from what `slicewise segment` and `slicewise convert` write beside it."""

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Structures
from slicewise_data.core.tables import as_written


@dataclass(frozen=True)
class Measured:
    """A mask's row in results.csv. It has every structure that the model knows, in the order of their values."""

    sizes: dict[str, float]
    in_ml: bool
    confidences: dict[str, float]

    def names_in(self, mask: Structures, file_name: str) -> dict[int, str]:
        """The name of each value that occurs. The row does not hold the values, but their order and sizes tell."""
        unit = mask.voxel_ml if self.in_ml else 1
        found = {value: part.size * unit for value in mask.boxes if (part := mask.part(value))}
        pending = [name for name, size in self.sizes.items() if size]
        names = {}
        for value, size in found.items():
            fitting = [name for name in pending if math.isclose(size, self.sizes[name], rel_tol=1e-5, abs_tol=1e-4)]
            if fitting:
                names[value] = fitting[0]
                pending.remove(fitting[0])
        # What has been edited since has another size, but still its place in the order.
        edited = [value for value in found if value not in names]
        if edited and len(edited) != len(pending):
            raise InputError(f"{file_name} no longer fits its row in results.csv; name its values in a labels.json")
        return names | dict(zip(edited, pending, strict=False))


class ResultTables:
    """The results.csv files above some masks. Each is read once."""

    def __init__(self) -> None:
        self._tables: dict[Path, dict[Path, Measured]] = {}

    def row_of(self, mask: Path) -> Measured | None:
        """The row that `slicewise segment` wrote for this mask, if it did."""
        for folder in mask.parents:
            if folder not in self._tables:
                self._tables[folder] = _read_results(folder / "results.csv")
            # A series has a folder as its output, and an image file a file.
            row = self._tables[folder].get(mask)
            if not row and mask.name == "mask.nii.gz":
                row = self._tables[folder].get(mask.parent)
            if row:
                return row
        return None


def _read_results(path: Path) -> dict[Path, Measured]:
    if not path.is_file():
        return {}
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            rows = list(csv.DictReader(file, restval=""))
            return {path.parent / as_written(row["output"]): _measured(row) for row in rows if row.get("output")}
        except (csv.Error, ValueError) as error:
            raise InputError(f"results.csv is not as slicewise wrote it: {error}") from error


def _measured(row: Mapping[str, str]) -> Measured:
    def figures(suffix: str) -> dict[str, float]:
        columns = [column for column in row if column and column.endswith(suffix) and row[column]]
        return {as_written(column.removesuffix(suffix)): float(row[column]) for column in columns}

    volumes = figures("_volume_ml")
    return Measured(volumes or figures("_pixels"), bool(volumes), figures("_confidence"))
