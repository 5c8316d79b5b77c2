import shutil
import subprocess
import zipfile

import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom import uid
from support import edit, rows, slicewise, tool, voxels, write_study

from slicewise_data.core import limits
from slicewise_data.datasets import phantom

SHAPE = (20, 16, 12)


@pytest.fixture
def study(tmp_path):
    write_study(tmp_path / "in", 1, SHAPE)
    return tmp_path / "in"


def convert(source, *options):
    output = source.parent / "out"
    shutil.rmtree(output, ignore_errors=True)
    assert "Traceback" not in slicewise("convert", source, "--output_dir", output, *options).err
    return rows(output), sorted(output.glob("*/image.nii.gz"))


def assert_is_the_phantom(path):
    image = phantom.abdomen(1, SHAPE)[0]
    assert np.array_equal(voxels(path), image.voxels[0])
    assert np.allclose(nib.load(path).affine, image.affine, atol=1e-3)


def add_copy(study, change):
    shutil.copytree(study, second := study.parent / "second")
    edit(
        second,
        lambda dataset, number: (setattr(dataset, "SOPInstanceUID", uid.generate_uid()), change(dataset, number)),
    )
    second.rename(study / "second")


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEG2000Lossless, uid.DeflatedExplicitVRLittleEndian])
def test_transfer_syntaxes(study, syntax):
    def encode(dataset, _):
        if syntax.is_compressed:
            pixels = (dataset.pixel_array + 2000).astype(np.uint16)
            dataset.PixelRepresentation, dataset.RescaleIntercept = 0, -2000
            dataset.PixelData = pixels.tobytes()
            dataset.compress(syntax, generate_instance_uid=False)
        dataset.file_meta.TransferSyntaxUID = syntax

    shutil.rmtree(study)
    write_study(study, 1, (64, 64, 3))
    edit(study, encode)
    assert np.array_equal(voxels(convert(study)[1][0]), phantom.abdomen(1, (64, 64, 3))[0].voxels[0])


@pytest.mark.parametrize("encoder", ["dcmcjpls", "dcmcjpeg"])
def test_jpeg_ls_and_lossless_jpeg_from_dcmtk(tmp_path, encoder):
    write_study(study := tmp_path / "in", 1, (64, 64, 3))
    for path in study.iterdir():
        subprocess.run([tool(encoder), path, path], check=True)
        assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
    assert np.array_equal(voxels(convert(study)[1][0]), phantom.abdomen(1, (64, 64, 3))[0].voxels[0])


def test_damaged_lossless_jpeg_fails_only_its_series(public_data, study):
    shutil.copytree(public_data / "dicom_cases" / "mr_jpeg_lossless", study / "jpeg", copy_function=shutil.copyfile)
    victim = sorted((study / "jpeg").glob("*.dcm"))[1]
    content = bytearray(victim.read_bytes())
    start = content.rindex(b"\xff\xd8\xff")
    content[start + 4 : start + 60] = bytes(range(56))
    victim.write_bytes(content)
    table, _ = convert(study)
    assert sorted(row["status"] for row in table) == ["done", "failed"]


def test_series_is_found_by_content_in_a_zip_among_other_files(study):
    with zipfile.ZipFile(archive := study.parent / "export.bin", "w", zipfile.ZIP_DEFLATED) as file:
        for number, path in enumerate(sorted(study.iterdir(), reverse=True)):
            file.write(path, f"../a/b{number % 2}/{number}")
        file.writestr("README.txt", "hello")
        file.writestr("__MACOSX/._0.dcm", "junk")
    table, (image,) = convert(archive)
    assert [row["status"] for row in table] == ["done"]
    assert_is_the_phantom(image)


def test_zip_that_expands_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ZIP_RATIO_APPLIES_FROM_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("zeros", bytes(2**23))
    ((row,), _) = convert(tmp_path / "big.zip")
    assert row["status"] == "failed" and "above the limit of 200" in row["reason"]


def test_too_many_voxels_are_refused_from_the_headers(study):
    edit(study, lambda dataset, _: dataset.update({"Rows": 30000, "Columns": 30000}))
    ((row,), _) = convert(study)
    assert row["status"] == "failed" and "above the limit" in row["reason"]


def test_large_gap_fails_with_its_size(study):
    for number in (4, 5, 6):
        (study / f"{number:04d}.dcm").unlink()
    ((row,), images) = convert(study)
    step = phantom.abdomen(1, SHAPE)[0].spacing[2]
    assert (row["status"], images) == ("failed", []) and f"gap of {4 * step:.1f} mm" in row["reason"]


@pytest.mark.parametrize("kept_bytes", [0, 140, 420, 700, -30])
def test_file_cut_anywhere_is_named(study, kept_bytes):
    victim = study / "0005.dcm"
    victim.write_bytes(victim.read_bytes()[:kept_bytes])
    table, _ = convert(study)
    assert any(row["status"] == "failed" and "0005.dcm" in row["reason"] for row in table)


def test_sound_copy_makes_up_for_a_cut_one(study):
    (study / "copy").write_bytes((study / "0005.dcm").read_bytes()[:-30])
    assert_is_the_phantom(convert(study)[1][0])


def test_volumes_that_no_tag_separates_are_never_stacked(study):
    add_copy(study, lambda *_: None)
    ((row,), images) = convert(study)
    assert (row["status"], images) == ("failed", []) and "share a position" in row["reason"]


def test_cine_frames_are_split_by_their_order_in_time(study):
    edit(study, lambda dataset, number: setattr(dataset, "TriggerTime", number))
    add_copy(study, lambda dataset, number: dataset.update({"TriggerTime": 400 + number, "RescaleIntercept": 7}))
    _, (early, late) = convert(study)
    assert_is_the_phantom(early)
    assert np.array_equal(voxels(late), voxels(early) + 7)


def test_two_phases_half_a_slice_apart_are_not_interleaved(study):
    def second_phase(dataset, _):
        dataset.AcquisitionNumber = 2
        dataset.ImagePositionPatient[2] = round(dataset.ImagePositionPatient[2] + dataset.SliceThickness / 2, 4)

    edit(study, lambda dataset, _: setattr(dataset, "AcquisitionNumber", 1))
    add_copy(study, second_phase)
    assert [voxels(image).shape for image in convert(study)[1]] == [SHAPE, SHAPE]


def test_two_patients_with_one_series_uid_do_not_share_results(study):
    add_copy(study, lambda dataset, _: setattr(dataset, "PatientID", "other"))
    assert len(convert(study)[1]) == 2


def test_padding_becomes_air(study):
    def pad(dataset, _):
        pixels = dataset.pixel_array.copy()
        pixels[0] = -3000
        dataset.PixelData = pixels.tobytes()
        dataset.add_new("PixelPaddingValue", "SS", -3000)

    edit(study, pad)
    assert (voxels(convert(study)[1][0])[:, 0] == -1000).all()


def test_filters_choose_series(study):
    other = write_study(study / "other", 2, SHAPE, SeriesDescription="Portal VENOUS 2mm")
    for options in (("--series_description", "arterial,venous"), ("--series_uid", other)):
        assert [row["input"] for row in convert(study, *options)[0]] == [other]
    slicewise("convert", study, "--output_dir", study.parent / "none", "--series_uid", "1.2").refused(
        "no scan", status=1
    )


@pytest.mark.parametrize("kind", ["png", "npy"])
def test_windowed_slices_are_exported_in_the_radiological_view(study, kind):
    from PIL import Image

    _, (image,) = convert(study, "--slices", kind)
    path = image.parent / "images" / f"0003.{kind}"
    pixels = np.load(path) if kind == "npy" else np.asarray(Image.open(path)) / 255
    stored = pydicom.dcmread(study / "0003.dcm").pixel_array
    assert pixels == pytest.approx((stored.clip(-200, 200) + 200) / 400, abs=0.003)
