"""Image files whose channels the user names, so that a model of them finds the same series in DICOM."""

from collections.abc import Collection
from dataclasses import replace

from slicewise_data.core.channels import ChannelChoice, modality_in
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.case import Case, Dataset


def with_named_channels(dataset: Dataset, choice: ChannelChoice | None) -> Dataset:
    """The data set with `choice` as the names of its channels, in their order, unless it has chosen series by it."""
    if choice is None or dataset.series:
        return dataset
    declared = dataset.modalities or []
    for channel, name in enumerate(choice.names):
        places = [n for n, own in enumerate(declared) if choice.fits(channel, modality_in(own) or "MR", own, None)]
        if places and channel not in places:
            raise UsageError(f"the data set's channels are {', '.join(declared)}; name {name} in its place among them")
    return replace(
        dataset,
        cases=[_counted(case, choice) for case in dataset.cases],
        modalities=declared or [modality_in(name) or "" for name in choice.names],
        series=choice,
    )


def _counted(case: Case, choice: ChannelChoice) -> Case:
    def read(wanted: Collection[str] | None) -> tuple[Volume, Structures]:
        image, labels = case.read(wanted)
        if len(image.voxels) != len(choice.names):
            raise InputError(f"it has {len(image.voxels)} channel(s), but those named are {', '.join(choice.names)}")
        return image, labels

    return replace(case, read=read)
