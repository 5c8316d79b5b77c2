"""Layouts described by a file: Decathlon's and nnU-Net's `dataset.json`, MONAI datalists and CSV tables."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slicewise_data import formats
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import is_hidden, read_json
from slicewise_data.core.tables import read_table
from slicewise_data.core.text import name_key
from slicewise_data.datasets.case import Case, Dataset, Problem, Unlabelled, file_case, patient_in
from slicewise_data.datasets.folders import add_other_parts
from slicewise_data.datasets.legend import Legend
from slicewise_data.datasets.pairing import child, pair_folders
from slicewise_data.datasets.parts import add_test_cases, add_validation_cases, part_named

type Pair = Mapping[str, Any]

_COLUMNS = {
    "image": ("image", "images", "img", "image_path", "scan"),
    "label": ("label", "labels", "mask", "masks", "seg", "segmentation", "label_path", "mask_path"),
    "patient": ("patient", "patient_id", "subject", "subject_id"),
    "split": ("split",),
}


def from_json(path: Path, legend: Legend) -> Dataset:
    """A Decathlon or nnU-Net description, or a MONAI datalist."""
    with formats.reading(path):
        content = read_json(path)
    try:
        return _from_description({"training": content} if isinstance(content, list) else content, path.parent, legend)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not a Decathlon, nnU-Net or MONAI description: {error}") from error


def from_csv(path: Path, legend: Legend) -> Dataset:
    """A table with the columns `image` and `label`, and perhaps `patient` and `split`."""
    parts = defaultdict(list)
    with formats.reading(path):
        table = read_table(path, _COLUMNS, ("image", "label"))
    for _, pair in table:
        split = pair.get("split") or "training"
        # Numbers are folds, among which --fold chooses anew.
        part = "training" if split.isdigit() else part_named(split)
        if part is None:
            raise InputError(f"{path.name} has the split '{split}'; write train, validation or test")
        parts[part].append(pair)
    return _from_lists("CSV table", parts["training"], parts["validation"], parts["test"], path.parent, legend)


def from_pairs(pairs: Iterable[Pair], base: Path, legend: Legend | None = None) -> tuple[list[Case], list[Problem]]:
    """Cases from `{"image": path or paths, "label": path}` entries, with paths relative to `base`.

    An entry may also give its `patient`, and the `names` of its label's values.
    """
    legend = legend or Legend()
    cases, problems = [], []
    for number, pair in enumerate(pairs, start=1):
        image, label = pair.get("image"), pair.get("label")
        listed = [*(image if isinstance(image, list | tuple) else [image]), label]
        paths = [_listed_file(base, str(path)) for path in listed if path]
        name = formats.stem_of(paths[0]) if paths else f"entry {number}"
        if paths and is_hidden(paths[0].name):
            continue
        if not image or not label:
            problems.append(Problem(name, "it needs both an image and a label"))
        elif missing := [path for path in paths if not path.is_file()]:
            role = "label" if missing[0] is paths[-1] else "image"
            problems.append(Problem(name, f"its {role} {missing[0].name} does not exist"))
        else:
            own = replace(legend, names={int(value): text for value, text in (pair.get("names") or {}).items()})
            cases.append(file_case(name, paths[:-1], paths[-1], own, str(pair.get("patient") or "")))
    # Where each case has a folder and all images have one name, the folder names the case.
    counts = Counter(case.name for case in cases)
    for index, case in enumerate(cases):
        if counts[case.name] > 1:
            name = f"{case.files[0].parent.name}/{case.name}"
            patient = patient_in(name) if case.patient == case.name else case.patient
            cases[index] = replace(case, name=name, patient=patient)
    repeated = Counter(case.name for case in cases)
    problems += [Problem(name, "it is listed more than once") for name, count in repeated.items() if count > 1]
    return cases, problems


def _listed_file(base: Path, listed: str) -> Path:
    """A list may come from Windows, with backslashes, or from macOS, which spells accents as two characters."""
    text = listed.replace("\\", "/")
    spellings = [base / text, *(base / unicodedata.normalize(form, text) for form in ("NFC", "NFD"))]
    return next((path for path in spellings if path.is_file()), spellings[0])


def _from_lists(
    layout: str, training: Sequence[Pair], validation: Sequence[Pair], test: Sequence[Pair], base: Path, legend: Legend
) -> Dataset:
    # Read together, the two lists get distinct names, and a scan that is in both is found.
    bare = [pair for pair in training if pair.get("image") and not pair.get("label")]
    cases, problems = from_pairs([*(pair for pair in training if pair not in bare), *validation], base, legend)
    held_out = {_listed_file(base, str(pair.get("label"))) for pair in validation} if training else set()
    dataset = Dataset(layout, [case for case in cases if case.files[-1] not in held_out], problems=problems)
    for pair in bare:
        _add_unlabelled(dataset, pair, base)
    if held_out:
        add_validation_cases(dataset, Dataset(layout, [case for case in cases if case.files[-1] in held_out]))
    _add_listed_tests(dataset, test, base, legend)
    return dataset


def _add_unlabelled(dataset: Dataset, pair: Pair, base: Path) -> None:
    images = pair["image"] if isinstance(pair["image"], list | tuple) else [pair["image"]]
    paths = [_listed_file(base, str(image)) for image in images]
    name = formats.stem_of(paths[0])
    if missing := [path for path in paths if not path.is_file()]:
        dataset.problems.append(Problem(name, f"its image {missing[0].name} does not exist"))
    else:
        lack = "it needs both an image and a label"
        dataset.unlabelled.append(Unlabelled.of_files(name, paths, lack, str(pair.get("patient") or "")))


def _add_listed_tests(dataset: Dataset, test: Sequence[Pair], base: Path, legend: Legend) -> None:
    """Most lists name test images only, which cannot be scored."""
    cases, problems = from_pairs([pair for pair in test if isinstance(pair, dict) and pair.get("label")], base, legend)
    add_test_cases(dataset, Dataset(dataset.layout, cases, problems=problems))


def _from_description(content: dict[str, Any], root: Path, legend: Legend) -> Dataset:
    names, legend = _declared_labels(content.get("labels") or {}, legend)
    layout = "nnU-Net" if "channel_names" in content else "Decathlon"
    training, validation = content.get("training") or [], content.get("validation") or []
    test = [*content.get("test", []), *content.get("testing", [])]
    images, labels = child(root, "imagesTr"), child(root, "labelsTr")
    if training or validation:
        dataset = _from_lists(layout, training, validation, test, root, legend)
    elif images and labels:
        dataset = replace(pair_folders(images, labels, legend), layout=layout)
        _add_listed_tests(dataset, test, root, legend)
    else:
        raise InputError("the description has no 'training' list, and there are no imagesTr/ and labelsTr/ beside it")
    add_other_parts(dataset, root, legend)
    channels = content.get("channel_names") or content.get("modality")
    if isinstance(channels, dict):
        channels = [channels[key] for key in sorted(channels, key=int)]
    roles = {"reference": "credit", "licence": "licence", "license": "licence"}
    return replace(
        dataset,
        names=names,
        regions=legend.regions,
        modalities=[channels] if isinstance(channels, str) else channels,
        credit={role: str(content[key]) for key, role in roles.items() if content.get(key)},
    )


def _declared_labels(labels: dict[str, Any], legend: Legend) -> tuple[dict[int, str] | None, Legend]:
    """Decathlon maps values to names. nnU-Net maps names to values, or to lists of them, which are its regions."""
    if not labels:
        return None, legend
    if all(key.strip().isdigit() and isinstance(name, str) for key, name in labels.items()):
        declared = [(name.strip(), [int(value)]) for value, name in labels.items()]
    else:
        declared = [(name.strip(), own if isinstance(own, list) else [own]) for name, own in labels.items()]
    structures, ignore_value = [], None
    for name, own in declared:
        values = tuple(sorted({int(value) for value in own} - {0}))
        if values and name_key(name) == "ignore":
            ignore_value = values[0]
        elif values:
            structures.append((name, values))
    plain = {values[0]: name for name, values in structures if len(values) == 1}
    if len(plain) == len(structures):
        return dict(sorted(plain.items())), replace(legend, ignore_value=ignore_value)
    names = dict(enumerate((name for name, _ in structures), start=1))
    return names, replace(legend, regions=dict(structures), ignore_value=ignore_value)
