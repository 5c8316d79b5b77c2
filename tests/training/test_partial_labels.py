"""Labels on some slices, and scribbles."""

import re

import numpy as np
import pytest
from ignite.engine import Events
from partial_labels import every_few_slices, scribbled
from scipy import ndimage
from support import rows, save_nifti, slicewise
from training_support import Watch, scores, train_tiny

from slicewise.plan.plan import Plan
from slicewise.transforms.grid import IGNORED
from slicewise_data import formats
from slicewise_data.core.drawing import drawing_of
from slicewise_data.core.files import write_json
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import open_dataset, phantom
from slicewise_data.datasets.fingerprint import fingerprint
from slicewise_data.datasets.survey import survey

CASES = [phantom.abdomen(seed) for seed in range(3)]
IGNORE = 9


def written(root, change, cases=CASES):
    for number, (image, labels) in enumerate(cases):
        save_nifti(image.voxels[0], image.affine, root / f"imagesTr/{number}.nii")
        save_nifti(change(labels.voxels), image.affine, root / f"labelsTr/{number}.nii")
    write_json(root / "dataset.json", {"labels": {**phantom.LABELS, IGNORE: "ignore"}})
    return root


def sparse(labels):
    return every_few_slices(labels, 4)


def strokes(labels):
    return scribbled(labels, IGNORE, margin=4)


def cached(model, name):
    return [np.load(path) for path in sorted(model.with_suffix(".work").glob(f"cache/*/{name}.npy"))]


@pytest.mark.parametrize("axis", range(3))
def test_gaps_are_found_per_structure_along_any_axis(axis):
    labels = CASES[0][1]
    thinned = np.moveaxis(sparse(np.moveaxis(labels.voxels, axis, -1)), -1, axis)
    drawing = drawing_of(Structures(np.where(labels.voxels == 2, 2, thinned * (thinned != 2)), labels.affine))
    assert {value: gaps.axis for value, gaps in drawing.gaps.items()} == {1: axis, 3: axis, 4: axis}
    assert drawing.coverage_of(2) == "whole"
    assert drawing.gaps[1].everywhere(labels.shape)[labels[1] & (thinned == 0)].all()


def test_whole_structures_and_lesions_of_one_slice_have_no_gaps():
    lesions, cut = np.zeros((2, 60, 60, 30), np.uint8)
    for index in range(3, 27, 5):
        lesions[2 * index :][:4, 10:14, index] = 1
    cut[5:55, 5:55, 0] = 1
    for voxels in (CASES[0][1].voxels, lesions, cut):
        assert drawing_of(Structures(voxels, np.diag([1, 1, 3, 1]))).coverage == "whole"


def test_check_names_sparse_and_unfinished_structures(tmp_path):
    root = written(tmp_path / "data", lambda labels: labels, [*CASES, phantom.abdomen(3)])
    (image, labels), (other, unfinished) = CASES[:2]
    save_nifti(sparse(labels.voxels), image.affine, root / "labelsTr/0.nii")
    is_left = unfinished[1] & (np.arange(36) > unfinished.boxes[1][2].start + 4)
    save_nifti(unfinished.voxels * ~is_left, other.affine, root / "labelsTr/1.nii")
    out = slicewise("check", root, "--output_dir", tmp_path / "out").succeeded().out
    assert "liver, spleen, right_kidney, left_kidney are drawn on only some slices in 0." in out
    assert (
        re.search(r"liver is usually \d+ mm long, but far shorter in 1 \(\d+ mm\)\.", out) and out.count("mm long") == 1
    )
    assert "some slices" not in " ".join(survey(open_dataset(root)).notes("background"))


def test_a_small_whole_organ_is_not_called_unfinished(tmp_path):
    root, (image, labels) = written(tmp_path, lambda labels: labels, [*CASES, phantom.abdomen(3)]), CASES[0]
    shrunk = labels.voxels * ~labels[1] + (ndimage.distance_transform_edt(labels[1]) > 5.5).astype(np.uint8)
    save_nifti(shrunk, image.affine, root / "labelsTr/0.nii")
    surveyed = survey(open_dataset(root))
    assert surveyed.prints["0"].structures[1].length < 0.5 * surveyed.prints["1"].structures[1].length
    assert "mm long" not in " ".join(surveyed.notes("unknown"))


def test_drawn_slices_of_a_slanting_vessel_are_one_piece_and_those_of_two_are_not():
    """Otherwise the plan would take it for scattered lesions, and do without the coarse pass."""
    drawn = np.zeros((80, 80, 30), np.uint8)
    for index in range(0, 30, 5):
        drawn[2 * index :][:6, 5:11, index] = 1
        drawn[10:30, 20:30, index] = drawn[10:30, 60:70, index] = 2
    affine = np.diag([1.0, 1, 3, 1])
    found = fingerprint(Volume(drawn[None].astype(np.float32), affine), Structures(drawn, affine)).structures
    assert found[1].has_gaps and found[1].is_one_piece and not found[2].is_one_piece


@pytest.mark.parametrize("spacing", [[5.5, 5.3, 5.3], [16, 8, 8]], ids=["native", "coarser"])
def test_patches_come_from_drawn_slices_and_gaps_are_no_background(spacing, tmp_path):
    from slicewise.commands.train import train

    root, model = written(tmp_path / "data", sparse), tmp_path / "model"
    watch = Watch(Events.ITERATION_COMPLETED, lambda engine: [patch["label"] for patch in engine.state.output])
    plan = {"spacing": spacing, "planes": ["axial"], "patch_size": [32, 32], "locating": [16, 16, 16]}
    train("s_mlp", root, model, steps=3, plan=plan, network={"widths": [8, 8]}, config={"train#handlers": [watch]})
    assert all((label != IGNORED).float().mean() > 0.5 for step in watch.seen for label in step)
    for classes in cached(model, "classes"):
        with_liver = np.flatnonzero((classes == 1).any(axis=(1, 2, 3)))
        between = classes[with_liver[0] : with_liver[-1]]
        assert len(with_liver) >= 3 and all((plane == 1).any() or (plane == IGNORED).all() for plane in between)
    # Otherwise the confidence would doubt every mask for being four times too large.
    usual = Plan.read(model / "configs/plan.json").experience.structures[1]
    assert np.exp(usual.log_size[0]) == pytest.approx(1000 * CASES[0][1].voxel_ml * CASES[0][1][1].sum(), rel=0.35)
    assert scores(model)["mean_dice"] is None and scores(model)["agreement"]["liver"]["with"] == "the drawn slices"


def test_scribbles_grow_to_their_structures_and_are_not_scored_as_dice(tmp_path, caplog):
    caplog.set_level("INFO", "slicewise")
    root = written(tmp_path / "data", strokes)
    whole = train_tiny(written(tmp_path / "whole", lambda labels: labels), tmp_path / "reference")
    caplog.clear()
    model = train_tiny(root, tmp_path / "model")
    assert len({Plan.read(folder / "configs/plan.json").spacing for folder in (model, whole)}) == 1
    truths = {classes.shape: classes for classes in cached(whole, "classes")}
    for classes in cached(model, "classes"):
        truth, known = truths[classes.shape], classes != IGNORED
        assert known.mean() > 0.9 and known[truth > 0].mean() > 0.7
        assert (classes == truth)[known & ((truth > 0) | (classes > 0))].mean() > 0.9
    assert scores(model)["dice"] == {} and scores(model)["agreement"]["spleen"]["with"] == "the scribbles"
    assert "Dice" not in caplog.text and "only partly labelled" in (model / "docs/README.md").read_text()


@pytest.mark.parametrize("name", ["Segmentation", "strokes"])
def test_a_background_segment_makes_the_rest_unknown_even_beyond_a_cropped_file(name, tmp_path):
    image, labels = CASES[0]
    drawn = strokes(labels.voxels)
    segments = np.select([drawn == IGNORE, drawn == 0], [0, 5], drawn.astype(int))[..., 4:30].astype(np.uint8)
    shifted = image.affine @ (np.eye(4) + 4 * np.eye(4, k=1) * [0, 0, 0, 1])
    save_nifti(image.voxels[0], image.affine, tmp_path / "a/ct.nii")
    formats.write_labels(
        Structures(segments, shifted, labels.names | {5: "Background"}), tmp_path / f"a/{name}.seg.nrrd"
    )
    found = open_dataset(tmp_path).cases[0].read(None)[1]
    assert set(found.names.values()) == set(labels.names.values()) and drawing_of(found).coverage == "strokes"
    assert np.array_equal(found.ignored[..., 4:30], segments == 0) and found.ignored[..., :4].all()
    formats.write_labels(found, tmp_path / "again.seg.nrrd")
    assert np.array_equal(formats.read_labels(tmp_path / "again.seg.nrrd").ignored, found.ignored)


@pytest.mark.parametrize(("change", "part"), [(sparse, "the drawn slices"), (strokes, "the scribbles")])
def test_evaluate_gives_agreement_with_partial_labels(change, part, tmp_path):
    root = written(tmp_path / "data", change, CASES[:2])
    save_nifti(CASES[0][1].voxels, CASES[0][0].affine, tmp_path / "masks/0.nii")
    save_nifti(np.ones_like(CASES[1][1].voxels), CASES[1][0].affine, tmp_path / "masks/1.nii")
    write_json(tmp_path / "masks/labels.json", phantom.LABELS)
    result = slicewise("evaluate", tmp_path / "masks", "--dataset_dir", root, "--output_dir", tmp_path).succeeded()
    right, everything = (row for row in rows(tmp_path / "scores.csv") if row["structure"] == "liver")
    assert float(right["agreement"]) > 0.95 and float(everything["agreement"]) < 0.2
    assert (right["dice"], right["hd95_mm"], right["scored_on"]) == ("", "", part)
    assert "Dice" not in result.out and f"only {part} could be scored" in result.out + result.err
