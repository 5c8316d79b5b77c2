"""Our MONAI transforms in someone else's pipeline, with no slicewise model."""

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as stock
from monai.data import DataLoader, Dataset, MetaTensor
from support import reoriented, save_nifti, values_at

from slicewise import SlicewiseError
from slicewise.transforms.dictionary import FinishLabelsd, LoadVolumed, ToModelGridd, ToSlicesd, Windowd

AFFINE = np.array([[1.0, 0, 0, -9], [0, 1.5, 0, 4], [0, 0, 2, 30], [0, 0, 0, 1]])


@pytest.fixture
def scan(tmp_path):
    """Its values rise evenly with each RAS coordinate, so any interpolated voxel tells where it lies."""
    points = nib.affines.apply_affine(AFFINE, np.indices((20, 16, 12)).transpose(1, 2, 3, 0))
    ramp = (points @ [1, 2, 4] - 200).astype(np.float32)
    return save_nifti(*reoriented(ramp, AFFINE, [2, 0, 1], [True, True, False]), tmp_path / "ramp.nii.gz")


def points_of(shape, affine):
    return nib.affines.apply_affine(np.asarray(affine), np.indices(shape).reshape(3, -1).T)


def test_windows_equal_monais_own_scaling(scan):
    image = stock.LoadImage(ensure_channel_first=True)(scan)
    found = Windowd("image", ["brain", [-50, 20]], (-1, 1))({"image": image})["image"]
    for channel, window in zip(found, [(0, 80), (-50, 20)], strict=True):
        assert torch.allclose(channel, stock.ScaleIntensityRange(*window, -1, 1, clip=True)(image)[0], atol=1e-6)
    assert torch.equal(found.affine, image.affine)
    assert Windowd("image", "lung")({"image": np.array([[-1350, -600, 900]])})["image"].tolist() == [[0, 0.5, 1]]


@pytest.mark.parametrize(("plane", "axis"), [("axial", 2), ("coronal", 1), ("sagittal", 0)])
def test_slices_lie_in_the_patients_plane_and_can_be_put_back(plane, axis, scan):
    slicing = ToSlicesd("image", plane, neighbours=1)
    image = stock.LoadImage(ensure_channel_first=True)(scan)
    slices = slicing({"image": image})["image"]
    middle = slices.numpy()[:, 1]
    assert slices.affine[axis, 0] == AFFINE[axis, axis]
    assert np.array_equal(middle.ravel(), values_at(nib.load(scan), points_of(middle.shape, slices.affine)))
    assert np.array_equal(slices.numpy()[4], middle[3:6])
    back = slicing.inverse({"image": slices})["image"]
    assert torch.allclose(back[1], image[0], atol=1e-3) and torch.equal(back.affine, image.affine)


def test_the_grid_has_a_true_affine_and_collates(scan):
    pipeline = stock.Compose([LoadVolumed("image"), ToModelGridd("image", spacing=[1.7, 1.3, 0.8], window=[-200, 200])])
    batch = next(iter(DataLoader(Dataset([{"image": scan}] * 2, pipeline), batch_size=2)))["image"]
    image = batch[1]
    expected = (points_of(image.shape[1:], image.affine) @ [1, 2, 4] - 200).reshape(image.shape[1:])
    assert image.shape == (1, 14, 18, 25) and np.abs(100 * image.numpy()[0] - expected)[1:-1, 1:-1, 1:-1].max() < 0.1


def test_scores_on_any_grid_become_labels_on_the_scans(scan):
    moves = [LoadVolumed("image"), stock.Rotated("image", [0.2, 0, 0.1], keep_size=False), stock.Flipd("image", 1)]
    data = stock.Compose(moves)({"image": scan})
    pred = FinishLabelsd("pred")(data | {"pred": torch.cat([-data["image"], data["image"]]) / 50})["pred"]
    source = nib.load(scan)
    wrong = (pred.numpy()[0] != (source.get_fdata() > 0)) & (np.abs(source.get_fdata()) > 1)
    assert np.allclose(pred.affine, source.affine) and not wrong[1:-1, 1:-1, 1:-1].any()


def test_a_metatensor_is_taken_and_a_bare_array_refused():
    image = MetaTensor(torch.zeros(1, 8, 9, 10), affine=torch.tensor(AFFINE))
    pipeline = stock.Compose([LoadVolumed("image"), ToModelGridd("image", window="bone")])
    assert pipeline({"image": image})["image"].shape == (1, 10, 9, 8)
    with pytest.raises(SlicewiseError, match="MetaTensor"):
        LoadVolumed("image")({"image": np.zeros((8, 9, 10))})
