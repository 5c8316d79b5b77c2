"""The mask must be in the right place, however the scan is stored and whatever the plan."""

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support import dice, reoriented, rows, save_nifti, slicewise, voxels

import slicewise as api
from slicewise.inference import segmenter
from slicewise.inference.sliding import likely_classes, probability_slices
from slicewise.plan.plan import Plan
from slicewise.transforms.resampling import resample_classes
from slicewise_data.core.errors import SlicewiseError
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.datasets import phantom

orders, flips = st.permutations([0, 1, 2]), st.tuples(*[st.booleans()] * 3)


@pytest.fixture(scope="module")
def loaded(model):
    return api.load(model)


@pytest.fixture(scope="module")
def upright(loaded):
    image = phantom.abdomen(7, (61, 50, 17))[0]
    return image, loaded.segment(image).voxels


@given(orders, flips)
def test_any_axis_order_or_flip_gives_the_same_mask_in_patient_space(loaded, upright, order, flipped):
    image, found = upright
    expected, _ = reoriented(found.copy(), image.affine, order, flipped)
    mask = loaded.segment(api.Volume(*reoriented(image.voxels[0], image.affine, order, flipped)))
    assert expected.any() and np.array_equal(mask.voxels, expected)


@given(orders, flips, st.tuples(*[st.sampled_from([0, 10, 45, -45, 90, 135])] * 3), st.booleans())
def test_turning_does_not_depend_on_storage_even_at_45_degrees(order, flipped, angles, thick):
    affine, array = np.eye(4), np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    affine[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * (1, 1.2, 6)
    stored, stored_affine = reoriented(array, affine, order, flipped)
    axes = AxisOrder.of(stored_affine, thick)
    assert np.array_equal(axes.turn(stored), AxisOrder.of(affine, thick).turn(array))
    assert np.array_equal(axes.turn_back(axes.turn(stored)), stored)


def thresholding(plan):
    """A stand-in network that calls bright pixels of the middle slice the structure."""

    def predict(tiles):
        bright = (tiles[:, plan.neighbours] + 2) / 4
        return np.stack([1 - bright, bright], axis=1)

    return predict


@given(
    st.tuples(*[st.integers(20, 75)] * 3),
    st.tuples(*[st.sampled_from([0.6, 1.0, 1.3, 2.0])] * 3),
    st.lists(st.sampled_from(["axial", "coronal", "sagittal"]), min_size=1, unique=True),
    st.integers(0, 2),
    st.sampled_from([None, 0.0]),
)
def test_tiling_and_resampling_shift_nothing(shape, spacing, planes, neighbours, threshold):
    fields = {"spacing": spacing, "planes": planes, "neighbours": neighbours, "body_threshold": threshold}
    plan = Plan(labels={1: "ball"}, modality="CT", channels=[{"window": (0, 1)}], patch_size=(32, 48), **fields)
    centre = np.multiply(shape, (0.4, 0.55, 0.45))
    ball = sum((grid - at) ** 2 for grid, at in zip(np.indices(shape), centre, strict=True)) < 64
    prepared = segmenter.prepare(api.Volume(ball.astype(np.float32), np.diag([-1, 1, 1, 1])), [plan], any_size=True)
    mask = segmenter.predict(prepared, [segmenter.Member(plan, thresholding(plan))]).classes[0] == 1
    assert dice(mask, ball) > 0.94
    assert np.argwhere(mask).mean(axis=0) == pytest.approx(np.argwhere(ball).mean(axis=0), abs=0.15)


def test_blended_tiles_give_back_each_voxels_own_value():
    plan = Plan(
        labels={1: "x"}, modality="MR", channels=[{}], patch_size=(32, 32), planes=["axial", "coronal", "sagittal"]
    )
    image = np.random.default_rng(0).uniform(-1, 2, (90, 41, 70, 1)).astype(np.float16)
    blended = np.stack([scores[1] for scores in probability_slices(image, plan, thresholding(plan))])
    assert np.allclose(blended, (image[..., 0].astype(float) + 2) / 4, atol=1e-4)


def test_way_back_equals_trilinear_interpolation_of_all_classes():
    torch.manual_seed(0)
    smooth = torch.nn.functional.interpolate(8 * torch.randn(1, 14, 3, 5, 5), (9, 20, 22), mode="trilinear").softmax(1)
    expected = torch.nn.functional.interpolate(smooth, (20, 67, 70), mode="trilinear")[0].argmax(0).numpy()
    target = np.zeros(expected.shape, np.uint8)
    resample_classes(([likely_classes(scores)] for scores in smooth[0].numpy().swapaxes(0, 1)), 9, [target])
    assert (target != expected).mean() < 1e-4


def test_mask_copies_its_inputs_geometry_but_no_text(model, tmp_path):
    image = phantom.abdomen(7)[0]
    nifti = nib.Nifti1Image(image.voxels[0][..., None], None)
    nifti.set_qform(np.diag([1e-3, 1e-3, 1e-3, 1]) @ image.affine, 1)
    nifti.header.set_xyzt_units("meter")
    nifti.header["descrip"] = b"a name"
    nib.save(nifti, tmp_path / "x.nii")
    slicewise("segment", model, tmp_path / "x.nii", "--output_dir", tmp_path / "out").succeeded()
    mask = nib.load(tmp_path / "out/x.nii.gz")
    assert np.array_equal(mask.affine, nib.load(tmp_path / "x.nii").affine) and mask.header["descrip"] == b""
    assert dice(voxels(tmp_path / "out/x.nii.gz") == 1, phantom.abdomen(7)[1].voxels == 1) > 0.85


def test_scans_that_would_get_a_wrong_mask_are_refused(loaded, tmp_path):
    image = phantom.abdomen(7)[0]
    with pytest.raises(SlicewiseError, match="Hounsfield"):
        loaded.segment(save_nifti(image.voxels[0] + 1200, image.affine, tmp_path / "offset.nii"))
    with pytest.raises(SlicewiseError, match="left cannot be told from right"):
        loaded.segment(save_nifti(image.voxels[0], None, tmp_path / "bare.nii"))
    with pytest.raises(SlicewiseError, match="2 channel"):
        loaded.segment(api.Volume(np.concatenate([image.voxels] * 2), image.affine))
    with pytest.raises(SlicewiseError, match="above the limit"):
        loaded.segment(api.Volume(image.voxels, np.diag([1000, 1000, 1000, 1]) @ image.affine))


def test_a_model_trained_on_crops_skips_a_whole_body(model, tmp_path):
    image = phantom.abdomen(7, (24, 24, 4))[0]
    save_nifti(image.voxels[0], np.diag([3.6, 3.6, 0.05, 1]) @ image.affine, tmp_path / "in/wide.nii")
    assert slicewise("segment", model, tmp_path / "in", "--output_dir", tmp_path / "out").status == 1
    assert "crop it" in rows(tmp_path / "out")[0]["reason"] and not list(tmp_path.glob("out/*.nii.gz"))
    slicewise("segment", model, tmp_path / "in", "--output_dir", tmp_path / "out", "--any_size")
    assert "unlike the training scans" in rows(tmp_path / "out")[0]["reason"]
    slicewise("segment", model, tmp_path / "in", "--output_dir", tmp_path / "out", "--min_confidence", 0).succeeded()
