"""Series as anonymisers leave them give a volume, and a valid SEG and RTSTRUCT."""

import numpy as np
import pydicom
import pytest
from dicom.builders import SHAPE, block, converted, dataset, only_series, save, slices, validator_errors
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import generate_uid
from support import rows, voxels

from slicewise_data.core.structures import Structures
from slicewise_data.dicom.annotations import read_labels
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.rtstruct_writer import write_rtstruct
from slicewise_data.dicom.seg_writer import write_seg

COPIED_OR_OPTIONAL = """
    PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber StudyDescription
    ReferringPhysicianName PositionReferenceIndicator IssuerOfPatientID PatientIdentityRemoved DeidentificationMethod
    LossyImageCompressionRatio LossyImageCompressionMethod SliceThickness SeriesNumber InstanceNumber AcquisitionTime
    PatientWeight KVP
""".split()  # noqa: SIM905
UIDS = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID"]


def spoil(image, keyword, content):
    content += b" " * (len(content) % 2)
    vr = pydicom.datadict.dictionary_VR(keyword)
    image[keyword] = RawDataElement(Tag(keyword), vr, len(content), content, 0, False, True)


def edited(folder, change):
    """Spoilt after reading, as pydicom then writes the bytes without a look at them."""
    for number, path in enumerate(sorted(save(folder, *slices(LossyImageCompression="01")).iterdir())):
        image = pydicom.dcmread(path)
        change(image, number)
        image.save_as(path)
    return folder


def valid_results(folder):
    series = only_series(folder)
    labels = Structures(block(range(3, 7)).T.astype(np.uint8), series.read().affine, {1: "liver"})
    results = []
    for write in (write_seg, write_rtstruct):
        write(DerivedMask(series, labels, Producer("1", "test")), path := folder / "result.dcm")
        assert validator_errors(path) == []
        assert np.array_equal(read_labels(only_series(folder))["liver"], labels["liver"])
        results.append(pydicom.dcmread(path))
        path.unlink()
    return results


@pytest.mark.parametrize(
    "content", [b"7f7f1423-825f-3a05-8881-3c16401f32c6", b"", b"a^b^c^d^e^f=\\\x01\xff" * 9, b"20230230", b"-1"]
)
def test_invalid_values_cost_no_result(tmp_path, content):
    def change(image, _):
        for keyword in COPIED_OR_OPTIONAL:
            spoil(image, keyword, content)
        image.DeidentificationMethodCodeSequence = [dataset(CodeValue="113100")]

    assert [result.StudyDate for result in valid_results(edited(tmp_path, change))] == ["", ""]


@pytest.mark.parametrize("keyword", ["RescaleSlope", "RescaleIntercept", "PixelSpacing", "ImagePositionPatient"])
def test_invalid_values_that_the_volume_needs_are_refused(tmp_path, keyword):
    status, (row,), _ = converted(edited(tmp_path / "in", lambda image, _: spoil(image, keyword, b"c0ffee")))
    assert status == 1 and "000.dcm" in row["reason"]


def test_valid_and_old_fashioned_values_are_kept(tmp_path):
    def change(image, _):
        image.update({"PatientName": "Yamada^Tarou=山田^太郎", "PatientSex": "M"})
        spoil(image, "StudyDate", b"1999.12.31")
        spoil(image, "StudyTime", b"23:59:01")

    for result in valid_results(edited(tmp_path, change)):
        copied = (result.PatientName, result.PatientID, result.PatientSex, result.StudyDate, result.StudyTime)
        assert copied == ("Yamada^Tarou=山田^太郎", "ID7", "M", "19991231", "235901")


@pytest.mark.parametrize("keywords", [*([keyword] for keyword in UIDS), [*UIDS, "SOPClassUID"]], ids="+".join)
@pytest.mark.parametrize("content", [b"", b"a-hash-c0ffee"])
def test_emptied_and_invalid_uids(tmp_path, keywords, content):
    folder = edited(tmp_path / "in", lambda image, _: [spoil(image, keyword, content) for keyword in keywords])
    valid_results(folder)
    status, (row,), output = converted(folder)
    assert status == 0 and keywords[0] in row["reason"]
    assert voxels(output / row["output"] / "image.nii.gz").shape == SHAPE[::-1]


@pytest.mark.parametrize("keywords", [["FrameOfReferenceUID"], UIDS], ids="+".join)
def test_uids_that_differ_in_every_slice(tmp_path, keywords):
    folder = edited(tmp_path / "in", lambda image, _: image.update({keyword: generate_uid() for keyword in keywords}))
    valid_results(folder)
    status, (row,), _ = converted(folder)
    assert (status, row["shape"]) == (0, "26 x 24 x 14") and "differ in FrameOfReferenceUID" in row["reason"]


def test_slices_in_their_own_frames_that_do_not_line_up_are_no_volume(tmp_path):
    def change(image, number):
        image.FrameOfReferenceUID, image.ImagePositionPatient[0] = generate_uid(), 9 * (number % 3)

    (row,) = rows(converted(edited(tmp_path / "in", change))[2])
    assert row["status"] == "skipped" and "FrameOfReferenceUID" in row["reason"]


def test_two_real_frames_of_reference_stay_two_volumes(tmp_path):
    first = slices(range(0, 10, 2))
    second = slices(range(10, 20, 2), SeriesInstanceUID=first[0].SeriesInstanceUID)
    for image in second:
        image.StudyInstanceUID = first[0].StudyInstanceUID
    assert [row["shape"] for row in converted(save(tmp_path / "in", *first, *second))[1]] == ["26 x 24 x 5"] * 2


def test_series_without_uids_are_told_apart_by_folder_and_never_mixed(tmp_path):
    emptied = dict.fromkeys(UIDS, "")
    save(tmp_path / "in" / "a", *slices(fill=1, **emptied))
    save(tmp_path / "in" / "b", *slices(fill=2, **emptied))
    assert [row["status"] for row in converted(tmp_path / "in")[1]] == ["done", "done"]
    save(tmp_path / "in" / "b", *slices(fill=3, **emptied))
    (failed,) = (row for row in converted(tmp_path / "in")[1] if row["status"] == "failed")
    assert "no SeriesInstanceUID" in failed["reason"]
