"""Measurements as a DICOM structured report (TID 1500) that refers to the segments of the SEG."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import SegmentationStorage

from slicewise_data.core.files import atomic_path
from slicewise_data.dicom.attributes import item
from slicewise_data.dicom.copied import UTF_8, fitted
from slicewise_data.dicom.derived import DerivedMask
from slicewise_data.dicom.seg_writer import coded_as, segment_values
from slicewise_data.dicom.uids import uid_from

_SERIES_NUMBER = 903
_DEVICE = hd.sr.CodedConcept("121007", "DCM", "Device")
_IMAGING_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
_VOLUME, _MILLILITRE = Code("118565006", "SCT", "Volume"), Code("ml", "UCUM", "milliliter")
_MEAN = Code("373098007", "SCT", "Mean")
_NO_UNITS, _ARBITRARY = Code("1", "UCUM", "no units"), Code("[arb'U]", "UCUM", "arbitrary unit")
# DICOM has no code for these two.
_CONFIDENCE = Code("confidence", "99SLICEWISE", "Expected Dice coefficient")
_INTENSITY = Code("intensity", "99SLICEWISE", "Image intensity")
_BY_UNITS = {
    "HU": (Code("112031", "DCM", "Attenuation Coefficient"), Code("[hnsf'U]", "UCUM", "Hounsfield unit")),
    "SUVbw": (Code("126401", "DCM", "SUVbw"), Code("g/ml{SUVbw}", "UCUM", "Standardized Uptake Value body weight")),
    "Bq/mL": (_INTENSITY, Code("Bq/ml", "UCUM", "Becquerels/milliliter")),
}
_MR_SIGNAL = Code("110852", "DCM", "MR signal intensity")


@dataclass(frozen=True)
class Mean:
    """A structure's mean in one channel. `channel` names it where there are several."""

    value: float
    units: str | None
    modality: str | None
    channel: str = ""


@dataclass(frozen=True)
class Figures:
    """What is reported of one structure."""

    volume_ml: float
    means: Sequence[Mean]
    confidence: float | None


def write_sr(mask: DerivedMask, figures: Mapping[int, Figures], path: Path) -> None:
    """One group of measurements for each segment that `write_seg` writes. `figures` are by the structures' values."""
    seg_series, seg_instance = mask.uids("SEG")
    values = segment_values(mask)
    groups = [_group(mask, seg_instance, number, value, figures[value]) for number, value in enumerate(values, start=1)]
    device = hd.sr.DeviceObserverIdentifyingAttributes(
        uid_from("device", mask.producer.model_id), name="slicewise", serial_number=fitted(mask.producer.model_id)
    )
    observer = hd.sr.ObservationContext(observer_device_context=hd.sr.ObserverContext(_DEVICE, device))
    context = mask.context()
    evidence = [
        _stand_in(context, seg_series, SegmentationStorage, seg_instance),
        *(_stand_in(context, mask.source_series_uid, *instance) for instance in mask.instances),
    ]
    series_uid = mask.producer.series_uid(mask.series, "SR")
    report = hd.sr.ComprehensiveSR(
        evidence=evidence,
        content=hd.sr.MeasurementReport(observer, _IMAGING_PROCEDURE, groups),
        series_instance_uid=series_uid,
        series_number=_SERIES_NUMBER,
        sop_instance_uid=uid_from(series_uid, seg_instance, [repr(figures[value]) for value in values]),
        instance_number=1,
        manufacturer="slicewise",
        software_versions=mask.producer.version,
        series_description="slicewise measurements (research use)",
        is_complete=True,
        specific_character_set=UTF_8,
    )
    report.CodingSchemeIdentificationSequence = [
        hd.coding_schemes.CodingSchemeIdentificationItem(_CONFIDENCE.scheme_designator, name="slicewise")
    ]
    with atomic_path(path) as partial:
        report.save_as(partial)


def _stand_in(context: Dataset, series_uid: str, sop_class: str, instance_uid: str) -> Dataset:
    """As much of an object as highdicom needs to refer to it."""
    dataset = item(SeriesInstanceUID=series_uid, SOPClassUID=sop_class, SOPInstanceUID=instance_uid)
    dataset.update(context)
    return dataset


def _group(
    mask: DerivedMask, seg_instance: str, number: int, value: int, figures: Figures
) -> hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    measurements = [hd.sr.Measurement(_VOLUME, figures.volume_ml, _MILLILITRE), *map(_mean, figures.means)]
    if figures.confidence is not None:
        measurements.append(hd.sr.Measurement(_CONFIDENCE, figures.confidence, _NO_UNITS))
    source = hd.sr.SourceSeriesForSegmentation(mask.source_series_uid)
    _, kind, side = coded_as(mask, value)
    return hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(uid_from(seg_instance, number), mask.names[value]),
        referenced_segment=hd.sr.ReferencedSegment(SegmentationStorage, seg_instance, number, source_series=source),
        finding_type=kind,
        finding_sites=[hd.sr.FindingSite(kind, laterality=side)] if side else None,
        measurements=measurements,
    )


def _mean(mean: Mean) -> hd.sr.Measurement:
    if mean.units in _BY_UNITS:
        name, unit = _BY_UNITS[mean.units]
    else:
        name = _MR_SIGNAL if mean.modality == "MR" else _INTENSITY
        # UCUM takes any other unit as a remark in braces.
        remark = re.sub(r"[^!-z]|\\", "_", mean.units or "")[:14]
        unit = Code(f"{{{remark}}}", "UCUM", fitted(mean.units)) if mean.units else _ARBITRARY
    # The standard's way to tell two measurements of one kind apart.
    label = fitted(mean.channel)
    channel = hd.sr.TrackingIdentifier(uid_from("channel", label), label) if label else None
    return hd.sr.Measurement(name, mean.value, unit, derivation=_MEAN, tracking_identifier=channel)
