"""What the readers of RTSTRUCT and SEG return."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from slicewise_data.core.structures import Traits


@dataclass
class Drawing:
    """One ROI or segment. It is drawn only when wanted, as that takes most of the time."""

    # As the file spells it, and empty if it has none.
    name: str
    number: int
    traits: Traits
    # Returns the (slices, rows, columns) mask on the source slices, and adds to the list whatever the user should
    # know of it. None where the file holds nothing to draw.
    draw: Callable[[list[str]], np.ndarray] | None
    remarks: list[str] = field(default_factory=list)


OUTSIDE = "left out, for lying outside the image"
