"""Every result says how far to trust it, and a scan of another kind gets no mask."""

import json
import shutil

import numpy as np
import pytest
from scipy import ndimage
from support import dice, rows, save_nifti, slicewise, voxels

import slicewise as api
from slicewise_data.datasets import phantom


def head(seed=3):
    """Another part of the body: a ball of soft tissue in a shell of bone, with a spot as bright as a kidney."""
    image = phantom.abdomen(seed)[0]
    radius = np.linalg.norm((np.indices(image.shape).T - np.array(image.shape) / 2) * image.spacing, axis=-1).T
    hounsfield = np.select([radius < 25, radius < 70, radius < 80], [175, 35, 900], -1000)
    return api.Volume(hounsfield + np.random.default_rng(seed).normal(0, 10, image.shape), image.affine)


def spoilt_copies():
    image = phantom.abdomen(20)[0]
    values, random = image.voxels[0].astype(np.float32), np.random.default_rng(0)
    padded = values + 1024
    padded[:4] = -2000
    arrays = {
        "offset": (values + 1024, "Hounsfield"),
        "offset_padded": (padded, "near 1,000"),
        "eight_bits": (np.rint(((values + 160) / 400).clip(0, 1) * 255), "Hounsfield"),
        "standardised": ((values - values.mean()) / values.std(), "Hounsfield"),
        "material": (np.where(values > -200, (values - 30) / 3, 0), "Hounsfield"),
        "noise": (random.normal(0, 400, values.shape), "noise"),
        "constant": (np.full(values.shape, -40.0), "one value"),
    }
    copies = {name: (api.Volume(array, image.affine), words) for name, (array, words) in arrays.items()}
    copies["metres"] = api.Volume(values, np.diag([1e-3, 1e-3, 1e-3, 1]) @ image.affine), "not in millimetres"
    copies["head"] = head(), "unlike the training scans"
    return copies


@pytest.fixture(scope="module", params=["format 3", "format 2"])
def bundle(request, model, tmp_path_factory):
    if request.param == "format 3":
        return model
    old = shutil.copytree(model, tmp_path_factory.mktemp("old") / "model")
    plan = json.loads((old / "configs/plan.json").read_text())
    kept = {key: value for key, value in plan.items() if key not in ("layers", "traits", "experience")}
    (old / "configs/plan.json").write_text(json.dumps(kept | {"format_version": 2}))
    return old


def test_spoilt_and_foreign_scans_are_skipped_with_their_reason_unless_every_scan_is_asked_for(bundle, tmp_path):
    copies = spoilt_copies() | {"sound": (phantom.abdomen(20)[0], "")}
    for name, (volume, _) in copies.items():
        save_nifti(volume.voxels[0].astype(np.float32), volume.affine, tmp_path / f"in/{name}.nii")
    slicewise("segment", bundle, tmp_path / "in", "--output_dir", tmp_path / "out").succeeded()
    for row in rows(tmp_path / "out"):
        name = row["input"].removesuffix(".nii")
        assert row["status"] == ("done" if name == "sound" else "skipped") and copies[name][1] in row["reason"], row
    assert [path.name for path in tmp_path.glob("out/*.nii.gz")] == ["sound.nii.gz"]

    slicewise("segment", bundle, tmp_path / "in", "--output_dir", tmp_path / "out", "--min_confidence", 0).succeeded()
    confidence = {row["input"]: float(row["confidence"]) for row in rows(tmp_path / "out")}
    assert confidence.pop("sound.nii") > 0.7 and set(confidence.values()) == {0}
    assert len(list(tmp_path.glob("out/*.nii.gz"))) == len(copies)


def test_confidence_is_the_dice_to_expect_and_falls_with_it(model):
    loaded, expected, real = api.load(model, min_confidence=0), [], []
    for seed, blur in ((22, 0), (23, 0), (24, 0), (22, 3)):
        image, labels = phantom.abdomen(seed)
        mask = loaded.segment(api.Volume(ndimage.gaussian_filter(image.voxels[0], blur), image.affine))
        expected.append(mask.confidence)
        real.append(np.mean([dice(mask[name], labels[name]) for name in labels.names.values()]))
        assert mask.confidence == pytest.approx(np.mean(list(mask.confidences.values())), abs=1e-3)
    assert expected[:3] == pytest.approx(real[:3], abs=0.05)
    assert real[3] < real[0] - 0.05 and expected[3] < expected[0] - 0.05


def test_a_limit_of_the_users_own_is_kept(model):
    with pytest.raises(api.SlicewiseError, match=r"confidence of only 0\.\d\d, below 0.99"):
        api.load(model, min_confidence=0.99).segment(phantom.abdomen(20)[0])


def test_scans_of_less_or_more_of_the_body_are_done_and_nothing_is_invented(bundle):
    loaded, (image, labels) = api.load(bundle), phantom.abdomen(20)
    top = max(labels.boxes[labels.value_of(side)][2].stop for side in ("left_kidney", "right_kidney"))
    upper = loaded.segment(api.Volume(image.voxels[..., top:], image.affine))
    assert dice(upper["liver"], labels["liver"][..., top:]) > 0.8 and not upper["left_kidney"].any()
    assert upper.confidences["left_kidney"] is None and upper.confidences["liver"] > 0.7

    longer = loaded.segment(api.Volume(np.pad(image.voxels[0], ((0, 0), (0, 0), (60, 0)), "edge"), image.affine))
    assert dice(longer["liver"][..., 60:], labels["liver"]) > 0.8 and longer.confidence > 0.7


def test_an_organ_that_should_be_there_and_is_missed_has_a_low_confidence(bundle):
    liver, spleen, *kidneys = phantom.ORGANS
    # As dark as what surrounds it.
    image = phantom.abdomen(20, organs=[liver, spleen, kidneys[0], (*kidneys[1][:3], 30)])[0]
    confidences = api.load(bundle).segment(image).confidences
    assert confidences["left_kidney"] < 0.2 and confidences["right_kidney"] > 0.7


def test_a_lesion_model_passes_a_healthy_scan_but_not_another_body_part(tmp_path):
    for seed in range(5):
        lesion = ("tumour", (40 * seed - 80, 20, 0), (22, 22, 26), 300)
        phantom.write_case(tmp_path / "data", "", str(seed), *phantom.abdomen(seed, (40, 40, 14), [lesion]))
    options = ["--steps", 40, "--plan", "patch_size=[32,32]"]
    slicewise(
        "train", "s_mlp", "--dataset_dir", tmp_path / "data", "--output_dir", tmp_path / "m", *options
    ).succeeded()
    for name, volume in (("healthy", phantom.abdomen(9, (40, 40, 14), [])[0]), ("head", head())):
        save_nifti(volume.voxels[0].astype(np.float32), volume.affine, tmp_path / f"in/{name}.nii")
    slicewise("segment", tmp_path / "m", tmp_path / "in", "--output_dir", tmp_path / "out").succeeded()
    assert {row["input"]: row["status"] for row in rows(tmp_path / "out")} == {
        "head.nii": "skipped",
        "healthy.nii": "done",
    }
    assert not voxels(tmp_path / "out/healthy.nii.gz").any()
