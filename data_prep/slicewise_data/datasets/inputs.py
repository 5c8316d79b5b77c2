"""Finding the scans under a path, and giving each a name of its own for its results."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from slicewise_data import formats
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError, NotApplicableError, SlicewiseError, UsageError
from slicewise_data.core.files import content_digest, digest, safe_name, stamp, walk
from slicewise_data.core.privacy import with_real_names, without_paths
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.studies import study_inputs
from slicewise_data.dicom.archive import Archive, Rejected
from slicewise_data.dicom.channels import Candidate, Channels, by_study
from slicewise_data.dicom.headers import Frame, SeriesInfo
from slicewise_data.dicom.patient import Patient
from slicewise_data.dicom.series import Series
from slicewise_data.dicom.sources import Source, zip_members


@dataclass(frozen=True)
class Search:
    """Where an input was looked for."""

    root: Path
    is_filtered: bool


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
    # Stands for the content, where that is known without asking the files.
    version: str | None = None
    # What it is in every run: a series by its UIDs and patient, a file by its path. A series' volumes share it.
    origin: str = ""
    # What tells it from the other volumes of its series.
    part: str = ""
    search: Search | None = None
    # For DICOM that gives no volume, the first file.
    source: Source | None = None
    # The name of an unreadable file in its folder, which may be one of its slices.
    unreadable_neighbour: str = ""
    # Where the scan is made of several series: all of them. `series` is then the one that its masks lie on.
    channels: Channels | None = None

    @property
    def is_image_file(self) -> bool:
        """Whether it is NIfTI or the like, and so has only its path and its bytes to be known by."""
        return bool(self.files) and self.info is None

    def read(self) -> Volume:
        """The scan, or the error that was found in its place."""
        if self.error:
            raise self.error
        if scan := self.channels or self.series:
            return scan.read()

        from slicewise_data.datasets.case import read_channels

        return read_channels(self.files)

    def stamp(self) -> str:
        """Changes when the input does."""
        if self.version:
            return self.version
        if self.series:
            return digest(stamp(self.files), [(frame.sop_uid, frame.index) for frame in self._frames()])
        return stamp(_with_data_files(self.files))

    def content(self) -> str:
        """Stands for an image file's bytes, wherever it lies."""
        return digest([content_digest(path) for path in _with_data_files(self.files)])

    def scrub(self, text: str) -> str:
        """`text` without the patient's name and birth date, as far as its header gives them."""
        return self.info.scrub(text) if self.info else text

    def redact(self, text: str) -> str:
        """An error's text as it may be saved: scrubbed, and without paths or personal file names."""
        for source in self._sources():
            for real in (str(source), source.member, source.real_name):
                if real and real in text:
                    text = re.sub(rf"(?<![\w.-]){re.escape(real)}(?!\w)", source.name, text)
        return self.scrub(without_paths(text, {path.parent for path in self.files if self.is_image_file}))

    def reveal(self, text: str) -> str:
        """For the console: `text` with the real names of the files that it mentions."""
        return with_real_names(text, self._names_nearby())

    def _frames(self) -> list[Frame]:
        series = self.channels.series if self.channels else filter(None, [self.series])
        return [frame for one in series for frame in one.frames]

    def _sources(self) -> list[Source]:
        if self.series:
            annotations = [annotation.source for annotation in self.series.annotations]
            return [*dict.fromkeys(frame.source for frame in self._frames()), *annotations]
        return [self.source] if self.source else []

    def _names_nearby(self) -> Iterator[str]:
        sources = self._sources()
        yield from (source.real_name for source in sources)
        # A damaged file is no slice, but lies beside them.
        with suppress(OSError, InputError):
            if sources and sources[0].member:
                yield from (member.real_name for member in zip_members(sources[0].path))
            elif sources:
                yield from (path.name for path in sources[0].path.parent.iterdir())


@dataclass(frozen=True)
class Selection:
    """Which of the things found are wanted."""

    # Parts of a SeriesDescription, in any letter case, and whole SeriesInstanceUIDs.
    descriptions: Sequence[str] = ()
    uids: Sequence[str] = ()
    # Pictures lie in many exports as previews and viewer icons, so only a model for pictures is given them.
    pictures: bool = False
    channels: int = 1
    # Makes one input of the series of each study.
    series: ChannelChoice | None = None

    def admits(self, info: SeriesInfo | None) -> bool:
        """Whether a series is wanted. A file with no readable header may be, so it always is."""
        if info is None:
            return True
        described = not self.descriptions or any(
            text.casefold() in info.description.casefold() for text in self.descriptions
        )
        return described and (not self.uids or info.uid in self.uids)


def find_inputs(
    root: Path, selection: Selection | None = None, prune: Callable[[Path], bool] | None = None
) -> list[Input]:
    """Every scan in a file, folder or zip, and all that failed to be one. `prune` leaves paths below it out."""
    selection = selection or Selection()
    if not root.exists():
        raise UsageError(f"the input {root} does not exist")
    base, archive = root if root.is_dir() else root.parent, Archive()
    inputs: list[Input] = []
    images: list[Path] = []
    pictures: list[Path] = []

    def unreadable(error: OSError) -> None:
        cause, origin = InputError(f"cannot open a folder: {error.strerror}"), digest(error.filename)
        inputs.append(Input("a folder", origin, str(error.filename), error=cause, origin=origin))

    paths = walk(root, prune, unreadable) if root.is_dir() else [root]
    for path in tqdm(paths, "Scanning", unit=" files", leave=False, disable=None, delay=1):
        if prune and path != root and prune(path):
            continue
        kind = formats.format_of(path)
        # Content decides, except for volume formats, of which .npz is a zip too.
        if (kind in (None, "pictures") and archive.add(path)) or kind is None:
            continue
        (pictures if kind == "pictures" else images).append(path)
    inputs += _dicom_inputs(archive, selection)
    search = Search(root, bool(selection.descriptions or selection.uids))
    if not search.is_filtered:
        shown = pictures if selection.pictures or not (images or inputs) else []
        files = _file_inputs([*images, *shown], base, 1 if selection.pictures else selection.channels)
        inputs += _without_names(list(files), inputs, base)
    return with_unique_keys([replace(item, search=search) for item in inputs])


def read_one(path: Path, series: ChannelChoice | None = None) -> Volume:
    """The only scan in a file, folder or zip. With `series`, that is a study."""
    inputs = find_inputs(path, Selection(series=series))
    # A damaged series counts too: it may be the very one that was meant.
    meant = [item for item in inputs if not isinstance(item.error, NotApplicableError)]
    if len(meant) > 1 or not inputs:
        cause = next((f" ({item.reveal(str(item.error))})" for item in meant if item.error), "")
        raise InputError(f"{path} holds {len(meant)} scans, not one{cause}; name one, or run slicewise segment for all")
    item = (meant or inputs)[0]
    try:
        return item.read()
    except InputError as error:
        raise InputError(item.reveal(str(error))) from error


def series_origin(info: SeriesInfo) -> str:
    """What a series is in every run, on disk or on a server."""
    return digest(info.uid, info.study_uid, info.patient_id, info.modality)


def with_unique_keys(inputs: list[Input]) -> list[Input]:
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


def _dicom_inputs(archive: Archive, selection: Selection) -> Iterator[Input]:
    found, rejected = archive.contents()
    unreadable = {
        _folder_of(item.source): item.source.name
        for item in rejected
        if item.info is None and isinstance(item.error, InputError) and not item.source.name.lower().endswith(".zip")
    }

    def input_of(series: Candidate) -> Input:
        if isinstance(series, Rejected):
            return _rejected_input(series)
        folders = dict.fromkeys(_folder_of(frame.source) for frame in series.frames) if unreadable else {}
        return Input(
            series.name,
            safe_name(series.name),
            str(series.frames[0].source.path.parent),
            sorted({frame.source.path for frame in series.frames}),
            series,
            series.info,
            origin=series_origin(series.info),
            part=series.info.scrub(series.part),
            unreadable_neighbour=next((unreadable[folder] for folder in folders if folder in unreadable), ""),
        )

    def is_selected(series: Candidate) -> bool:
        return selection.admits(series.info)

    alone: list[Candidate] = [*found, *rejected]
    if selection.series:
        studies = by_study(found, rejected)
        for study in studies:
            yield from study_inputs(study, selection.series, input_of, is_selected)
        grouped = {id(series) for study in studies for series in study}
        alone = [series for series in alone if id(series) not in grouped]
    yield from map(input_of, filter(is_selected, alone))


def _folder_of(source: Source) -> Path:
    return source.path / PurePosixPath(source.member).parent if source.member else source.path.parent


def _rejected_input(item: Rejected) -> Input:
    info, source = item.info, item.source
    part = info.scrub(item.part) if info else ""
    name = "_".join(filter(None, [info.uid, part])) if info else source.name
    origin = series_origin(info) if info else digest(str(source))
    return Input(
        name, safe_name(name), str(source), info=info, error=item.error, origin=origin, part=part, source=source
    )


def _file_inputs(paths: Sequence[Path], base: Path, channels: int) -> Iterator[Input]:
    groups: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for path in paths:
        key = path.relative_to(base).with_name(formats.stem_of(path)).as_posix()
        # nnU-Net keeps the channels of one scan in NAME_0000, NAME_0001...
        channel = re.fullmatch(r"(.+)_(\d{4})", key)
        if channels > 1 and channel and int(channel[2]) < channels:
            groups[channel[1], ""].append(path)
        else:
            groups[key, path.name].append(path)
    for (key, _), files in groups.items():
        yield Input(files[0].relative_to(base).as_posix(), key, str(files[0]), files, origin=digest(files[0]))


def _without_names(files: list[Input], dicom: Sequence[Input], base: Path) -> list[Input]:
    """Image files go by their paths, less any part that names a patient whose DICOM lies in the same top folder."""
    patients: dict[str, set[Patient]] = defaultdict(set)
    for item in dicom if files else ():
        if item.info and item.files:
            folders = item.files[0].relative_to(base).parts[:-1]
            patients[folders[0] if folders else ""].add(item.info.patient)

    def hidden(path: str) -> str:
        parts = path.split("/")
        nearby = patients[""] | patients[parts[0]]
        return "/".join(
            f"withheld-{digest(part)[:8]}" if any(patient.is_named_in(part) for patient in nearby) else part
            for part in parts
        )

    keys = [hidden(item.key) for item in files]
    return [
        replace(item, key=key, name=item.name.replace(item.key, key, 1)) for item, key in zip(files, keys, strict=True)
    ]


def _with_data_files(paths: Sequence[Path]) -> Iterator[Path]:
    """A .mhd or .nhdr is only a header, and two scans' headers may be the same byte for byte."""
    for path in paths:
        yield path
        if formats.suffix_of(path) in (".mhd", ".nhdr"):
            header = path.read_text("utf-8", "surrogateescape")
            named = re.findall(r"(?im)^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", header)
            if named and (path.parent / named[0]).is_file():
                yield path.parent / named[0]
            else:
                # The header lists its files, or gives a pattern for them.
                yield from (other for other in walk(path.parent) if not formats.format_of(other))
