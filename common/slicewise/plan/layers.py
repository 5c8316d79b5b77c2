"""Which structures can share a layer of the network's output, judged by how their labels overlap."""

from collections.abc import Collection, Sequence

import numpy as np

from slicewise_data.datasets.fingerprint import Fingerprint

# Neighbours that were drawn one by one share a sliver. Up to this share of the smaller, they merely touch.
_SLIVER = 0.05


def derive_layers(values: Collection[int], prints: Sequence[Fingerprint]) -> list[list[int]]:
    """Few layers in which no two structures overlap in any case. Small structures, such as organs, come first."""
    overlapping = {frozenset(pair) for case in prints for pair, share in case.overlaps.items() if share > _SLIVER}

    def size(value: int) -> float:
        return float(np.median([case.structures[value].voxels for case in prints if value in case.structures] or [0]))

    layers: list[list[int]] = []
    for value in sorted(values, key=size):
        for layer in layers:
            if not any(frozenset((value, other)) in overlapping for other in layer):
                layer.append(value)
                break
        else:
            layers.append([value])
    return [sorted(layer) for layer in layers]
