"""Sorting the files in one case's folder into its scan, its labels and the rest: by name, or else by content."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slicewise_data import formats
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.text import name_key
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import listed, patient_in
from slicewise_data.datasets.masks import is_label_name, is_scan
from slicewise_data.datasets.pairing import LABEL_WORD, child, image_files, visible, without_role

_IMAGE_NAMES = ("ct", "mr", "mri", "image", "imaging", "img", "scan", "volume")
_TABLE_CURE = "move the others away, or list the right ones in a table with the columns image and label"


class AmbiguousFolderError(InputError):
    """A folder holds a scan and labels, but in more than one way."""


@dataclass
class Contents:
    """One case's files."""

    name: str
    images: Sequence[Path]
    # Each label file with its name, less the case's own.
    masks: dict[Path, str]
    unused: Sequence[Path] = field(default_factory=list)
    names_file: Path | None = None
    read_dicom: Callable[[], Volume] | None = None
    patient: str = ""


class Sorter:
    """Sorts folder after folder. A name such as `t2` means the same in each, so only its first file is decoded."""

    def __init__(self, series: ChannelChoice | None = None) -> None:
        self._series = series
        self._is_scan_by_name: dict[str, bool] = {}

    def contents_of(self, folder: Path, is_root: bool) -> list[Contents]:
        """The folder's case, or its several cases if each scan has a label named after it. Empty if it has no scan."""
        files = [path for path in visible(folder) if formats.format_of(path) not in (None, "arrays")]
        # Beside a volume, a picture is a screenshot.
        files = [path for path in files if formats.format_of(path) != "pictures"] or files
        images = [path for path in files if name_key(_own_name(path, folder)) in _IMAGE_NAMES]
        pairs = _pairs(folder, files, is_root)
        if len(pairs) > 1 or (pairs and not images):
            return pairs
        names_file = child(folder, "labels.json")
        maps = [path for path in files if is_label_name(_own_name(path, folder))]
        if names_file and len(maps) == 1 and len(files) > 1:
            image = self._only_image(images, [path for path in files if path not in maps], folder, is_labelled=True)
            unused = [path for path in files if path not in (image, *maps)]
            return [Contents(folder.name, [image], {maps[0]: ""}, unused, names_file)] if image else []

        subfolder = _mask_folder(folder)
        rest = [path for path in files if path not in maps]
        image = self._only_image(images, rest, folder, is_labelled=bool(maps or subfolder))
        others = [path for path in files if path != image]
        if subfolder:
            masks = image_files(subfolder)
        elif image is None and any(formats.format_of(path) == "pictures" for path in files):
            return []
        else:
            masks = [path for path in others if path in maps or not self._is_scan(path, folder)]
        contents = Contents(
            folder.name,
            [image] if image else [],
            _named_masks(masks, folder),
            [path for path in others if path not in masks],
        )
        if image is None and not (masks and _find_dicom(contents, folder, subfolder, self._series)):
            if masks:
                raise InputError(f"there is no scan beside {masks[0].name}")
            return []
        _check_one_reading(contents.masks)
        return [contents]

    def _only_image(
        self, by_name: Sequence[Path], candidates: Sequence[Path], folder: Path, is_labelled: bool
    ) -> Path | None:
        found = list(by_name)
        if not found and is_labelled and len(candidates) == 1:
            found = list(candidates)
        # Two scans are enough to know that the folder cannot be used.
        for path in candidates if not found else ():
            if len(found) < 2 and formats.format_of(path) != "pictures" and self._is_scan(path, folder):
                found.append(path)
        if len(found) > 1:
            cause = f"both {found[0].name} and {found[1].name} could be its scan; name one of them image, {_TABLE_CURE}"
            raise (AmbiguousFolderError if is_labelled else InputError)(cause)
        return found[0] if found else None

    def _is_scan(self, path: Path, folder: Path) -> bool:
        name = f"{name_key(_own_name(path, folder))}{formats.suffix_of(path)}"
        if name not in self._is_scan_by_name:
            self._is_scan_by_name[name] = is_scan(path)
        return self._is_scan_by_name[name]


def _own_name(path: Path, folder: Path) -> str:
    """A file's name less its case's: `case_7/case_7_liver.nii.gz` is `liver`."""
    case = re.escape(folder.name)
    return re.sub(rf"^{case}[_\-. ]+(?=.)|(?<=.)[_\-. ]+{case}$", "", formats.stem_of(path), count=1, flags=re.I)


def _named_masks(masks: Sequence[Path], folder: Path) -> dict[Path, str]:
    """The case's name is taken off only if every mask has it: `lung/lung_left.nii.gz` may just be the left lung."""
    names = {path: _own_name(path, folder) for path in masks}
    if all(name != formats.stem_of(path) for path, name in names.items()):
        return names
    return {path: formats.stem_of(path) for path in masks}


def _mask_folder(folder: Path) -> Path | None:
    named = [path for path in visible(folder) if is_label_name(path.name) or name_key(path.name) == "structures"]
    found = [path for path in named if path.is_dir() and image_files(path)]
    if len(found) > 1:
        raise AmbiguousFolderError(
            f"both {found[0].name}/ and {found[1].name}/ could hold its labels; keep one of them"
        )
    return found[0] if found else None


def _check_one_reading(masks: dict[Path, str]) -> None:
    """A file that is only called `label` or `mask` is the whole of a case's labels, so it has no companions."""
    whole = [path for path, name in masks.items() if is_label_name(name) and formats.suffix_of(path) != ".seg.nrrd"]
    if whole and len(masks) > 1:
        choices = listed([path.name for path in masks])
        raise AmbiguousFolderError(f"it is not clear which of {choices} hold its labels; {_TABLE_CURE}")


def _pairs(folder: Path, files: Sequence[Path], is_root: bool) -> list[Contents]:
    """Scans with a label each that is named after them, as `frame01_gt.nii.gz` is after `frame01.nii.gz`."""
    marked = re.compile(rf"^{LABEL_WORD}[_.]|[_.]{LABEL_WORD}$")
    labels = {path for path in files if marked.search(name_key(formats.stem_of(path)))}
    scans: dict[str, list[Path]] = {}
    for path in files:
        if path not in labels:
            scans.setdefault(without_role(formats.stem_of(path)), []).append(path)
    owners = {label: scans.get(without_role(formats.stem_of(label)), []) for label in sorted(labels)}
    used = {scan for found in owners.values() for scan in found}
    if not labels or len(used) < len(labels) or any(len(found) != 1 for found in owners.values()):
        return []
    pairs = []
    for label, (scan,) in owners.items():
        name = formats.stem_of(scan)
        if not is_root and not name.startswith(folder.name):
            name = f"{folder.name}/{name}" if len(labels) > 1 else folder.name
        pairs.append(Contents(name, [scan], {label: "label"}, patient=patient_in(name if is_root else folder.name)))
    pairs[0].unused = [path for path in files if path not in used and path not in labels]
    return pairs


def _find_dicom(contents: Contents, folder: Path, masks: Path | None, series: ChannelChoice | None) -> bool:
    """Make the one DICOM series under `folder`, or the one study of these `series`, the case's scan."""
    from slicewise_data.datasets.inputs import Selection, find_inputs

    inputs = find_inputs(folder, Selection(series=series), lambda path: path == masks)
    found = [item for item in inputs if item.series and not isinstance(item.error, NotApplicableError)]
    if len(found) > 1:
        raise InputError(f"it holds {len(found)} DICOM series; keep only its masks' own, or use --channels")
    for item in found:
        contents.images, contents.read_dicom = item.files, item.read
        contents.patient = item.info.patient_id if item.info else ""
        if item.info and item.info.patient.is_named_in(contents.name):
            contents.name = item.name
    return bool(found)
