"""Pairing image files with label files by name."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from slicewise_data import formats
from slicewise_data.core.files import is_hidden, walk
from slicewise_data.core.text import name_key
from slicewise_data.datasets.case import Case, Problem, file_case

_ROLE = r"(?:images?|img|volume|ct|labels?|masks?|seg|segmentation|gt|manual1|training|test)"
_ROLE_AFFIX = re.compile(rf"^{_ROLE}(?:[_.]|(?=\d))|[_.]{_ROLE}$")
_CHANNEL = re.compile(r"(.+)_(\d{4})")


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that `folder` holds, in any letter case."""
    present = {path.name.casefold(): path for path in sorted(folder.iterdir()) if not is_hidden(path.name)}
    return next((present[name.casefold()] for name in names if name.casefold() in present), None)


def image_files(folder: Path) -> list[Path]:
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
        return self._exact.get(name_key(name)) or self._loose.get(without_role(name)) or []


def pair_folders(images: Path, labels: Path, ignore_value: int | None = None) -> tuple[list[Case], list[Problem]]:
    label_files = named(labels)
    index = NameIndex(label_files)
    channels: dict[str, list[Path]] = defaultdict(list)
    problems: list[Problem] = []
    seen: dict[str, Path] = {}
    for name, path in named(images):
        if (twin := seen.setdefault(name_key(name), path)) != path:
            problems.append(Problem(name, f"two images have this name: {twin.name} and {path.name}"))
            continue
        # nnU-Net stores each channel as NAME_0000, NAME_0001...
        channel = None if index.find(name) else _CHANNEL.fullmatch(name)
        channels[channel[1] if channel else name].append(path)
    cases, owners = [], dict[Path, str]()
    for name, paths in channels.items():
        found = index.find(name)
        if not found:
            problems.append(Problem(name, f"there is no label for {paths[0].name} in {labels.name}/"))
        elif len(found) > 1:
            problems.append(Problem(name, f"several labels match: {', '.join(path.name for path in found)}"))
        elif found[0] in owners:
            problems.append(Problem(name, f"its label {found[0].name} also matches {owners[found[0]]}"))
        else:
            cases.append(file_case(name, paths, found[0], ignore_value=ignore_value))
        owners.update(dict.fromkeys(found, name))
    problems += [
        Problem(name, f"there is no image for {path.name} in {images.name}/")
        for name, path in label_files
        if path not in owners
    ]
    return cases, problems
