"""Pairing image files with label files by name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from slicewise_data import formats
from slicewise_data.core.files import is_hidden, walk
from slicewise_data.core.text import name_key
from slicewise_data.datasets.case import Dataset, Problem, Unlabelled, file_case, listed
from slicewise_data.datasets.legend import Legend

# Words that say that a file or folder holds labels, and not of what.
LABEL_WORD = r"(?:labels?(?:map)?|masks?|segs?|segmentations?|gt|(?:ground_?)?truth|annotations?|manual)"
_ROLE = rf"(?:images?|img|volume|ct|manual\d|training|test|{LABEL_WORD})"
_ROLE_AFFIX = re.compile(rf"^{_ROLE}(?:[_.]|(?=\d))|(?:[_.]{_ROLE})+$")
_CHANNEL = re.compile(r"(.+)_(\d{4})")
_WORD = re.compile(r"[^\W\d_]+|\d+|/")


def visible(folder: Path) -> list[Path]:
    """The files and folders directly in `folder`, in order."""
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name))


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that `folder` holds, in any letter case."""
    present = {path.name.casefold(): path for path in visible(folder)}
    return next((present[name.casefold()] for name in names if name.casefold() in present), None)


def image_files(folder: Path) -> list[Path]:
    """Every file under `folder` that is in an image format."""
    return [path for path in walk(folder) if formats.format_of(path)]


def named(folder: Path) -> list[tuple[str, Path]]:
    """Each image file under `folder`, with its relative path less the suffix."""
    return [
        (path.relative_to(folder).with_name(formats.stem_of(path)).as_posix(), path) for path in image_files(folder)
    ]


def without_role(name: str) -> str:
    """`case_1_mask` and `img_case_1` both name `case_1`."""
    return "/".join(_ROLE_AFFIX.sub("", part) for part in name_key(name).split("/"))


class NameIndex:
    """Finds files by name: the same name if there is one, else the same name without a word such as `mask`."""

    def __init__(self, files: Iterable[tuple[str, Path]]) -> None:
        self._exact: dict[str, list[Path]] = defaultdict(list)
        self._loose: dict[str, list[Path]] = defaultdict(list)
        for name, path in files:
            self._exact[name_key(name)].append(path)
            self._loose[without_role(name)].append(path)

    def find(self, name: str) -> list[Path]:
        """The files that go by this name."""
        return self._exact.get(name_key(name)) or self._loose.get(without_role(name)) or []


def pair_folders(images: Path, labels: Path, legend: Legend, need_labels: bool = True) -> Dataset:
    """A case for each image with its label. One without is unlabelled, or unless `need_labels` only noted."""
    dataset = Dataset(f"{images.name}/ beside {labels.name}/", [])
    label_files = named(labels)
    index = NameIndex(label_files)
    channels = _channels(images, index, dataset.problems)
    matches = {name: index.find(name) for name in channels}
    if not any(matches.values()):
        matches = _by_what_differs(list(channels), label_files)
    owners: dict[Path, str] = {}
    unlabelled = []
    for name, paths in channels.items():
        found = matches[name]
        if not found and not need_labels:
            unlabelled.append(name)
        elif not found:
            lack = f"there is no label for {paths[0].name} in {labels.name}/"
            dataset.unlabelled.append(Unlabelled.of_files(name, paths, lack))
        elif len(found) > 1:
            dataset.problems.append(Problem(name, f"several labels match: {', '.join(path.name for path in found)}"))
        elif found[0] in owners:
            dataset.problems.append(Problem(name, f"its label {found[0].name} also matches {owners[found[0]]}"))
        else:
            dataset.cases.append(file_case(name, paths, found[0], legend))
        owners.update(dict.fromkeys(found, name))
    for name, path in label_files:
        if path not in owners:
            dataset.problems.append(Problem(name, f"there is no image for {path.name} in {images.name}/"))
    if unlabelled:
        dataset.notes.append(f"Left out of {images.name}/, for want of a label: {listed(unlabelled)}.")
    return dataset


def _channels(images: Path, labels: NameIndex, problems: list[Problem]) -> dict[str, list[Path]]:
    """Each case's image files. nnU-Net stores a file per channel, as NAME_0000, NAME_0001 and so on."""
    files = named(images)
    firsts = {name.removesuffix("_0000") for name, _ in files if name.endswith("_0000")}
    channels: dict[str, list[Path]] = defaultdict(list)
    seen: dict[str, Path] = {}
    for name, path in files:
        twin = seen.setdefault(name_key(name), path)
        if twin != path:
            problems.append(Problem(name, f"two images have this name: {twin.name} and {path.name}"))
            continue
        channel = None if labels.find(name) else _CHANNEL.fullmatch(name)
        is_channel = channel and (labels.find(channel[1]) or (channel[1] in firsts and len(firsts) > 1))
        channels[channel[1] if channel and is_channel else name].append(path)
    return channels


def _by_what_differs(cases: Sequence[str], label_files: Sequence[tuple[str, Path]]) -> dict[str, list[Path]]:
    """Pairs `scan_07` with `07_drawn`: a word that every name in a folder has says nothing of the case."""
    labels = defaultdict(list)
    for key, (_, path) in zip(_own_words([name for name, _ in label_files]), label_files, strict=True):
        if key:
            labels[key].append(path)
    return {name: labels[key] for name, key in zip(cases, _own_words(cases), strict=True)}


def _own_words(names: Sequence[str]) -> list[tuple[str, ...]]:
    words = [_WORD.findall(name_key(name)) for name in names]
    shared = set.intersection(*map(set, words)) if words else set()
    return [tuple(word for word in own if word.isdigit() or word not in shared) for own in words]
