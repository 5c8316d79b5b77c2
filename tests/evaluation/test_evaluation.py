import shutil

import numpy as np
import pytest
import torch
from monai import metrics
from scipy import ndimage, stats
from support import reoriented, rows, save_nifti, slicewise, voxels
from training_support import write_small

from slicewise import load
from slicewise.commands.compare import advise
from slicewise.metrics.scores import bootstrap, score_structure
from slicewise_data.core.files import write_json
from slicewise_data.datasets import phantom


@pytest.mark.parametrize("shape", [(30, 24, 14), (40, 33, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_monai_on_anisotropic_voxels(shape, seed):
    random, spacing = np.random.default_rng(seed), np.array([0.7, 1.3, 4.0])
    field, noise = (ndimage.gaussian_filter(random.normal(size=shape), 2) for _ in range(2))
    probability = (1 / (1 + np.exp(-30 * (field + 0.6 * noise)))).astype(np.float32)
    truth, guess = field > 0, probability > 0.5
    ours = score_structure(truth, guess, spacing, 2.0, probabilities=zip(probability, truth, strict=True))

    pair = [torch.from_numpy(mask).squeeze(-1)[None, None] for mask in (guess, truth)]
    options = {"include_background": True, "spacing": spacing[: pair[0].ndim - 2].tolist()}
    confusion = metrics.get_confusion_matrix(*(mask.float() for mask in pair))
    theirs = {
        "dice": metrics.compute_dice(*pair),
        "iou": metrics.compute_iou(*pair),
        "hd95_mm": metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
        "surface_dice": metrics.compute_surface_dice(*pair, [2.0], **options),
        **{
            name: metrics.compute_confusion_matrix_metric(name, confusion)
            for name in ("sensitivity", "specificity", "accuracy")
        },
        "auc": stats.mannwhitneyu(probability[truth], probability[~truth]).statistic / (truth.sum() * (~truth).sum()),
    }
    assert {name: ours[name] for name in theirs} == pytest.approx(
        {name: float(value) for name, value in theirs.items()}, abs=2e-4
    )


def test_bootstrap_agrees_with_scipy():
    values = np.random.default_rng(0).beta(8, 2, 40)
    interval = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert bootstrap(values) == pytest.approx((values.mean(), *interval), abs=0.004)


def test_masks_from_another_tool_are_scored_and_failures_count(dataset, tmp_path):
    for seed in (20, 21):
        labels = phantom.abdomen(seed)[1]
        mask = np.where(labels.voxels == 2, 0, labels.voxels) if seed == 20 else labels.voxels
        save_nifti(
            *reoriented(mask, labels.affine, (1, 2, 0), (True, False, False)), tmp_path / f"masks/Unseen_{seed}_seg.nii"
        )
    data = shutil.copytree(dataset, tmp_path / "data")
    save_nifti(np.where(labels.voxels == 3, 0, labels.voxels), labels.affine, data / "labelsTs/unseen_21.nii.gz")
    slicewise("evaluate", tmp_path / "masks", "--dataset_dir", data, "--output_dir", tmp_path / "out").succeeded()
    failures = [row for row in rows(tmp_path / "out/scores.csv") if row["dice"] != "1.0"]
    assert [(row["structure"], row["outcome"], row["dice"]) for row in failures] == [
        ("spleen", "missed", "0.0"),
        ("right_kidney", "invented", "0.0"),
    ]
    assert all(float(row["hd95_mm"]) > 400 for row in failures)
    assert [row["dice"] for row in rows(tmp_path / "out/summary.csv")] == ["1.0", "0.5", "0.5", "1.0"]

    (tmp_path / "masks/Unseen_21_seg.nii").unlink()
    slicewise("evaluate", tmp_path / "masks", "--dataset_dir", data, "--output_dir", tmp_path / "out").refused(
        "no mask", status=1
    )
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("unseen_21") < page.index("unseen_20")


def test_model_scores_equal_those_of_its_saved_masks_and_probabilities(model, dataset, tmp_path):
    slicewise("evaluate", model, "--dataset_dir", dataset, "--output_dir", tmp_path / "direct").succeeded()
    slicewise(
        "segment", model, dataset / "imagesTs", "--output_dir", tmp_path / "masks", "--formats", "probabilities"
    ).succeeded()
    slicewise("evaluate", tmp_path / "masks", "--dataset_dir", dataset, "--output_dir", tmp_path / "saved").succeeded()
    scores = rows(tmp_path / "direct/scores.csv")
    assert (
        len(scores) == 8
        and all(float(row["auc"]) > 0.98 for row in scores)
        and scores == rows(tmp_path / "saved/scores.csv")
    )
    liver = voxels(tmp_path / "masks/unseen_20.probabilities/probability_1.nii.gz")
    assert np.median(liver[voxels(tmp_path / "masks/unseen_20.nii.gz") == 1]) > 0.8


def test_ignored_voxels_count_in_no_score(model, tmp_path):
    image, labels = phantom.abdomen(20)
    # Shifted, so that the model is often wrong; the ignored slab cuts through the liver and the air around the body.
    drawn = np.roll(labels.voxels, 9, axis=1)
    drawn[:, :, 20:] = 5
    save_nifti(image.voxels[0], image.affine, tmp_path / "data/imagesTr/a_0000.nii.gz")
    save_nifti(drawn, image.affine, tmp_path / "data/labelsTr/a.nii.gz")
    names = {"background": 0, **{name: value for value, name in labels.names.items()}, "ignore": 5}
    write_json(tmp_path / "data/dataset.json", {"channel_names": {0: "CT"}, "labels": names, "file_ending": ".nii.gz"})
    slicewise("evaluate", model, "--dataset_dir", tmp_path / "data", "--output_dir", tmp_path).succeeded()

    mask, maps = load(model).segment_with_probabilities(image)
    truth, guess, liver = (array[:, :, :20] for array in (drawn == 1, mask.voxels == 1, dict(maps)[1]))
    expected = {
        "dice": 2 * (truth & guess).sum() / (truth.sum() + guess.sum()),
        "accuracy": (truth == guess).mean(),
        "auc": stats.mannwhitneyu(liver[truth], liver[~truth]).statistic / (truth.sum() * (~truth).sum()),
    }
    row = rows(tmp_path / "scores.csv")[0]
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, abs=2e-4)


def test_compare_trains_all_five_and_advises_none_that_has_learnt_nothing(tmp_path_factory, tmp_path):
    dataset = write_small(tmp_path_factory.mktemp("small"))
    options = ["--steps", 2, "--batch_size", 2, "--pretrained", "false"]
    result = slicewise("compare", "--dataset_dir", dataset, "--output_dir", tmp_path, *options).succeeded()
    table = rows(tmp_path / "comparison.csv")
    assert sorted(row["network"] for row in table) == ["acsnet", "baseline_unet", "cdca_deeplab", "s_mlp", "swin_unet"]
    assert all(
        float(row[column]) > 0 for row in table for column in ("parameters", "gflops_per_volume", "seconds_per_volume")
    )
    assert not any(row["advised"] for row in table) and "No network is advised" in result.out
    page = (tmp_path / "report.html").read_text()
    assert "data:image/png" in page and "No network is advised" in page


@pytest.mark.parametrize(
    ("dice", "advised", "warns"),
    [((0.9, 0.897, 0.8), 1, False), ((0.4, 0.1, 0), 0, True), ((0.201, 0.199, 0), 0, True), ((0.1, 0, 0), None, False)],
)
def test_the_quickest_of_the_best_is_advised_unless_it_is_useless(dice, advised, warns):
    table = [{"network": n, "dice": score, "seconds_per_volume": 9 - n} for n, score in enumerate(dice)]
    network, advice = advise(table)
    assert (network, "Do not rely" in advice) == (advised, warns)
