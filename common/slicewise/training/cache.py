"""Prepared scans on disk. They are memory-mapped when read, so a data set may be larger than memory."""

import functools
import math
import mmap
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from slicewise.plan.plan import Plan
from slicewise.training.partial import classes_of
from slicewise.transforms.grid import IGNORED, ModelGrid
from slicewise.transforms.scribbles import grown
from slicewise_data.core.drawing import Coverage, drawing_of, slices_of
from slicewise_data.core.files import atomic_path, digest, read_json, stamp, write_json
from slicewise_data.datasets import Case
from slicewise_data.datasets.survey import map_over_cases, read_as

_LAYOUT_VERSION = 4
_POINTS_PER_CLASS = 1000
_PREPARATION_FIELDS = {
    *("labels", "layers", "traits", "channels", "window_range", "body_threshold", "acquired_slices"),
    *("spacing", "interpolate_slices", "slice_size", "stretch", "series"),
}


@dataclass(frozen=True)
class CachedCase:
    """A case on the model's grid, as the arrays in `folder`."""

    folder: Path
    # Classes that may be present but undrawn in this case.
    unknown: tuple[int, ...] = ()
    coverage: Coverage = "whole"
    # Whether its classes are a model's own mask.
    is_guessed: bool = False

    def array(self, name: str) -> np.ndarray:
        """`image` (z, y, x, channels), `classes` (z, y, x, layers), `spacing`, or `points` (class, z, y, x)."""
        return _mapped(self.folder / f"{name}.npy")

    def nearest_known(self, axis: int, index: int) -> int:
        """The slice along `axis` that is nearest to `index`, of those on which any voxel's class is known."""
        if self.coverage == "whole":
            return index
        known = _known_slices(self.folder, axis)
        return int(known[np.abs(known - index).argmin()]) if len(known) else index


def cache_cases(
    cases: Sequence[Case], plan: Plan, root: Path, uncontoured: Mapping[str, Collection[int]], find_gaps: bool = True
) -> list[CachedCase]:
    """Prepare the cases that `root` lacks. An entry's name covers the files and the plan, so it is never stale."""
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    recipe = plan.model_dump(include=_PREPARATION_FIELDS)

    def ensure(case: Case) -> CachedCase:
        folder = root / digest(_LAYOUT_VERSION, recipe, find_gaps, case.name, stamp(case.files))
        if not (folder / "points.npy").exists():
            folder.mkdir(exist_ok=True)
            # Only one process writes an entry: Windows cannot replace a file that another has mapped.
            with FileLock(folder / ".lock"):
                if not (folder / "points.npy").exists():
                    _prepare(case, plan, folder, find_gaps)
        unknown = tuple(plan.class_of[value] for value in uncontoured.get(case.name, ()))
        return CachedCase(folder, unknown, read_json(folder / "coverage.json"))

    return map_over_cases(ensure, cases, "Preparing")


def _prepare(case: Case, plan: Plan, folder: Path, find_gaps: bool) -> None:
    volume, labels = read_as(case, plan.labels, plan.traits)
    grid, drawing = ModelGrid.of(volume, plan), drawing_of(labels, find_gaps)
    image, layers = grid.image(volume, plan), [grid.classes(layer) for layer in classes_of(labels, plan, drawing)]
    if drawing.coverage == "strokes":
        layers = [grown(image, layer, grid.spacing) for layer in layers]
    write_json(folder / "coverage.json", drawing.coverage)
    write_entry(folder, image, layers, grid, plan)


def write_entry(folder: Path, image: np.ndarray, layers: Sequence[np.ndarray], grid: ModelGrid, plan: Plan) -> None:
    """Store a prepared image with each layer's class map, and the points that patches are cut around."""
    random = np.random.default_rng(0)
    # Background points come from the body: air is never shown to the network at inference.
    candidates = random.integers(layers[0].size, size=8 * _POINTS_PER_CLASS)
    first = image[..., 0].ravel()[candidates]
    body = candidates[first > first.min()] if plan.body_threshold is not None else candidates
    chosen = {0: (body if len(body) else candidates)[:_POINTS_PER_CLASS]}
    for layer, channels in zip(layers, plan.layer_channels, strict=True):
        flat = layer.ravel()
        labelled = np.flatnonzero((flat != 0) & (flat != IGNORED))
        found = flat[labelled]
        for number in np.unique(found).tolist():
            chosen[channels.start + number] = random.choice(labelled[found == number], _POINTS_PER_CLASS)
    points = np.concatenate(
        [np.column_stack([np.full(len(at), n), *np.unravel_index(at, grid.shape)]) for n, at in chosen.items()]
    )
    classes = np.stack(layers, axis=-1)
    # `points` comes last: it marks the entry as complete.
    arrays = {"image": image, "classes": classes, "spacing": np.array(grid.spacing), "points": points.astype(np.int32)}
    for name, array in arrays.items():
        with atomic_path(folder / f"{name}.npy") as partial:
            np.save(partial, array)


def release_arrays() -> None:
    """Unmap the cached files, which Windows cannot delete until then."""
    _mapped.cache_clear()
    _known_slices.cache_clear()


@functools.cache
def _known_slices(folder: Path, axis: int) -> np.ndarray:
    return slices_of((_mapped(folder / "classes.npy") != IGNORED).any(axis=-1), axis)


# Linux allows a process 65,530 maps.
@functools.lru_cache(maxsize=20_000)
def _mapped(path: Path) -> np.ndarray:
    """Like `np.load(mmap_mode="r")`, which holds the file open, where macOS allows 256 open files."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        if sys.platform == "win32":
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        else:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        values = np.frombuffer(memory, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if is_fortran else "C")
