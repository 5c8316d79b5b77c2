"""Labelled data sets, in whichever layout they come."""

from pathlib import Path

from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.files import is_hidden
from slicewise_data.datasets import described, folders
from slicewise_data.datasets.case import Case, Dataset, Problem
from slicewise_data.datasets.pairing import child

__all__ = ["Case", "Dataset", "Problem", "open_dataset"]

_DESCRIPTIONS = {".json": described.from_json, ".csv": described.from_csv, ".tsv": described.from_csv}


def open_dataset(path: Path) -> Dataset:
    """List the cases in a folder, a datalist or a table. No image is decoded yet."""
    if not path.exists():
        raise UsageError(f"the data set {path} does not exist")
    if path.is_file() and path.suffix.lower() in _DESCRIPTIONS:
        return _DESCRIPTIONS[path.suffix.lower()](path)
    if path.is_dir():
        if description := child(path, "dataset.json", "datalist.json", "dataset.csv"):
            return open_dataset(description)
        for layout in (folders.images_beside_labels, folders.folder_per_case, folders.synapse):
            if dataset := layout(path):
                return dataset

    from slicewise_data.datasets.contoured import contoured_dicom

    if dataset := contoured_dicom(path):
        return dataset
    if path.is_dir():
        lists = [file for file in path.iterdir() if file.suffix.lower() in _DESCRIPTIONS and not is_hidden(file.name)]
        if len(lists) == 1:
            return open_dataset(lists[0])
    raise InputError(
        f"no labelled scans found in {path}: expected dataset.json, images/ beside labels/, a folder per case, "
        "Synapse arrays, a CSV of pairs, or DICOM with RTSTRUCT or SEG"
    )
