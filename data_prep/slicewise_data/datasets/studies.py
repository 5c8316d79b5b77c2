"""For a model of several series: each study as one input, and a reason for each of its other series."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.dicom.channels import Candidate, choose, fits, study_name

if TYPE_CHECKING:
    from slicewise_data.datasets.inputs import Input


def study_inputs(
    study: Sequence[Candidate],
    choice: ChannelChoice,
    input_of: Callable[[Candidate], Input],
    is_selected: Callable[[Candidate], bool],
) -> Iterator[Input]:
    """The input of the series that masks lie on stands for the study, and carries its channels or its failure.

    Selecting any of a study's channels selects the study, and settles which of several series is meant.
    """
    channels_by_rank = dict.fromkeys([choice.labelled or 0, *range(len(choice.names))])
    fitting = [volume for channel in channels_by_rank for volume in study if fits(choice, channel, volume)]
    alike = [volume for volume in study if volume.info and volume.info.modality in choice.modalities]
    meant, items = fitting or alike, {id(volume): input_of(volume) for volume in study}
    wanted = ", ".join(choice.names)
    reasons = dict.fromkeys(items, f"it is none of the channels {wanted}")
    if any(map(is_selected, meant)):
        try:
            channels = choose(choice, study, is_selected)
        except InputError as error:
            leader = items.pop(id(meant[0]))
            yield replace(leader, error=error)
            failed = f"{study_name(leader.info) if leader.info else 'its study'} failed; see {leader.name}"
            reasons |= dict.fromkeys(map(id, fitting), failed)
        else:
            used = [items[id(series)] for series in channels.series]
            leader = items.pop(id(channels.series[channels.labelled]))
            files = sorted({path for item in used for path in item.files})
            neighbour = next(filter(None, (item.unreadable_neighbour for item in used)), "")
            yield replace(leader, channels=channels, files=files, unreadable_neighbour=neighbour)
            reasons |= dict.fromkeys(map(id, fitting), f"another series was taken for its channel; see {leader.name}")
            for name, series in zip(channels.names, channels.series, strict=True):
                reasons[id(series)] = f"it is the channel {name} of {leader.name}"
    for volume in study:
        if id(volume) in items and is_selected(volume):
            yield replace(items[id(volume)], error=NotApplicableError(reasons[id(volume)]))
