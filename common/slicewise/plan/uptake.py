"""The plan's rules for PET. An SUV means the same in every scan, so it gets fixed windows, as CT does."""

from collections.abc import Iterable, Sequence

import numpy as np

from slicewise_data.core.volume import SUV
from slicewise_data.datasets.fingerprint import Fingerprint, StructurePrint

# Blood, liver and the faintest lesions all lie below this.
_USUAL_TOP = 5.0


def suv_channels(prints: Sequence[Fingerprint]) -> list[int]:
    """The image channels that are in SUV in every case."""
    return sorted(set.intersection(*({n for n, units in enumerate(p.units) if units == SUV} for p in prints)))


def suv_windows(structures: Iterable[Sequence[StructurePrint]], source: int) -> list[tuple[float, float]]:
    """A window up to the hottest structure, and a narrow one too if that would flatten the tissue around it."""
    top = 1.2 * max(np.percentile([one.intensities[source, 3] for one in found], 75) for found in structures)
    wide = (0.0, float(max(np.ceil(top), _USUAL_TOP)))
    return [wide, (0.0, _USUAL_TOP)] if wide[1] > 3 * _USUAL_TOP else [wide]
