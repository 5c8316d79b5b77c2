"""Layouts described by a file: Decathlon's and nnU-Net's `dataset.json`, MONAI datalists and CSV tables."""

import csv
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from slicewise_data import formats
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import is_hidden, read_json
from slicewise_data.core.text import name_key
from slicewise_data.datasets.case import Case, Dataset, Problem, file_case
from slicewise_data.datasets.pairing import child, pair_folders

_IMAGE_COLUMNS = ("image", "images", "img", "image_path", "scan")
_LABEL_COLUMNS = ("label", "labels", "mask", "masks", "seg", "segmentation", "label_path", "mask_path")
_PATIENT_COLUMNS = ("patient", "patient_id", "subject", "subject_id")


def from_json(path: Path) -> Dataset:
    content = read_json(path)
    try:
        return _from_description({"training": content} if isinstance(content, list) else content, path.parent)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a Decathlon, nnU-Net or MONAI description: {error}") from error


def from_csv(path: Path) -> Dataset:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    # The header is the first line that names both columns, with whichever separator makes it so.
    for number, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            header = [name_key(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            roles = {
                role: [index for index, cell in enumerate(header) if cell in spellings]
                for role, spellings in (
                    ("image", _IMAGE_COLUMNS),
                    ("label", _LABEL_COLUMNS),
                    ("patient", _PATIENT_COLUMNS),
                )
            }
            if not (roles["image"] and roles["label"]):
                continue
            if repeated := [role for role, columns in roles.items() if len(columns) > 1]:
                raise InputError(f"{path.name} has more than one {repeated[0]} column")
            rows = csv.reader(lines[number + 1 :], delimiter=delimiter, skipinitialspace=True)
            pairs = [
                {role: row[columns[0]].strip() for role, columns in roles.items() if columns and columns[0] < len(row)}
                for row in rows
                if any(cell.strip() for cell in row) and [name_key(cell) for cell in row] != header
            ]
            cases, problems = from_pairs(pairs, path.parent)
            return Dataset("CSV table", cases, problems=problems)
    raise InputError(f"{path.name} needs a header line with the columns 'image' and 'label'")


def from_pairs(pairs: Iterable[Mapping[str, Any]], base: Path) -> tuple[list[Case], list[Problem]]:
    """Cases from `{"image": path or paths, "label": path}` entries, with paths relative to `base`."""
    cases, problems = [], []
    for number, pair in enumerate(pairs, start=1):
        image, label = pair.get("image"), pair.get("label")
        if not image or not label:
            problems.append(Problem(str(image or label or f"entry {number}"), "it needs both an image and a label"))
            continue
        listed = [*(image if isinstance(image, list | tuple) else [image]), label]
        *images, label_file = paths = [_listed_file(base, str(path)) for path in listed]
        name = formats.stem_of(images[0])
        if is_hidden(images[0].name):
            continue
        if missing := [path for path in paths if not path.is_file()]:
            problems.append(Problem(name, f"{missing[0]} does not exist"))
        else:
            cases.append(file_case(name, images, label_file, str(pair.get("patient") or ""), names=pair.get("names")))
    # Where each case has a folder and all images have one name, the folder names the case.
    counts = Counter(case.name for case in cases)
    for index, case in enumerate(cases):
        if counts[case.name] > 1:
            name = f"{case.files[0].parent.name}/{case.name}"
            cases[index] = replace(case, name=name, patient=name if case.patient == case.name else case.patient)
    repeated = Counter(case.name for case in cases)
    problems += [Problem(name, "it is listed more than once") for name, count in repeated.items() if count > 1]
    return cases, problems


def _listed_file(base: Path, listed: str) -> Path:
    """A list may come from Windows, with backslashes, or from macOS, which spells accents as two characters."""
    text = listed.replace("\\", "/")
    spellings = [base / text, *(base / unicodedata.normalize(form, text) for form in ("NFC", "NFD"))]
    return next((path for path in spellings if path.is_file()), spellings[0])


def _from_description(content: dict[str, Any], root: Path) -> Dataset:
    names, ignore_value = _label_names(content.get("labels"))
    channels = content.get("channel_names") or content.get("modality")
    if isinstance(channels, dict):
        channels = [channels[key] for key in sorted(channels, key=int)]
    dataset = Dataset(
        "nnU-Net" if "channel_names" in content else "Decathlon",
        [],
        names=names,
        modalities=[channels] if isinstance(channels, str) else channels,
        credit={
            role: str(content[key])
            for key, role in (("reference", "credit"), ("licence", "licence"), ("license", "licence"))
            if content.get(key)
        },
    )
    images, labels = child(root, "imagesTr"), child(root, "labelsTr")
    if pairs := [*content.get("training", []), *content.get("validation", [])]:
        dataset.cases, dataset.problems = from_pairs(pairs, root)
    elif images and labels:
        dataset.cases, dataset.problems = pair_folders(images, labels, ignore_value)
    else:
        raise InputError(f"{root} has neither a 'training' list in its description nor imagesTr/ and labelsTr/")
    if (images := child(root, "imagesTs")) and (labels := child(root, "labelsTs")):
        dataset.test_cases, _ = pair_folders(images, labels, ignore_value)
    else:
        tests = [*content.get("test", []), *content.get("testing", [])]
        dataset.test_cases, _ = from_pairs([pair for pair in tests if isinstance(pair, dict)], root)
    return dataset


def _label_names(labels: dict[str, Any] | None) -> tuple[dict[int, str] | None, int | None]:
    """Decathlon maps values to names; nnU-Net maps names to values, and may have an `ignore` label."""
    if not labels:
        return None, None
    if any(isinstance(value, list) and len(value) > 1 for value in labels.values()):
        raise InputError("the description defines overlapping regions; give each label one value")
    if all(key.strip().isdigit() for key in labels):
        names = {int(value): str(name).strip() for value, name in labels.items()}
    else:
        names = {int(value[0] if isinstance(value, list) else value): name.strip() for name, value in labels.items()}
    ignore_value = next((value for value, name in names.items() if name_key(name) == "ignore"), None)
    return {value: name for value, name in sorted(names.items()) if value not in (0, ignore_value)}, ignore_value
