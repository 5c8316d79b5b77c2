"""Finding the scans under a path, and giving each a name of its own for its results."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from slicewise_data import formats
from slicewise_data.core.errors import InputError, NotApplicableError, SlicewiseError, UsageError
from slicewise_data.core.files import digest, safe_name, stamp, walk
from slicewise_data.core.volume import Volume
from slicewise_data.dicom.archive import Archive, Rejected
from slicewise_data.dicom.headers import SeriesInfo
from slicewise_data.dicom.series import Series


@dataclass
class Input:
    """An image file (one per channel), a DICOM volume, or something found that is neither."""

    # What results call it. For DICOM this is the UID, as folders are often named after patients.
    name: str
    # The relative path of its results, without a suffix.
    key: str
    # Where it lies, for the console only.
    location: str
    files: Sequence[Path] = ()
    series: Series | None = None
    info: SeriesInfo | None = None
    error: SlicewiseError | None = None
    # Stands for the content where the files are only a fresh download.
    version: str | None = None

    def read(self) -> Volume:
        if self.error:
            raise self.error
        if self.series:
            return self.series.read()

        from slicewise_data.datasets.case import read_channels

        return read_channels(self.files)

    def stamp(self) -> str:
        frames = [(frame.sop_uid, frame.index) for frame in self.series.frames] if self.series else None
        return self.version or digest(stamp(self.files), frames)

    def scrub(self, text: str) -> str:
        return self.info.scrub(text) if self.info else text


@dataclass(frozen=True)
class Selection:
    """Which of the things found are wanted."""

    # Parts of a SeriesDescription, in any letter case, and whole SeriesInstanceUIDs.
    descriptions: Sequence[str] = ()
    uids: Sequence[str] = ()
    # Pictures lie in many exports as previews and viewer icons, so only a model for pictures is given them.
    pictures: bool = False
    channels: int = 1

    def admits(self, info: SeriesInfo | None) -> bool:
        if info is None:
            return True
        described = not self.descriptions or any(
            text.casefold() in info.description.casefold() for text in self.descriptions
        )
        return described and (not self.uids or info.uid in self.uids)


def find_inputs(
    root: Path, selection: Selection | None = None, prune: Callable[[Path], bool] | None = None
) -> list[Input]:
    selection = selection or Selection()
    if not root.exists():
        raise UsageError(f"the input {root} does not exist")
    base, archive = root if root.is_dir() else root.parent, Archive()
    inputs: list[Input] = []
    images: list[Path] = []
    pictures: list[Path] = []

    def unreadable(error: OSError) -> None:
        cause = InputError(f"cannot open a folder: {error.strerror}")
        inputs.append(Input("a folder", digest(error.filename), str(error.filename), error=cause))

    paths = walk(root, prune, unreadable) if root.is_dir() else [root]
    for path in tqdm(paths, "Scanning", unit=" files", leave=False, disable=None, delay=1):
        kind = formats.format_of(path)
        # Content decides, except for volume formats, of which .npz is a zip too.
        if (kind in (None, "pictures") and archive.add(path)) or kind is None:
            continue
        (pictures if kind == "pictures" else images).append(path)
    found, rejected = archive.contents()
    inputs += [
        item for item in (*map(_series_input, found), *map(_rejected_input, rejected)) if selection.admits(item.info)
    ]
    if not (selection.descriptions or selection.uids):
        shown = pictures if selection.pictures or not (images or inputs) else []
        inputs += _file_inputs([*images, *shown], base, 1 if selection.pictures else selection.channels)
    return _with_unique_keys(inputs)


def read_one(path: Path) -> Volume:
    inputs = find_inputs(path)
    # A damaged series counts too: it may be the very one that was meant.
    meant = [item for item in inputs if not isinstance(item.error, NotApplicableError)]
    if len(meant) > 1 or not inputs:
        cause = next((f" ({item.error})" for item in meant if item.error), "")
        raise InputError(f"{path} holds {len(meant)} scans, not one{cause}; name one, or run slicewise segment for all")
    return (meant or inputs)[0].read()


def _series_input(series: Series) -> Input:
    files = sorted({frame.source.path for frame in series.frames})
    return Input(
        series.name, safe_name(series.name), str(series.frames[0].source.path.parent), files, series, series.info
    )


def _rejected_input(item: Rejected) -> Input:
    name = "_".join(filter(None, [item.info.uid, item.info.scrub(item.part)])) if item.info else item.source.name
    return Input(name, safe_name(name), str(item.source), info=item.info, error=item.error)


def _file_inputs(paths: Sequence[Path], base: Path, channels: int) -> list[Input]:
    groups: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for path in paths:
        key = path.relative_to(base).with_name(formats.stem_of(path)).as_posix()
        # nnU-Net keeps the channels of one scan in NAME_0000, NAME_0001...
        if channels > 1 and (match := re.fullmatch(r"(.+)_\d{4}", key)) and int(key[-4:]) < channels:
            groups[match[1], ""].append(path)
        else:
            groups[key, path.name].append(path)
    return [
        Input(files[0].relative_to(base).as_posix(), key, str(files[0]), files) for (key, _), files in groups.items()
    ]


def _with_unique_keys(inputs: list[Input]) -> list[Input]:
    """`x.nii` beside `x.nii.gz`, or two patients with one UID, must not share results, even where case is ignored."""
    counts = Counter(item.key.casefold() for item in inputs)
    taken, unique = set[str](), []
    for item in inputs:
        key = item.key
        keeps_name = item.name in (f"{key}.nii.gz", f"{key}.png")
        if key.casefold() in taken or (counts[key.casefold()] > 1 and not keeps_name):
            identity = (item.name, item.info.study_uid, item.info.patient_id) if item.info else item.name
            key = f"{key}_{digest(identity)[:8]}"
        while key.casefold() in taken:
            key += "_"
        taken.add(key.casefold())
        unique.append(replace(item, key=key))
    return sorted(unique, key=lambda item: item.key)
