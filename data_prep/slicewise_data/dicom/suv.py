"""PET as SUV by body weight, by QIBA's vendor-neutral pseudo-code for the standardised uptake value."""

import contextlib
import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from pydicom import Dataset
from pydicom.valuerep import DT

from slicewise_data.core.volume import SUV
from slicewise_data.dicom.attributes import as_length, as_text, frame_value, text_of, value_of
from slicewise_data.dicom.headers import lacks_attenuation_correction
from slicewise_data.dicom.units import mapped_units

# A header, and the index of a frame in it if it has several.
type Slice = tuple[Dataset, int | None]

_ACTIVITY = "Bq/mL"
_UNITS = {"BQML": _ACTIVITY, "BQ/ML": _ACTIVITY, "CNTS": "counts", "CPS": "counts/s", "CM2ML": "SUVbsa"}
_UNITS |= {"{SUVBW}G/ML": SUV, "G/ML{SUVBW}": SUV}
_PHILIPS_SUV_FACTOR, _PHILIPS_ACTIVITY_FACTOR = (0x7053, 0x1000), (0x7053, 0x1009)
_PRIVATE_SCAN_START = {"GE": (0x0009, 0x100D), "SIEMENS": (0x0071, 0x1022)}
_HOUR, _DAY = 3600, 86400
# A tracer that lasts longer may be scanned days after its injection, so a time of day does not date that.
_LONGEST_SAME_DAY_HALF_LIFE = 6 * _HOUR
_MOST_HALF_LIVES = 10
# Enhanced PET gives the dose in MBq, and some scanners do so elsewhere. No dose is this small in Bq.
_LEAST_BQ = 1e4
_MOST_KG = 1000


class Uptake(NamedTuple):
    """What to multiply each slice's rescaled values by, the unit that they then have, and why that is not SUV."""

    factors: list[float]
    units: str | None
    obstacle: str = ""


class _NoSuvError(Exception):
    """The headers do not say enough."""


def uptake_of(slices: Sequence[Slice]) -> Uptake:
    """SUV where the headers allow it. Otherwise the values stay as they are: nothing is assumed."""
    stated = [_units(*one) for one in slices]
    units = stated[0] if len(set(stated)) == 1 else None
    try:
        if units is None:
            raise _NoSuvError("it states no Units, or several")
        if lacks_attenuation_correction(slices[0][0]):
            raise _NoSuvError("it is not corrected for attenuation")
        start = _scan_start(slices)
        return Uptake([_mapping_factor(*one) * _suv_factor(one[0], units, start) for one in slices], SUV)
    except _NoSuvError as error:
        return Uptake([_mapping_factor(*one) for one in slices], None if units == SUV else units, str(error))


def _units(header: Dataset, index: int | None) -> str | None:
    stated = text_of(header, "Units") or ("" if index is None else mapped_units(header, index))
    if stated.upper() == "GML":
        return f"SUV{text_of(header, 'SUVType').lower() or 'bw'}"
    return _UNITS.get(stated.upper(), stated or None)


def _mapping_factor(header: Dataset, index: int | None) -> float:
    """Enhanced PET has no Units. It maps stored values to its unit by a slope of its own."""
    slope = as_length(frame_value(header, index, "RealWorldValueMappingSequence", "RealWorldValueSlope"))
    if text_of(header, "Units") or not slope:
        return 1.0
    return slope / (as_length(frame_value(header, index, "PixelValueTransformationSequence", "RescaleSlope")) or 1)


def _suv_factor(header: Dataset, units: str, start: datetime | None) -> float:
    if units == SUV:
        return 1.0
    if units == _ACTIVITY:
        return _grams(header) / _decayed_dose(header, start)
    if units == "counts" and _vendor(header) == "PHILIPS":
        if factor := as_length(as_text(value_of(header, _PHILIPS_SUV_FACTOR))):
            return factor
        if factor := as_length(as_text(value_of(header, _PHILIPS_ACTIVITY_FACTOR))):
            return factor * _grams(header) / _decayed_dose(header, start)
    raise _NoSuvError("they cannot be turned into activity")


def _grams(header: Dataset) -> float:
    weight = _required(header, "PatientWeight")
    return weight if weight >= _MOST_KG else 1000 * weight


def _decayed_dose(header: Dataset, start: datetime | None) -> float:
    """In Bq, at the moment that the slice's values refer to."""
    drug = _drug(header)
    dose = _required(drug, "RadionuclideTotalDose")
    dose *= 1e6 if dose < _LEAST_BQ else 1
    correction = text_of(header, "DecayCorrection").upper()
    if correction == "ADMIN":
        return dose
    half_life = _required(drug, "RadionuclideHalfLife")
    if correction == "START":
        moment = start
    elif correction == "NONE":
        moment = _mean_count_moment(header, half_life)
    elif text_of(header, "DecayCorrected") == "YES":
        moment = _moment(text_of(header, "DecayCorrectionDateTime"))
    else:
        raise _NoSuvError("it has no DecayCorrection")
    if moment is None:
        raise _NoSuvError("the time of the scan is missing")
    return dose * 2 ** (-_seconds_since_injection(drug, moment, half_life) / half_life)


def _scan_start(slices: Sequence[Slice]) -> datetime | None:
    """The series' time, unless that is after the acquisition, as in a series that was processed later."""
    timed = [(moment, header) for header, _ in slices if (moment := _dated(header, "Acquisition"))]
    acquired, header = min(timed, key=lambda pair: pair[0], default=(None, slices[0][0]))
    series = _dated(header, "Series")
    if acquired is None or (series and series <= acquired + timedelta(seconds=1)):
        return series
    private = _PRIVATE_SCAN_START.get(_vendor(header))
    if private and (moment := _moment(as_text(value_of(header, private)))):
        return moment
    offset = timedelta(milliseconds=as_length(value_of(header, "FrameReferenceTime")))
    half_life = as_length(value_of(_drug(header), "RadionuclideHalfLife"))
    # GE counts the offset to the start of the frame, and others to its mean count rate.
    reference = acquired if _vendor(header) == "GE" else half_life and _mean_count_moment(header, half_life)
    return reference - offset if reference and offset else acquired


def _mean_count_moment(header: Dataset, half_life: float) -> datetime | None:
    """When the activity was at its mean over the frame."""
    acquired, rate = _dated(header, "Acquisition"), math.log(2) / half_life
    decay = rate * as_length(value_of(header, "ActualFrameDuration")) / 1000
    if acquired is None or not decay:
        return None
    return acquired + timedelta(seconds=math.log(decay / -math.expm1(-decay)) / rate)


def _seconds_since_injection(drug: Dataset, moment: datetime, half_life: float) -> float:
    """A dynamic scan may start shortly before its injection."""
    injected = _moment(text_of(drug, "RadiopharmaceuticalStartDateTime"))
    if injected and -_HOUR <= (moment - injected).total_seconds() <= _MOST_HALF_LIVES * half_life:
        return (moment - injected).total_seconds()
    # Anonymisers shift the dates of a scan, and overlook that of its injection.
    injected = _moment(f"{moment:%Y%m%d}{text_of(drug, 'RadiopharmaceuticalStartTime')}") or injected
    if injected is None:
        raise _NoSuvError("it has no RadiopharmaceuticalStartTime")
    seconds = ((moment - injected).total_seconds() + _HOUR) % _DAY - _HOUR
    if half_life > _LONGEST_SAME_DAY_HALF_LIFE or abs(seconds) > _MOST_HALF_LIVES * half_life:
        raise _NoSuvError("its RadiopharmaceuticalStartDateTime is missing or does not fit the time of the scan")
    return seconds


def _drug(header: Dataset) -> Dataset:
    return (header.get("RadiopharmaceuticalInformationSequence") or [Dataset()])[0]


def _required(header: Dataset, keyword: str) -> float:
    if number := as_length(value_of(header, keyword)):
        return number
    raise _NoSuvError(f"it has no {keyword}")


def _dated(header: Dataset, prefix: str) -> datetime | None:
    date = text_of(header, f"{prefix}Date") or text_of(header, "SeriesDate") or text_of(header, "StudyDate")
    return _moment(date + text_of(header, f"{prefix}Time"))


def _moment(text: str) -> datetime | None:
    """A DICOM date with at least hours and minutes, as local time."""
    text = text.replace(":", "")
    with contextlib.suppress(ValueError):
        if text[:12].isdecimal() and len(text) >= 12 and (parsed := DT(text)):
            return datetime.combine(parsed.date(), parsed.time())
    return None


def _vendor(header: Dataset) -> str:
    maker = text_of(header, "Manufacturer").upper()
    return next((name for name in ("GE", "SIEMENS", "PHILIPS") if maker.startswith(name)), "")
