"""RTSTRUCT as planning systems need it: smooth contours, few points, short names."""

import subprocess

import numpy as np
import pydicom
import pytest
from dicom.builders import block, only_series, save, slices, validator_errors
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support import dice, tool, voxels

from slicewise_data.core.structures import Structures, Traits
from slicewise_data.dicom.annotations import read_labels
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.rtstruct_writer import write_rtstruct
from slicewise_data.formats.nifti import write_array


def written(folder, series, masks, traits=None):
    pairs = [(name, mask.T) for name, mask in masks.items()]
    labels = Structures.from_masks(pairs, series.placement.shape[::-1], series.placement.affine, traits or {})
    write_rtstruct(DerivedMask(series, labels, Producer("1", "test")), folder / "rtstruct.dcm")
    return pydicom.dcmread(folder / "rtstruct.dcm")


def rings(dataset):
    contours = dataset.ROIContourSequence[0].ContourSequence
    return [np.reshape(contour.ContourData, (-1, 3)) @ [1, 1j, 0] for contour in contours]


def test_a_disc_is_round_and_has_the_area_of_its_pixels(tmp_path):
    radii, centre = [0.6, 4, 12, 50], 60.3 + 59.6j
    series = only_series(save(tmp_path / "ct", *slices(range(4), matrix=(120, 120))))
    rows, columns = np.mgrid[:120, :120]
    discs = np.array([abs(columns + 1j * rows - centre) < radius for radius in radii])
    for ring, radius, disc in zip(rings(written(tmp_path, series, {"disc": discs})), radii, discs, strict=True):
        steps = np.roll(ring, -1) - ring
        assert abs((ring.conj() * steps).imag.sum()) / 2 == pytest.approx(disc.sum(), rel=0.01)
        if radius > 1:
            # A staircase is 27% longer than its circle, and turns by 90 degrees.
            assert abs(steps).sum() == pytest.approx(2 * np.pi * radius, rel=0.03)
            assert np.degrees(abs(np.angle(np.roll(steps, -1) / steps))).max() < 40
            assert abs(abs(ring - centre) - radius).max() < 0.4


@pytest.mark.parametrize("angles", [(0, 0, 0), (20, -15, 30)])
def test_plastimatch_gets_ragged_and_thin_structures_back(tmp_path, angles):
    turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    series = only_series(save(tmp_path / "ct", *slices(range(0, 6, 2), turn, (90, 100), PixelSpacing=[0.7, 0.9])))
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, 90, 100)), (0, 2, 2))
    masks = {"sponge": noise > -0.1, "threads": abs(noise) < 0.025, "specks": noise > 0.3}
    contours = [one for roi in written(tmp_path, series, masks).ROIContourSequence for one in roi.ContourSequence]
    assert all(3 <= contour.NumberOfContourPoints <= 1000 for contour in contours)
    write_array(np.zeros((100, 90, 3), np.int16), series.placement.affine, tmp_path / "grid.nii.gz")
    options = [
        "--input",
        "rtstruct.dcm",
        "--fixed",
        "grid.nii.gz",
        "--prefix-format",
        "nii.gz",
        "--output-prefix",
        "m/",
    ]
    subprocess.run([tool("plastimatch"), "convert", *options], check=True, cwd=tmp_path)
    for name, mask in masks.items():
        assert dice(voxels(tmp_path / f"m/{name}.nii.gz") > 0, mask.T) >= 0.99


def test_names_are_short_and_distinct_and_come_back_whole(tmp_path):
    short = {
        "liver": "liver~2",
        "Liver": "Liver",
        "right_adrenal_gland": "R_adrenal_gland",
        "AdrenalGlandLargeLeft": "AdrenGlandLargeL",
        "inferior_vena_cava": "inferi_vena_cava",
        "intervertebral_disc_L4_L5": "inter_disc_L4_L5",
        "Gefäß": "Gefäß",
        "Parotid_L_PRV_03mm": "Parotid_L_PRV_03mm",
    }
    series = only_series(save(tmp_path / "ct", *slices()))
    masks = {name: block([number]) for number, name in enumerate(short)}
    dataset = written(tmp_path, series, masks, {"Parotid_L_PRV_03mm": Traits(type="AVOIDANCE")})
    rois = {roi.ROIName: roi for roi in dataset.StructureSetROISequence}
    assert rois.keys() == set(short.values())
    assert dataset.SpecificCharacterSet == "ISO_IR 100" and validator_errors(tmp_path / "rtstruct.dcm") == []
    assert set(read_labels(only_series(tmp_path)).names.values()) == short.keys()

    rois["R_adrenal_gland"].ROIName = "Adrenal_L"
    dataset.save_as(tmp_path / "rtstruct.dcm")
    assert "Adrenal_L" in read_labels(only_series(tmp_path)).names.values()
