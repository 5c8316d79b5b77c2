"""Where the masks to be scored come from: a model, or a folder that any tool wrote."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from slicewise.evaluation.sidecars import Measured, ResultTables
from slicewise.inference.model import Model
from slicewise.inference.probability_maps import Pairs
from slicewise.plan.plan import Plan
from slicewise.store.seen import Seen, Use
from slicewise_data import formats
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.names import match_names
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case
from slicewise_data.datasets.fingerprint import scan_digest
from slicewise_data.datasets.masks import read_structure_files
from slicewise_data.datasets.pairing import NameIndex, named


@dataclass
class Prediction:
    """A mask on its image's grid, and what else is known of it."""

    mask: Structures
    # From a label map to each of the mask's values with its probabilities beside that map, where there are any.
    probabilities: Callable[[np.ndarray], Iterator[tuple[int, Pairs]]] | None = None
    # By the mask's names.
    confidences: Mapping[str, float | None] = field(default_factory=dict)
    # False where each structure came in a file of its own, so that only the names mean anything.
    has_own_values: bool = True
    # Whether the names are all that its maker can find. If not, a structure that they lack was missed.
    names_are_complete: bool = False
    # Whether its maker gives each voxel to one structure only.
    is_flat: bool = True
    # What its maker used this very scan for, if that is known.
    seen_in: Use | None = None


class Predictions(Protocol):
    """A source of masks."""

    @property
    def subject(self) -> str:
        """What the report calls it."""

    def of(self, case: Case, image: Volume, labels: Mapping[int, str], traits: Mapping[int, Traits]) -> Prediction:
        """The case's mask. `labels` and their `traits` are the structures that will be scored."""


class ModelPredictions:
    """A model's mask for every scan, however little it trusts it: the scores are there to tell."""

    def __init__(self, model: Model) -> None:
        self.subject = " + ".join(bundle.root.name for bundle in model.bundles)
        self.model = copy.copy(model)
        self.model.min_confidence = 0
        self.seen = Seen.of_bundles(model.bundles)

    @property
    def plan(self) -> Plan:
        """The model's plan, which names its structures."""
        return self.model.plan

    def of(self, case: Case, image: Volume, labels: Mapping[int, str], traits: Mapping[int, Traits]) -> Prediction:
        """Segment the image."""
        mask, maps = self.model.segment_with_probabilities(image)
        seen_in = self.seen.use_of(scan_digest(image)) if self.seen else None
        is_flat = len(mask.layers) == 1
        return Prediction(
            mask, maps.beside, mask.confidences, names_are_complete=True, is_flat=is_flat, seen_in=seen_in
        )


class FolderPredictions:
    """A mask is found by its case's name: `CASE.nii.gz`, `CASE/mask.nii.gz`, or `CASE/STRUCTURE.nii.gz`."""

    def __init__(self, folder: Path) -> None:
        self._root = folder.resolve()
        self.subject, files = self._root.name, named(self._root)
        if not files:
            raise UsageError(f"{folder} is neither a trained bundle nor a folder of masks")
        self._by_path = NameIndex(files)
        self._by_name = NameIndex((formats.stem_of(path), path) for _, path in files)
        self._by_folder = NameIndex((folder, path) for name, path in files for folder in _folders_in(name))
        self._results = ResultTables()

    def of(self, case: Case, image: Volume, labels: Mapping[int, str], traits: Mapping[int, Traits]) -> Prediction:
        """Read the case's structures from their own files if it has any, and else from its label map."""
        in_folder = self._by_folder.find(case.name)
        maps = self._label_maps(case, in_folder)
        row = self._results.row_of(maps[0]) if len(maps) == 1 else None
        beside = _probability_files(_beside(maps[0], "probabilities", maps[0].parent)) if len(maps) == 1 else {}
        whole = sorted(_beside(maps[0], "structures", maps[0].parent / "structures").glob("*.nii.gz")) if maps else []
        known = [*(row.sizes if row else ()), *labels.values()]
        files = self._structure_files(whole or [path for path in in_folder if path not in maps], known, labels, traits)
        if files:
            mask = read_structure_files(files, image, None)
            by_name = (
                dict(zip(row.sizes, beside.values(), strict=True)) if row and len(row.sizes) == len(beside) else {}
            )
            beside = {value: by_name[name] for value, name in mask.names.items() if name in by_name}
        elif len(maps) == 1:
            mask = on_grid_of(formats.read_labels(maps[0]), image, maps[0].name)
            mask.names = mask.names or self._names(maps[0], mask, row, list(beside))
        elif maps:
            raise InputError(f"{len(maps)} masks in {self.subject} have this case's name")
        else:
            raise InputError("there is no mask for it")
        return Prediction(
            mask,
            partial(_probabilities, beside),
            row.confidences if row else {},
            has_own_values=not files,
            names_are_complete=bool(row),
            is_flat=len(mask.layers) == 1 and not (whole and row),
        )

    def _label_maps(self, case: Case, in_folder: Sequence[Path]) -> list[Path]:
        image_name = formats.stem_of(case.files[0]) if case.files[0].stem.startswith(case.name) else ""
        return (
            self._by_path.find(case.name)
            or self._by_name.find(case.name)
            or self._by_name.find(image_name)
            or [path for path in in_folder if formats.stem_of(path) in ("mask", "labels", "segmentation")]
        )

    def _structure_files(
        self, paths: Sequence[Path], known: Sequence[str], labels: Mapping[int, str], traits: Mapping[int, Traits]
    ) -> dict[Path, str]:
        """The structure to be scored in each file that holds one. A file's name may be a safe form of a `known` one."""
        originals = {formats.structure_files({1: name}, "")[1]: name for name in reversed(known)}
        names = {path: originals.get(path.name) or formats.stem_of(path) for path in paths}
        wanted = match_names(names.values(), labels, {value: found.aliases for value, found in traits.items()})
        return {path: name for path, name in names.items() if name in wanted}

    def _names(self, path: Path, mask: Structures, row: Measured | None, values: Sequence[int]) -> dict[int, str]:
        """From the nearest labels.json, or else the mask's row. `values` are those that have probabilities."""
        for folder in path.parents:
            if folder.is_relative_to(self._root) and (folder / "labels.json").is_file():
                return formats.read_names(folder / "labels.json")
        if not row:
            return {}
        names = row.names_in(mask, path.name)
        in_order = dict(zip(values, row.sizes, strict=False))
        if len(values) == len(row.sizes) and names.items() <= in_order.items():
            return in_order
        # The structures that were not found have no voxel, so any free value will do.
        free = itertools.count(max([*names, *values], default=0) + 1)
        return names | {next(free): name for name in row.sizes if name not in names.values()}


def _folders_in(name: str) -> set[str]:
    """The folders of a relative path, each by its own name and by its path."""
    parts = name.split("/")[:-1]
    return {*parts, *itertools.accumulate(parts, "{}/{}".format)}


def _beside(mask: Path, kind: str, for_series: Path) -> Path:
    """The folder in which `slicewise segment` keeps more of a mask: `x.structures` for an image file `x`."""
    stem = formats.stem_of(mask)
    own = mask.with_name(f"{stem}.{kind}")
    return for_series if stem in ("mask", "labels", "segmentation") and not own.is_dir() else own


def _probability_files(folder: Path) -> dict[int, Path]:
    files = {}
    for path in folder.glob("probability_*.nii.gz"):
        if match := re.fullmatch(r"probability_(\d+)", formats.stem_of(path)):
            files[int(match[1])] = path
    return dict(sorted(files.items()))


def _probabilities(files: Mapping[int, Path], drawn: np.ndarray) -> Iterator[tuple[int, Pairs]]:
    def pairs(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        volume = formats.read_volume(path)
        if volume.shape == drawn.shape:
            yield from zip(volume.voxels[0].T, drawn.T, strict=True)

    return ((value, pairs(path)) for value, path in files.items())
