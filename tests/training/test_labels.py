"""Training on labels as clinics have them: partly ignored, overlapping, chosen in a table, or split already."""

import json

import numpy as np
import pytest
import torch
from ignite.engine import Events
from support import save_nifti, small_case
from training_support import Watch, same_weights, scores, train, train_tiny, weights

from slicewise.store.bundle import Bundle
from slicewise_data.core.errors import InputError


def write_masks(folder, seed, names=("liver", "spleen", "target")):
    """A case with a file per structure. The target holds the liver and more."""
    image, labels = small_case(seed)
    liver = labels.voxels == 1
    masks = {"liver": liver, "spleen": labels.voxels == 2, "target": liver | np.roll(liver, 3, axis=1)}
    save_nifti(image.voxels[0], image.affine, folder / "ct.nii.gz")
    for name in names:
        save_nifti(masks[name].astype(np.uint8), image.affine, folder / f"segmentations/{name}.nii.gz")


@pytest.fixture(scope="module")
def overlapping(tmp_path_factory):
    root = tmp_path_factory.mktemp("overlapping")
    for seed in (1, 2):
        write_masks(root / f"case_{seed}", seed)
    return root


def test_the_ignore_label_trains_and_is_no_structure(tmp_path):
    for seed in (1, 2):
        image, labels = small_case(seed)
        drawn = labels.voxels.copy()
        drawn[:, :, ::2] = 5
        save_nifti(image.voxels[0], image.affine, tmp_path / f"data/imagesTr/c{seed}_0000.nii.gz")
        save_nifti(drawn, image.affine, tmp_path / f"data/labelsTr/c{seed}.nii.gz")
    names = {"background": 0, "liver": 1, "spleen": 2, "right_kidney": 3, "left_kidney": 4, "ignore": 5}
    description = {"labels": names, "channel_names": {"0": "CT"}, "file_ending": ".nii.gz"}
    (tmp_path / "data/dataset.json").write_text(json.dumps(description))
    train(tmp_path / "data", tmp_path / "m").succeeded()
    assert list(Bundle(tmp_path / "m").plan().labels) == [1, 2, 3, 4]
    assert 0.2 < (np.load(next(tmp_path.glob("m.work/cache/*/classes.npy"))) == 255).mean() < 0.8
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "m").values())


def test_overlapping_structures_train_validate_resume_and_fine_tune(overlapping, tmp_path):
    def fail_at_step_4(engine):
        if engine.state.iteration == 4:
            raise InputError("power cut")

    options = {"steps": 6, "epoch_steps": 3}
    labels = Watch(Events.ITERATION_COMPLETED, lambda engine: [patch["label"] for patch in engine.state.output])
    calm = train_tiny(overlapping, tmp_path / "calm", {"train#handlers": [labels]}, **options)
    plan = Bundle(calm).plan()
    assert [[plan.labels[value] for value in layer] for layer in plan.layers] == [["liver", "spleen"], ["target"]]
    organs, target = torch.stack([label for step in labels.seen for label in step]).unbind(1)
    assert (organs == 1).any() and target[organs == 1].float().mean() > 0.95
    assert list(scores(calm)["dice"]) == ["liver", "spleen", "target"]

    cut = Watch(Events.ITERATION_COMPLETED, fail_at_step_4)
    with pytest.raises(InputError, match="power cut"):
        train_tiny(overlapping, tmp_path / "cut", {"train#handlers": [cut]}, **options)
    steps = Watch(Events.ITERATION_COMPLETED, lambda engine: engine.state.iteration)
    assert same_weights(calm, train_tiny(overlapping, tmp_path / "cut", {"train#handlers": [steps]}, **options))
    assert steps.seen == [4, 5, 6]

    tuned = train_tiny(overlapping, tmp_path / "tuned", finetune=str(calm), structures="target", learning_rate=1e-9)
    old, new = (weights(folder)["head.bias"].view(-1, 4) for folder in (calm, tuned))
    assert torch.allclose(new, old[3:], atol=1e-6)


def test_a_table_of_structures_is_followed_and_its_path_is_not_stored(overlapping, tmp_path):
    (tmp_path / "chosen.csv").write_text("name,train\nliver,yes\nspleen,no\ntarget,no\n")
    train(overlapping, tmp_path / "m", "--structures", tmp_path / "chosen.csv").succeeded()
    assert list(Bundle(tmp_path / "m").plan().labels.values()) == ["liver"]
    assert not any("chosen.csv" in path.read_text() for path in (tmp_path / "m").glob("[cd]o*/*"))


def test_a_data_sets_own_validation_cases_are_used_and_its_notes_printed(tmp_path):
    for part, seeds in (("train", [1]), ("validation", [2, 3])):
        for seed in seeds:
            image, labels = small_case(seed)
            save_nifti(image.voxels[0], image.affine, tmp_path / f"data/{part}/images/{seed}.nii")
            save_nifti(
                labels.voxels * (labels.voxels != seed), image.affine, tmp_path / f"data/{part}/labels/{seed}.nii"
            )
    said = train(tmp_path / "data", tmp_path / "m").succeeded().out
    assert "Training on 1 cases, validating on 2." in said and "label_2 is not drawn in" in said
