"""`evaluate` finds which structure is which, and scores each whole."""

import json
import shutil

import numpy as np
import pytest
from support import dice, rows, save_nifti, slicewise, small_case

from slicewise import load
from slicewise_data.core.files import write_json
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import phantom
from slicewise_data.formats import write_structures


def write_case(folder, image, masks):
    if image:
        save_nifti(image.voxels[0], image.affine, folder / "ct.nii.gz")
    for name, (mask, affine) in masks.items():
        save_nifti(mask.astype(np.uint8), affine, folder / ("segmentations" if image else "") / f"{name}.nii.gz")


def evaluate(masks, data, out):
    return slicewise("evaluate", masks, "--dataset_dir", data, "--output_dir", out)


def scores(out, column="dice"):
    return {row["structure"]: float(row[column]) for row in rows(out / "summary.csv")}


def changed_model(model, folder, **fields):
    shutil.copytree(model, folder)
    plan = json.loads((folder / "configs/plan.json").read_text())
    write_json(folder / "configs/plan.json", plan | fields)
    return folder


@pytest.fixture
def nested(tmp_path):
    """A case whose `Lt Kidney` lies in a margin, and the masks of both."""
    image, labels = small_case(0)
    kidney, margin = labels[4], labels[4] | np.roll(labels[4], 2, axis=0) | np.roll(labels[4], -2, axis=0)
    write_case(tmp_path / "data/a", image, {"Lt Kidney": (kidney, image.affine), "PRV": (margin, image.affine)})
    return kidney, margin, image.affine


def test_a_model_and_its_saved_masks_score_alike_under_other_names_and_values(model, tmp_path):
    names = phantom.LABELS | {1: "Leber"}
    model = changed_model(model, tmp_path / "model", labels=names, traits={1: {"aliases": ["Liver"]}})
    image, labels = phantom.abdomen(20)
    drawn = {"Leber": labels[1], "Kidney_R": labels[3], "Lt Kidney": labels[4], "Aorta": labels[2]}
    write_case(tmp_path / "data/a", image, {name: (mask, image.affine) for name, mask in drawn.items()})
    scan = save_nifti(image.voxels[0], image.affine, tmp_path / "scans/a.nii.gz")
    slicewise("segment", model, scan, "--output_dir", tmp_path / "masks").succeeded()
    mask = load(model).segment(scan)
    expected = [dice(mask[value], labels[value]) for value in (1, 3, 4)]
    for source in (model, tmp_path / "masks"):
        assert "does not know them: Aorta" in evaluate(source, tmp_path / "data", tmp_path / "out").succeeded().out
        assert sorted(scores(tmp_path / "out").values()) == pytest.approx(sorted(expected), abs=1e-5)
    assert min(expected) > 0.5

    (tmp_path / "data/a/segmentations/Leber.nii.gz").rename(tmp_path / "data/a/segmentations/LIVER.nii.gz")
    evaluate(model, tmp_path / "data", tmp_path / "out").succeeded()
    assert scores(tmp_path / "out")["Leber"] == pytest.approx(expected[0], abs=1e-5)


def test_structures_that_were_merged_for_training_are_merged_for_scoring(model, tmp_path):
    merged = {"1": {"aliases": ["left lobe", "right lobe"]}}
    image, labels = phantom.abdomen(20)
    upper = np.indices(image.shape)[2] > 22
    halves = {"Lobe_L": labels[1] & upper, "Lobe_R": labels[1] & ~upper}
    write_case(tmp_path / "data/a", image, {name: (mask, image.affine) for name, mask in halves.items()})
    evaluate(changed_model(model, tmp_path / "model", traits=merged), tmp_path / "data", tmp_path).succeeded()
    assert scores(tmp_path) == pytest.approx({"liver": dice(load(model).segment(image)[1], labels[1])}, abs=1e-5)


def test_a_scan_that_the_model_would_turn_down_is_scored_with_its_confidence(model, tmp_path):
    image, labels = phantom.abdomen(20)
    image = Volume(image.voxels[:, :, ::-1] + np.random.default_rng(0).normal(0, 150, image.shape), image.affine)
    write_case(tmp_path / "data/a", image, {"liver": (labels[1], image.affine)})
    evaluate(model, tmp_path / "data", tmp_path).succeeded()
    mask = load(model, min_confidence=0).segment(image)
    (row,) = rows(tmp_path / "scores.csv")
    assert float(row["dice"]) == pytest.approx(dice(mask["liver"], labels[1]), abs=1e-5)
    expected = mask.confidences.get("liver")
    assert row["confidence"] == ("" if expected is None else str(round(expected, 3)))


def test_the_table_of_an_earlier_release_names_values_with_gaps(nested, tmp_path):
    kidney, margin, affine = nested
    save_nifti((7 * kidney + 30 * (margin & ~kidney)).astype(np.uint8), affine, tmp_path / "masks/a/mask.nii.gz")
    sizes = [round(mask.sum() * abs(np.linalg.det(affine)) / 1000, 4) for mask in (kidney, margin & ~kidney)]
    (tmp_path / "masks/results.csv").write_text(
        "input,status,liver_volume_ml,left_kidney_volume_ml,prv_volume_ml,output\na,done,0.0,{},{},a\n".format(*sizes)
    )
    evaluate(tmp_path / "masks", tmp_path / "data", tmp_path).succeeded()
    assert scores(tmp_path) == {"Lt Kidney": 1, "PRV": 1}


def test_a_label_map_cannot_overlap_and_is_not_blamed_for_it(nested, tmp_path):
    kidney, margin, affine = nested
    write_json(tmp_path / "masks/a/labels.json", {1: "prv", 2: "Kidney_L"})
    for flat, expected in ((margin * 1 + kidney, (1, 1)), (margin * 1, (0, 1))):
        save_nifti(flat.astype(np.uint8), affine, tmp_path / "masks/a/labels.nii.gz")
        evaluate(tmp_path / "masks", tmp_path / "data", tmp_path).succeeded()
        assert tuple(scores(tmp_path).values()) == expected
    assert "rightly gives to the smaller" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("label_map", "folder"), [("a.nii.gz", "a.structures"), ("a/mask.nii.gz", "a/structures")])
def test_whole_structures_are_preferred_to_their_label_map(label_map, folder, nested, tmp_path):
    kidney, margin, affine = nested
    half = kidney & (np.indices(kidney.shape)[2] % 2 == 0)
    whole = Structures.from_masks({"Kidney_L": kidney, "prv": margin & ~half}.items(), kidney.shape, affine)
    save_nifti(whole.voxels, affine, tmp_path / "masks" / label_map)
    write_structures(whole, tmp_path / "masks" / folder)
    evaluate(tmp_path / "masks", tmp_path / "data", tmp_path).succeeded()
    assert scores(tmp_path) == pytest.approx({"Lt Kidney": 1, "PRV": dice(margin, margin & ~half)}, abs=1e-5)


def test_nameless_masks_are_refused_where_their_values_may_mean_anything(nested, tmp_path):
    kidney, margin, affine = nested
    save_nifti((margin * 1 + kidney).astype(np.uint8), affine, tmp_path / "masks/a.nii.gz")
    result = evaluate(tmp_path / "masks", tmp_path / "data", tmp_path / "out")
    assert result.status == 1 and "labels.json" in result.err and not (tmp_path / "out").exists()


def test_masks_in_another_numbering_are_refused(dataset, tmp_path):
    for seed in (20, 21):
        labels = phantom.abdomen(seed)[1]
        swapped = np.array([0, 2, 1, 3, 4], np.uint8)[labels.voxels]
        save_nifti(swapped, labels.affine, tmp_path / f"masks/unseen_{seed}.nii")
    evaluate(tmp_path / "masks", dataset, tmp_path / "out").refused("their 2 lies on liver", "labels.json", status=1)
    write_json(tmp_path / "masks/labels.json", {1: "Spleen", 2: "Liver", 3: "Kidney_R", 4: "Kidney_L"})
    evaluate(tmp_path / "masks", dataset, tmp_path / "out").succeeded()
    assert list(scores(tmp_path / "out").values()) == [1] * 4


def test_nameless_masks_for_regions_are_read_as_the_labels_are(tmp_path):
    image, labels = small_case(0)
    save_nifti(image.voxels[0], image.affine, tmp_path / "data/imagesTr/a_0000.nii.gz")
    save_nifti(labels.voxels, image.affine, tmp_path / "data/labelsTr/a.nii.gz")
    regions = {"background": 0, "organs": [1, 2, 3, 4], "kidneys": [3, 4]}
    description = {"channel_names": {0: "CT"}, "labels": regions, "regions_class_order": [1, 3]}
    write_json(tmp_path / "data/dataset.json", description | {"file_ending": ".nii.gz"})
    save_nifti(labels.voxels.clip(0, 2), image.affine, tmp_path / "masks/a.nii.gz")
    evaluate(tmp_path / "masks", tmp_path / "data", tmp_path).succeeded()
    assert scores(tmp_path) == {"organs": 1, "kidneys": 0}
