"""Labelled data sets, in whichever layout they come."""

from functools import partial
from pathlib import Path

from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.datasets import described, folders
from slicewise_data.datasets.case import Case, Dataset, Problem
from slicewise_data.datasets.case_folders import folder_per_case
from slicewise_data.datasets.legend import Legend
from slicewise_data.datasets.named_channels import with_named_channels
from slicewise_data.datasets.pairing import child, visible
from slicewise_data.datasets.parts import in_parts

__all__ = ["Case", "Dataset", "Problem", "open_dataset"]

_DESCRIPTIONS = {".json": described.from_json, ".csv": described.from_csv, ".tsv": described.from_csv}


def open_dataset(path: Path, series: ChannelChoice | None = None) -> Dataset:
    """The cases in a folder, a datalist or a table. A file is decoded only if its name leaves its role open.

    `series` chooses the channels among each DICOM study's series, or names those that image files have.
    """
    if not path.exists():
        raise UsageError(f"the data set {path} does not exist")
    dataset = _open(path, Legend(), series)
    if dataset is None:
        raise InputError(
            f"no labelled scans found in {path.resolve().name}: expected dataset.json, images/ beside labels/, "
            "a folder per case, Synapse arrays, a CSV of pairs, or DICOM with RTSTRUCT or SEG"
        )
    return with_named_channels(dataset, series)


def _open(path: Path, legend: Legend, series: ChannelChoice | None = None) -> Dataset | None:
    if path.is_file() and path.suffix.lower() in _DESCRIPTIONS:
        return _DESCRIPTIONS[path.suffix.lower()](path, legend)
    if path.is_dir():
        if description := child(path, "dataset.json", "datalist.json", "dataset.csv"):
            return _open(description, legend)
        parts, per_case = partial(_in_parts, series=series), partial(folder_per_case, series=series)
        for layout in (folders.images_beside_labels, parts, folders.label_folder, per_case, folders.synapse):
            if dataset := layout(path, legend):
                return dataset

    from slicewise_data.datasets.contoured import contoured_dicom

    return contoured_dicom(path, series) or (_only_list(path, legend) if path.is_dir() else None)


def _in_parts(root: Path, legend: Legend, series: ChannelChoice | None) -> Dataset | None:
    return in_parts(root, lambda folder: _open(folder, legend, series))


def _only_list(root: Path, legend: Legend) -> Dataset | None:
    lists = [path for path in visible(root) if path.suffix.lower() in _DESCRIPTIONS and path.is_file()]
    lists = [path for path in lists if path.name.lower() not in ("labels.json", "results.csv")]
    return _open(lists[0], legend) if len(lists) == 1 else None
