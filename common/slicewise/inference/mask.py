"""What a model finds in a scan."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from slicewise.reports.overlays import three_planes
from slicewise.reports.pages import data_url
from slicewise.reports.results import Table
from slicewise_data import formats
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume

if TYPE_CHECKING:
    import pandas as pd


class Mask(Structures):
    """The structures found in a scan, on its own grid. `mask["liver"]` is one of them, and `voxels` all as one map.

    It prints as a table of its structures. In a notebook it also draws itself over its scan.
    """

    # The Dice that the mask is expected to have, from 0 to 1: over all structures, and for each by name.
    # A structure that is rightly absent from the scan has None.
    confidence: float | None = None
    confidences: Mapping[str, float | None] = MappingProxyType({})
    _picture: bytes | None = None

    def save(self, path: str | Path) -> None:
        """Write the mask as NIfTI, NRRD, MHA or PNG, by the path's suffix."""
        formats.write_labels(self, Path(path))

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each structure, with its value, size and confidence."""
        return self._table().to_dataframe()

    def ready_to_show(self, scan: Volume) -> Self:
        """Draw the picture now if a notebook may ask for it: keeping the scan would take far more memory."""
        if "IPython" in sys.modules:
            self._picture = three_planes(scan, self)
        return self

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        blank = Volume(np.broadcast_to(np.uint8(0), self.shape), self.affine, space=self.space)
        picture = data_url(self._picture or three_planes(blank, self))
        return f'<img src="{picture}" alt="The mask in three planes">{self._table()._repr_html_()}'

    def _table(self) -> Table:
        rows: list[dict[str, Any]] = []
        for value, name in self.names.items():
            part = self.part(value)
            count = part.size if part else 0
            size = {"volume_ml": count * self.voxel_ml} if self.space == "patient" else {"pixels": count}
            rows.append({"structure": name, "value": value, **size, "confidence": self.confidences.get(name)})
        confidence = "" if self.confidence is None else f", confidence {self.confidence:.2f}"
        return Table(rows, f"Mask of {' x '.join(map(str, self.shape))} voxels{confidence}")
