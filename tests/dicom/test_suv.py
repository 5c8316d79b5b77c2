"""PET against QIBA's formula: SUV = activity * weight / (dose * 2 ** (-time / half-life))."""

import math

import numpy as np
import pytest
from dicom.builders import converted, dataset, enhanced, only_series, save, slices, square, structure_set
from pydicom import uid
from support import voxels

HALF_LIFE = 6586.2
# 5000 Bq/mL in 70 kg, at the injection of 350 MBq.
AT_INJECTION = 1.0
AFTER_AN_HOUR = 1.46064


def pet(drug=None, private=None, **tags):
    given = {"RadionuclideTotalDose": 350e6, "RadionuclideHalfLife": HALF_LIFE, "RadiopharmaceuticalStartTime": "0900"}
    shared = {"Units": "BQML", "CorrectedImage": ["DECY", "ATTN"], "DecayCorrection": "START", "PatientWeight": 70}
    shared |= {"SeriesDate": "20240301", "SeriesTime": "100000", "AcquisitionDate": "20240301"}
    shared |= {"AcquisitionTime": "100000", "RescaleSlope": 5, "RescaleIntercept": 0}
    images = slices(range(0, 6, 2), fill=1000)
    for image in images:
        image.update(shared | tags | {"Modality": "PT", "SOPClassUID": uid.PositronEmissionTomographyImageStorage})
        image.RadiopharmaceuticalInformationSequence = [dataset(**given | (drug or {}))]
        for tag, (kind, value) in (private or {}).items():
            image.add_new(tag, kind, value)
    return images


def read(folder, images):
    return only_series(save(folder, *images)).read()


def mean_count_seconds(duration):
    rate = math.log(2) / HALF_LIFE
    return math.log(rate * duration / (1 - math.exp(-rate * duration))) / rate


LATER = {"SeriesTime": "150000", "AcquisitionTime": "100500"}
PHILIPS = {"Units": "CNTS", "Manufacturer": "Philips Medical Systems"}
CASES = {
    "corrected to the start": ({}, AFTER_AN_HOUR),
    "a later bed position": ({"AcquisitionTime": "101200"}, AFTER_AN_HOUR),
    "corrected to the injection": ({"DecayCorrection": "ADMIN"}, AT_INJECTION),
    "not corrected for decay": (
        {"DecayCorrection": "NONE", "ActualFrameDuration": 600_000},
        2 ** ((3600 + mean_count_seconds(600)) / HALF_LIFE),
    ),
    "over midnight": (
        {"SeriesTime": "003000", "AcquisitionTime": "003000", "drug": {"RadiopharmaceuticalStartTime": "233000"}},
        AFTER_AN_HOUR,
    ),
    "dates shifted by an anonymiser": ({"drug": {"RadiopharmaceuticalStartDateTime": "20190707090000"}}, AFTER_AN_HOUR),
    "zirconium, two days on": (
        {"drug": {"RadiopharmaceuticalStartDateTime": "20240228100000+0100", "RadionuclideHalfLife": 282276}},
        2 ** (2 * 86400 / 282276),
    ),
    "in MBq and grams": ({"PatientWeight": 70000, "drug": {"RadionuclideTotalDose": 350}}, AFTER_AN_HOUR),
    "processed later by GE": (
        LATER | {"Manufacturer": "GE MEDICAL SYSTEMS", "private": {0x0009100D: ("DT", "20240301100000.00")}},
        AFTER_AN_HOUR,
    ),
    "processed later by others": (
        LATER | {"ActualFrameDuration": 180_000, "FrameReferenceTime": round(1000 * (300 + mean_count_seconds(180)))},
        AFTER_AN_HOUR,
    ),
    "Philips counts with a factor to SUV": (PHILIPS | {"private": {0x70531000: ("DS", "0.0004")}}, 2.0),
    "Philips counts with a factor to Bq/mL": (PHILIPS | {"private": {0x70531009: ("DS", "2")}}, 2 * AFTER_AN_HOUR),
    "already SUV": ({"Units": "GML", "RescaleSlope": 0.003}, 3.0),
}


@pytest.mark.parametrize(("tags", "expected"), CASES.values(), ids=CASES)
def test_pet_is_read_as_suv(tmp_path, tags, expected):
    volume = read(tmp_path, pet(**tags))
    assert (volume.units, volume.notes) == ("SUVbw", [])
    np.testing.assert_allclose(volume.voxels, expected, rtol=1e-4)


def test_enhanced_pet_is_read_as_suv(tmp_path):
    mapping = dataset(RealWorldValueSlope=5000.0, MeasurementUnitsCodeSequence=[dataset(CodeValue="Bq/ml")])
    image = enhanced([0, 2, 4], [{"RealWorldValueMappingSequence": [mapping]}])
    image.set_pixel_data(np.ones_like(image.pixel_array), "MONOCHROME2", 16)
    drug = dataset(RadionuclideTotalDose=350, RadionuclideHalfLife=HALF_LIFE)
    drug.RadiopharmaceuticalStartDateTime = "20240301090000"
    image.update({"Modality": "PT", "SOPClassUID": uid.EnhancedPETImageStorage, "PatientWeight": 70})
    image.update({"DecayCorrected": "YES", "DecayCorrectionDateTime": "20240301100000", "AttenuationCorrected": "YES"})
    image.RadiopharmaceuticalInformationSequence = [drug]
    np.testing.assert_allclose(read(tmp_path, [image]).voxels, AFTER_AN_HOUR, rtol=1e-4)


@pytest.mark.parametrize(
    ("tags", "units", "cause"),
    [
        ({"PatientWeight": None}, "Bq/mL", "PatientWeight"),
        ({"drug": {"RadionuclideTotalDose": 0}}, "Bq/mL", "RadionuclideTotalDose"),
        ({"drug": {"RadiopharmaceuticalStartTime": ""}}, "Bq/mL", "RadiopharmaceuticalStartTime"),
        ({"drug": {"RadionuclideHalfLife": 282276}}, "Bq/mL", "RadiopharmaceuticalStartDateTime"),
        ({"CorrectedImage": "DECY"}, "Bq/mL", "attenuation"),
        ({"Units": "CNTS"}, "counts", "activity"),
        ({"Units": "GML", "SUVType": "LBM"}, "SUVlbm", "activity"),
    ],
)
def test_nothing_is_assumed_where_the_header_lacks_something(tmp_path, tags, units, cause):
    volume = read(tmp_path, pet(**tags))
    assert volume.units == units
    assert cause in volume.notes[0]
    assert (volume.voxels == 5000).all()


def test_convert_writes_suv_with_each_slices_own_slope_and_states_the_unit(tmp_path):
    images = pet()
    images[1].RescaleSlope = 10
    status, (row,), output = converted(save(tmp_path / "in", *images, structure_set(images, {"node": [square(2)]})))
    assert (status, row["intensity_unit"]) == (0, "SUVbw")
    assert float(row["node_mean_intensity"]) == pytest.approx(2 * AFTER_AN_HOUR, rel=1e-4)
    written = voxels(output / row["output"] / "image.nii.gz")
    np.testing.assert_allclose(written[0, 0], AFTER_AN_HOUR * np.array([1, 2, 1]), rtol=1e-4)
