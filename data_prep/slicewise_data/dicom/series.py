"""Reading the pixels of one stack into a volume."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import apply_modality_lut, get_decoder

from slicewise_data.core.errors import InputError, describe
from slicewise_data.core.volume import AIR_HU, HU, Quantity, Volume
from slicewise_data.dicom.attributes import frame_value, value_of
from slicewise_data.dicom.headers import Frame, SeriesInfo
from slicewise_data.dicom.isolated import IsolatedDecoder
from slicewise_data.dicom.placement import Placement
from slicewise_data.dicom.references import Annotation
from slicewise_data.dicom.sources import Source
from slicewise_data.dicom.suv import Slice, uptake_of
from slicewise_data.dicom.units import ct_units

_INT16 = np.iinfo(np.int16)
_LOWEST_HU = -1024
# pydicom would try GDCM first, which can abort the whole process on a damaged file.
_SAFE_PLUGINS = ("pydicom", "pylibjpeg", "pillow")


@dataclass
class Series:
    """One volume's frames, in order."""

    info: SeriesInfo
    frames: tuple[Frame, ...]
    part: str = ""
    notes: list[str] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)

    @property
    def name(self) -> str:
        """What results call the volume: its UID, and its part if the series holds several."""
        return f"{self.info.uid}_{self.info.scrub(self.part)}" if self.part else self.info.uid

    @cached_property
    def placement(self) -> Placement:
        """Where the frames lie on the volume's grid."""
        return Placement.of(self.frames)

    def read(self) -> Volume:
        """The rescaled pixels on an orthogonal grid, with notes on how they got there. PET becomes SUV."""
        placement, is_ct = self.placement, self.info.modality == "CT"
        slices: np.ndarray = np.empty((len(self.frames), *placement.matrix), np.int16)
        numbers: dict[Source, list[int]] = defaultdict(list)
        for number, frame in enumerate(self.frames):
            numbers[frame.source].append(number)
        stated_units = set()
        pet_slices: dict[int, Slice] = {}
        with IsolatedDecoder() as isolated:
            for source, own in numbers.items():
                try:
                    dataset, indices = source.read(), [self.frames[number].index for number in own]
                    for number, index, stored in zip(own, indices, _decoded(dataset, indices, isolated), strict=True):
                        values = _rescaled(stored, dataset, index, is_ct)
                        if slices.dtype == np.int16 and not _fits_int16(values):
                            slices = slices.astype(np.float32)
                        slices[number] = values
                        if is_ct:
                            stated_units.add(ct_units(dataset, index))
                        elif self.info.modality == "PT":
                            pet_slices[number] = dataset, index
                    dataset.pop("PixelData", None)
                except Exception as error:  # Decoders raise many kinds.
                    raise InputError(f"{source.name} is cut short or damaged: {_cause(error)}") from error
        notes = [*filter(None, [placement.note]), *self.notes]
        units = min(stated_units - {HU}, default=HU) if is_ct else None
        if units not in (HU, None):
            notes.append(f"its values are {units}, not Hounsfield units")
        obstacle = ""
        if pet_slices:
            factors, units, obstacle = uptake_of([pet_slices[number] for number in range(len(slices))])
            if set(factors) != {1}:
                slices = slices * np.array(factors, np.float32)[:, None, None]
            if obstacle:
                notes.append(f"its values are {units or 'as stored'}, not SUV, as {obstacle}")
        return Volume(
            placement.to_grid(slices, AIR_HU if is_ct else 0, interpolate=True),
            placement.affine,
            self.info.modality or None,
            source="the series",
            notes=notes,
            units=units,
            quantities=(Quantity(units, obstacle=obstacle),),
        )


def _decoded(dataset: Dataset, indices: list[int | None], isolated: IsolatedDecoder) -> Iterator[np.ndarray]:
    if not dataset.get("PixelData") and "FloatPixelData" not in dataset:
        raise InputError("it has no pixel data")
    syntax = dataset.file_meta.TransferSyntaxUID
    decoder = get_decoder(syntax)
    plugin = next((name for name in _SAFE_PLUGINS if name in decoder.available_plugins), "")
    needs_gdcm = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit, *uid.JPEGLSTransferSyntaxes)
    wanted = [index or 0 for index in indices]
    if needs_gdcm:
        return iter(isolated.decode(dataset, wanted))
    return (decoder.as_array(dataset, index=index, decoding_plugin=plugin)[0] for index in wanted)


def _rescaled(stored: np.ndarray, dataset: Dataset, index: int | None, is_ct: bool) -> np.ndarray:
    """MONOCHROME1 concerns display only, so values are never inverted."""
    slope, intercept = (
        frame_value(dataset, index, "PixelValueTransformationSequence", key)
        for key in ("RescaleSlope", "RescaleIntercept")
    )
    slope, intercept = float(slope or 1), float(intercept or 0)
    if dataset.get("ModalityLUTSequence"):
        values = apply_modality_lut(stored, dataset).astype(np.int32)
    elif stored.dtype.kind != "f" and stored.itemsize <= 2 and slope == 1 and intercept.is_integer():
        extremes = np.array([0, stored.min(), stored.max()]) + int(intercept)
        kind = np.int16 if _fits_int16(extremes) else np.int64
        # A cast that wraps round comes right again, as the sum fits.
        values = np.add(stored, int(intercept), dtype=kind, casting="unsafe")
    else:
        values = stored * slope + intercept
    padding = value_of(dataset, "PixelPaddingValue")
    if isinstance(padding, int):
        # Some scanners write a negative padding value as unsigned; the cast undoes that.
        low, high = np.sort(np.array([padding, dataset.get("PixelPaddingRangeLimit") or padding]).astype(stored.dtype))
        padded = (stored >= low) & (stored <= high)
        # Padding becomes air. Where it has an air value already, real air shares it and must not change.
        values[padded & ((values < _LOWEST_HU) | (values > AIR_HU)) if is_ct else padded] = AIR_HU if is_ct else 0
    return values


def _fits_int16(values: np.ndarray) -> bool:
    return values.dtype == np.int16 or (
        values.dtype.kind != "f" and _INT16.min <= values.min() and values.max() <= _INT16.max
    )


def _cause(error: Exception) -> str:
    # A system error quotes the whole path, and folders are often named after patients.
    return (
        (error.strerror or "") if isinstance(error, OSError) and error.errno else textwrap.shorten(describe(error), 160)
    )
