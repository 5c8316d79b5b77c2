"""What a scan's probabilities and image say about how far to trust its mask."""

from collections.abc import Sequence

import numpy as np

from slicewise.plan.plan import Plan


class Evidence:
    """Gathered from each slice of the model's grid as it passes."""

    def __init__(self, plan: Plan, image: np.ndarray, spacing: np.ndarray) -> None:
        self.plan = plan

    def add(self, layers: Sequence[dict[int, np.ndarray]]) -> None:
        """Take in the next slice: per layer, the probabilities of its likely classes."""
