"""Each structure's size and mean intensity, and the units of those."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from slicewise.plan.plan import Plan
from slicewise_data.core.boxes import run_starts
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import HU, SUV, Space, Volume

UNIT = "intensity_unit"
_MEAN = "mean_intensity"


def by_channel(column: str, channels: Sequence[str]) -> list[str]:
    """The column itself for the first channel, and with its name for each further one."""
    return [column, *(f"{column}_{name}" for name in channels[1:])]


def channel_names(plan: Plan) -> list[str]:
    """What columns call a model's channels. Of a picture, only the first is measured."""
    count = 1 if plan.space == "picture" else plan.image_channels
    return list(plan.series.names) if plan.series else [str(number) for number in range(count)]


def measurement_columns(names: Iterable[str], space: Space, channels: Sequence[str] = ()) -> list[str]:
    """For each structure: its size, then its mean intensity in each channel."""
    # Without a spacing there is no volume, only a count.
    size = "volume_ml" if space == "patient" else "pixels"
    return [f"{name}_{measure}" for name in names for measure in (size, *by_channel(_MEAN, channels))]


def structures_in(columns: Iterable[str]) -> list[str]:
    """The names of the structures that a row with these columns measures."""
    return [column.removesuffix(f"_{_MEAN}") for column in columns if column.endswith(f"_{_MEAN}")]


def units_in(row: Mapping[str, Any]) -> dict[str, str]:
    """The unit of each channel that a row measures, by the ending of its columns. Earlier releases stated none."""
    return {"": ""} | {column.removeprefix(UNIT): row[column] for column in row if column.startswith(UNIT)}


def measure(volume: Volume, mask: Structures, plan: Plan | None = None) -> dict[str, float | str | None]:
    """The figures and the intensities' units by column. Each structure counts whole. `plan` is that of its model."""
    channels = channel_names(plan) if plan else [quantity.name for quantity in volume.quantities] or [""]
    totals = [_totals(image, mask) for image in volume.voxels[: len(channels)]]
    voxel = mask.voxel_ml if volume.space == "patient" else 1
    figures: list[float | str | None] = []
    for value in mask.names:
        count = totals[0][0][value]
        figures.append(round(float(count * voxel), 4))
        figures += [float(f"{sums[value] / count:.6g}") if count else None for _, sums in totals]
    figures += [_unit(volume, number, plan) for number in range(len(channels))]
    columns = [*measurement_columns(mask.names.values(), volume.space, channels), *by_channel(UNIT, channels)]
    return dict(zip(columns, figures, strict=True))


def _unit(volume: Volume, channel: int, plan: Plan | None) -> str:
    """An image file states no unit, but a model takes only scans that are in its own."""
    if volume.quantities:
        return volume.quantities[channel].units or "arbitrary"
    if channel == 0 and (volume.units or (plan and plan.modality == "CT" and volume.looks_like_ct())):
        return volume.units or HU
    return SUV if plan and channel in plan.suv else "as stored"


def _totals(image: np.ndarray, mask: Structures) -> tuple[np.ndarray, np.ndarray]:
    """By label value: the number of its voxels, and the sum of their intensities."""
    length = max([*(int(layer.max()) for layer in mask.layers), *mask.names]) + 1
    counts, sums = np.zeros(length), np.zeros(length)
    for layer in mask.layers:
        # Slice by slice, in the order in which the mask lies in memory.
        axes = np.argsort(np.abs(layer.strides))[::-1]
        for labels, plane in zip(layer.transpose(axes), image.transpose(axes), strict=True):
            _add_slice(labels.ravel(), plane, counts, sums)
    return counts, sums


def _add_slice(labels: np.ndarray, image: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> None:
    """Add up runs of one value, which are far fewer than voxels, from the first labelled run to the last."""
    starts = run_starts(labels)
    values, lengths = labels[starts], np.diff(starts, append=len(labels))
    found = np.flatnonzero(values)
    if len(found):
        runs, end = slice(found[0], found[-1] + 1), starts[found[-1]] + lengths[found[-1]]
        run_sums = np.add.reduceat(image.ravel()[:end], starts[runs], dtype=float)
        counts += np.bincount(values[runs], lengths[runs], len(counts))
        sums += np.bincount(values[runs], run_sums, len(sums))
