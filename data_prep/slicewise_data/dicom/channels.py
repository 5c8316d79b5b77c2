"""Several series of one study as the channels of one scan."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import check_voxel_count
from slicewise_data.core.regridding import resample_onto
from slicewise_data.core.volume import AIR_HU, BODY_THRESHOLD_HU, Volume
from slicewise_data.dicom.archive import Rejected
from slicewise_data.dicom.headers import SeriesInfo
from slicewise_data.dicom.series import Series

# A volume, or a series that would be one if it were not damaged.
type Candidate = Series | Rejected

_LEAST_COVERAGE, _FULL_COVERAGE = 0.5, 0.99
_MOST_LISTED = 8


class MissingSeriesError(InputError):
    """A study lacks the series of a channel, which may yet arrive."""


@dataclass(frozen=True)
class Channels:
    """One series for each name. The scan has the grid of the series at `labelled`, and its masks refer to that."""

    names: tuple[str, ...]
    series: tuple[Series, ...]
    labelled: int

    def read(self) -> Volume:
        """All series on the labelled one's grid. Where one has no pixels, it is air or zero."""
        grid = self._read(self.labelled)
        check_voxel_count((len(self.series), *grid.shape), "the scan with all its channels")
        body = grid.voxels[0] > (BODY_THRESHOLD_HU if grid.modality == "CT" else grid.voxels.mean())
        arrays, quantities, notes, shared_body = [], [], [], 1.0
        for number, (name, series) in enumerate(zip(self.names, self.series, strict=True)):
            volume = grid if number == self.labelled else self._read(number)
            voxels, covered = resample_onto(volume, grid, AIR_HU if volume.modality == "CT" else 0)
            share = 1.0 if covered is None else float(covered.mean(where=body if body.any() else True))
            extent = f"{name} covers only {share:.0%} of the body in {self.names[self.labelled]}"
            if share < _LEAST_COVERAGE:
                raise InputError(f"in {study_name(series.info)}, {extent}, so they are not aligned or not complete")
            notes.append(f"{name} is {title(series)}{'' if covered is None else ', resampled'}")
            notes += [f"{name}: {note}" for note in volume.notes] + ([extent] if share < _FULL_COVERAGE else [])
            arrays.append(voxels.T)
            quantities.append(volume.quantities[0]._replace(name=name))
            shared_body = min(shared_body, share)
        return replace(
            grid,
            # Each channel keeps the order in memory that a series has.
            voxels=np.stack(arrays).transpose(0, 3, 2, 1),
            modality=self.series[0].info.modality or None,
            units=quantities[0].units,
            quantities=tuple(quantities),
            shared_body=shared_body,
            labelled_channel=self.labelled,
            notes=notes,
        )

    def _read(self, number: int) -> Volume:
        try:
            return self.series[number].read()
        except InputError as error:
            raise InputError(_unusable(self.names[number], self.series[number], error)) from error


def study_of(info: SeriesInfo) -> tuple[str, str]:
    """What the series of one study share. Anonymisers may give two patients one StudyInstanceUID."""
    return info.patient_id, info.study_uid


def study_name(info: SeriesInfo) -> str:
    """What messages call a series' study."""
    return f"study {info.study_uid}" if info.study_uid else f"the study of series {info.uid}"


def title(volume: Candidate) -> str:
    """What messages call a series beside the others of its study."""
    info = _info(volume)
    described = f"'{info.scrub(info.description)}'" if info.description else info.uid
    return f"{info.modality} {described}" + (f" :{info.scrub(volume.part)}" if volume.part else "")


def by_study(found: Iterable[Series], rejected: Iterable[Rejected]) -> list[list[Candidate]]:
    """The volumes of each study. A damaged series counts too: it may be the very one that was meant."""
    damaged = [one for one in rejected if one.info and one.info.is_image and isinstance(one.error, InputError)]
    studies: dict[tuple[str, str], list[Candidate]] = defaultdict(list)
    volumes: list[Candidate] = [*found, *damaged]
    for volume in volumes:
        studies[study_of(_info(volume))].append(volume)
    return list(studies.values())


def fits(choice: ChannelChoice, channel: int, volume: Candidate) -> bool:
    """Whether the volume may be this channel."""
    return choice.fits(channel, _info(volume).modality, _info(volume).description, volume.part)


def choose(choice: ChannelChoice, study: Sequence[Candidate], is_preferred: Callable[[Candidate], bool]) -> Channels:
    """The study's series for each channel, or an `InputError`. Of several that fit one, a preferred one is taken."""
    options = [[one for one in study if fits(choice, channel, one)] for channel in range(len(choice.names))]
    # A PET that is corrected for attenuation nearly always comes with one that is not.
    for is_better in (None, is_preferred, lambda volume: not _info(volume).is_uncorrected):
        if is_better:
            options = [list(filter(is_better, fitting)) or fitting for fitting in options]
        options = _without_taken(options)
    where = study_name(_info(study[0]))
    if missing := [name for name, fitting in zip(choice.names, options, strict=True) if not fitting]:
        raise MissingSeriesError(f"{where} has no series for {' or '.join(missing)}; it has {_titles(study)}")
    chosen = []
    for name, (volume, *others) in zip(choice.names, options, strict=True):
        if others:
            raise InputError(
                f"{where} has {len(others) + 1} series that could be {name}: {_titles([volume, *others])}; "
                "keep only one, or name the channel more closely"
            )
        if isinstance(volume, Rejected):
            raise InputError(_unusable(name, volume, volume.error))
        chosen.append(volume)
    drawn_on = (number for number, one in enumerate(chosen) if one.annotations and is_preferred(one))
    labelled = next(drawn_on, 0) if choice.labelled is None else choice.labelled
    channels = Channels(choice.names, tuple(chosen), labelled)
    _check_frames_of_reference(channels, where)
    return channels


def to_fetch(choice: ChannelChoice, listed: Iterable[SeriesInfo]) -> dict[SeriesInfo, list[SeriesInfo]]:
    """From a server's list: each series that masks may lie on, with those to be fetched beside it.

    A study with no such series is represented by another, so that it still gets its row.
    """
    studies = defaultdict(list)
    for info in listed:
        studies[study_of(info)].append(info)
    wanted = {}
    for study in studies.values():
        options = [
            [info for info in study if choice.fits(channel, info.modality, info.description, None)]
            for channel in range(len(choice.names))
        ]
        fitting = list(dict.fromkeys(info for infos in options for info in infos))
        alike = [info for info in study if info.modality in choice.modalities]
        for leader in options[choice.labelled or 0] or (fitting or alike or study)[:1]:
            wanted[leader] = [info for info in fitting if info != leader]
    return wanted


def _without_taken(options: list[list[Candidate]]) -> list[list[Candidate]]:
    """A series that is the only one for a channel is not for another: `T1 post` is then no `T1`."""
    options = list(options)
    for _ in options:
        # Of two channels that have only the same series, the later is the likelier to name it closely.
        for channel in reversed(range(len(options))):
            if len(options[channel]) == 1:
                (taken,) = options[channel]
                options = [[one for one in fitting if one is not taken] for fitting in options]
                options[channel] = [taken]
    return options


def _check_frames_of_reference(channels: Channels, where: str) -> None:
    frames = [{frame.frame_of_reference for frame in series.frames} - {""} for series in channels.series]
    for number, name in enumerate(channels.names):
        if number != channels.labelled and frames[number].isdisjoint(frames[channels.labelled]):
            raise InputError(
                f"in {where}, {name} ({title(channels.series[number])}) shares no frame of reference with "
                f"{channels.names[channels.labelled]}, so they may not be aligned; register them first"
            )


def _unusable(name: str, volume: Candidate, error: Exception) -> str:
    return f"in {study_name(_info(volume))}, {name} ({title(volume)}) cannot be read: {error}"


def _titles(volumes: Sequence[Candidate]) -> str:
    more = len(volumes) - _MOST_LISTED
    return ", ".join(map(title, volumes[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")


def _info(volume: Candidate) -> SeriesInfo:
    assert volume.info is not None
    return volume.info
