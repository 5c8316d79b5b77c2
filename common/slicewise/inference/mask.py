"""What a model finds in a scan."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from slicewise_data import formats
from slicewise_data.core.structures import Structures


class Mask(Structures):
    """The structures found in a scan, on its own grid. `mask["liver"]` is one of them, and `voxels` all as one map."""

    # The Dice that the mask is expected to have, from 0 to 1: over all structures, and for each by name.
    # A structure that is rightly absent from the scan has None.
    confidence: float | None = None
    confidences: Mapping[str, float | None] = MappingProxyType({})

    def save(self, path: str | Path) -> None:
        """Write the mask as NIfTI, NRRD, MHA or PNG, by the path's suffix."""
        formats.write_labels(self, Path(path))
