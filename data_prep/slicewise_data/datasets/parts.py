"""Data sets that come already divided into training, validation and test cases."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Never

from slicewise_data.core.errors import InputError
from slicewise_data.core.text import name_key
from slicewise_data.datasets.case import Case, Dataset, Problem, listed
from slicewise_data.datasets.pairing import visible

type Part = Literal["training", "validation", "test"]

_SPELLINGS: dict[Part, str] = {"training": "train(ing)?", "validation": "val(id(ation)?)?", "test": "test(ing)?"}


def part_named(name: str) -> Part | None:
    """The part that a folder, or a cell of a table, names: `train`, `Val` or `test_set`, for example."""
    for part, spelling in _SPELLINGS.items():
        if re.fullmatch(rf"{spelling}_?(data)?_?(set)?", name_key(name)):
            return part
    return None


def in_parts(root: Path, open_part: Callable[[Path], Dataset | None]) -> Dataset | None:
    """The data set in `root`'s folders for training, validation and test. None if there is none for training."""
    others, folders = [], dict[Part, Path]()
    for folder in filter(Path.is_dir, visible(root)):
        part = part_named(folder.name)
        if part is None:
            others.append(f"{folder.name}/")
        elif folders.setdefault(part, folder) != folder:
            raise InputError(f"{folders[part].name}/ and {folder.name}/ both hold {part} cases; keep one of them")
    dataset = open_part(folders.pop("training")) if "training" in folders else None
    if dataset is None:
        return None
    for part, folder in folders.items():
        found = open_part(folder)
        if found is None:
            dataset.notes.append(f"{folder.name}/ was left out, as it holds no labelled scans.")
        elif found.names not in (None, dataset.names):
            raise InputError(f"{folder.name}/ names its labels otherwise than the training cases do")
        elif part == "validation":
            add_validation_cases(dataset, found)
        else:
            add_test_cases(dataset, found)
    if others:
        dataset.notes.append(f"Left out, as neither for training, validation nor test: {listed(others)}.")
    return dataset


def add_validation_cases(dataset: Dataset, validation: Dataset) -> None:
    """Add cases that training is to be checked on."""
    taken = {case.name for case in dataset.cases}
    cases = validation.cases
    # Where names recur, each part numbers its cases afresh.
    if any(case.name in taken for case in cases):
        cases = [replace(case, name=f"validation/{case.name}", patient=f"validation/{case.patient}") for case in cases]
    patients = {case.patient for case in dataset.cases}
    if shared := [case.name for case in cases if case.patient in patients]:
        dataset.notes.append(
            f"Validation will flatter the model, as these patients are also trained on: {listed(shared)}."
        )
    dataset.cases += cases
    dataset.validation_names += [case.name for case in cases]
    dataset.problems += [
        Problem(f"validation/{case}", cause) for case, cause in validation.problems_if_all_need_labels()
    ]
    dataset.notes += [*validation.notes, f"The data set's own {len(cases)} validation case(s) are used for validation."]


def add_test_cases(dataset: Dataset, test: Dataset) -> None:
    """Add cases that only `evaluate` scores. One that cannot be paired fails there too, so no score omits it."""
    names = {case.name for case in test.cases}
    problems = test.problems_if_all_need_labels()
    broken = {case: cause for case, cause in problems if case not in names}
    dataset.test_cases += test.cases
    dataset.test_cases += [Case(case, (), partial(_refuse, cause), case) for case, cause in broken.items()]
    dataset.problems += [Problem(f"test/{case}", cause) for case, cause in problems]
    dataset.notes += test.notes
    if test.cases:
        dataset.notes.append(f"{len(test.cases)} test case(s) are set aside for `slicewise evaluate`.")


def _refuse(cause: str, wanted: Collection[str] | None) -> Never:
    raise InputError(cause)
