"""A folder per case, as TotalSegmentator, KiTS, ACDC, 3D Slicer and `slicewise convert` leave them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from slicewise_data import formats
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError
from slicewise_data.core.regridding import on_grid_of
from slicewise_data.core.structures import Structures
from slicewise_data.core.text import name_key
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, Dataset, Problem, Unlabelled, file_case, listed, patient_in
from slicewise_data.datasets.converted import converted_patients, named_case
from slicewise_data.datasets.folder_contents import AmbiguousFolderError, Contents, Sorter
from slicewise_data.datasets.legend import Legend
from slicewise_data.datasets.masks import is_label_name, read_structure_files
from slicewise_data.datasets.pairing import visible

# Both mean "inside" in a mask of one structure.
_ON = {255: 1}


def folder_per_case(root: Path, legend: Legend, series: ChannelChoice | None = None) -> Dataset | None:
    """The cases in the folders of `root`, or else `root` as the folder of one case."""
    folders = [path for path in visible(root) if path.is_dir() and not is_label_name(path.name)]
    dataset = _cases_in(folders, Sorter(series), legend, converted_patients(root))
    return dataset or _cases_in([root.resolve()], Sorter(series), legend, {}, is_root=True)


def _cases_in(
    folders: Sequence[Path], sorter: Sorter, legend: Legend, patients: Mapping[str, str], is_root: bool = False
) -> Dataset | None:
    dataset, is_this_layout = Dataset("one folder per case", []), False
    found: list[Contents] = []
    unlabelled = []
    for folder in folders:
        try:
            held = sorter.contents_of(folder, is_root)
        except InputError as error:
            dataset.problems.append(Problem(folder.name, str(error)))
            is_this_layout |= isinstance(error, AmbiguousFolderError)
            continue
        if held and held[0].masks:
            found += held
        elif held:
            dataset.unlabelled += [_unlabelled(contents, patients) for contents in held]
        else:
            unlabelled.append(f"{folder.name}/")
    # A stray mask in a DICOM export does not displace its RTSTRUCTs.
    if not found or (all(contents.read_dicom for contents in found) and len(found) < len(unlabelled)):
        return dataset if is_this_layout else None
    are_maps = _lone_files_are_maps(found)
    for contents in found:
        case = _case(contents, are_maps, legend)
        dataset.cases.append(replace(case, patient=patients.get(case.name) or contents.patient or case.patient))
    # `convert` writes every series. Those of a labelled patient were passed over, and are likely of another kind.
    labelled = {case.patient for case in dataset.cases}
    passed_over = [scan for scan in dataset.unlabelled if patients.get(scan.name) in labelled]
    dataset.unlabelled = [scan for scan in dataset.unlabelled if scan not in passed_over]
    unlabelled += [f"{scan.name}/" for scan in passed_over]
    dataset.notes = _notes(found, unlabelled, patients)
    return dataset


def _unlabelled(contents: Contents, patients: Mapping[str, str]) -> Unlabelled:
    lack = f"there is no label beside {contents.images[0].name}"
    scan = Unlabelled.of_files(contents.name, contents.images, lack, patients.get(contents.name) or contents.patient)
    return replace(scan, read=contents.read_dicom or scan.read)


def _case(contents: Contents, are_maps: bool, legend: Legend) -> Case:
    name, (first, *others) = contents.name, contents.masks
    if contents.names_file:
        return named_case(name, contents.images[0], first, contents.names_file)
    is_map = not others and (are_maps or _says_label(contents.masks[first]))
    if is_map and not contents.read_dicom:
        return file_case(name, contents.images, first, legend)

    def read(wanted: Collection[str] | None) -> tuple[Volume, Structures]:
        image = contents.read_dicom() if contents.read_dicom else formats.read_volume(contents.images[0])
        if is_map:
            return image, on_grid_of(formats.read_labels(first), image)
        return image, read_structure_files(contents.masks, image, wanted)

    return Case(name, (*contents.images, *contents.masks), read, patient_in(name))


def _says_label(name: str) -> bool:
    return is_label_name(_without_numbers(name) or "label")


def _without_numbers(name: str) -> str:
    return re.sub(r"[\d_.]+", "_", name_key(name)).strip("_")


def _lone_files_are_maps(found: Sequence[Contents]) -> bool:
    """Where each case has one label file: is that a label map under any name, or the one structure that it names?"""
    if any(len(contents.masks) > 1 for contents in found):
        return False
    files = {path: name for contents in found if not contents.names_file for path, name in contents.masks.items()}
    names = list(files.values())
    if len(set(names)) == len(names) > 1 and len({_without_numbers(name) for name in names}) == 1:
        return True  # They are named after their cases.
    values: dict[str, set[int | str]] = defaultdict(set)
    for path, name in files.items():
        if _says_label(name) or formats.suffix_of(path) == ".seg.nrrd":
            continue
        # A damaged file is reported when its case is read.
        with suppress(InputError):
            labels = formats.read_labels(path)
            values[name] |= {labels.names.get(value) or _ON.get(value, value) for value in labels.boxes}
            if len(values[name]) > 1 or len(labels.boxes) > 1:
                return True
    return False


def _notes(found: Sequence[Contents], unlabelled: Sequence[str], patients: Mapping[str, str]) -> list[str]:
    notes = []
    if unused := [f"{path.parent.name}/{path.name}" for contents in found for path in contents.unused]:
        notes.append(f"Left out, as neither a case's scan nor its labels: {listed(unused)}.")
    if unlabelled:
        notes.append(f"Left out, as they hold no labelled scan: {listed(unlabelled)}.")
    if from_dicom := [contents.name for contents in found if contents.read_dicom]:
        notes.append(f"The labels of {listed(from_dicom)} are the mask files, not any RTSTRUCT or SEG beside them.")
    if unknown := [contents.name for contents in found if patients.get(contents.name) == ""]:
        notes.append(f"results.csv names no patient for {listed(unknown)}, so each counts as a patient of its own.")
    return notes
