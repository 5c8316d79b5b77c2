"""How training patches differ from their scans."""

import numpy as np
import pytest
from ignite.engine import Events
from support import save_nifti, small_case
from training_support import Watch, train_tiny

from slicewise_data.core.files import write_json


def liver_brightnesses(engine):
    """Each patch's liver, on a scale from the air to the rest of the body."""
    for patch in engine.state.output:
        pixels, is_liver = patch["image"][len(patch["image"]) // 2].numpy(), patch["label"][0].numpy() == 1
        if is_liver.sum() > 20:
            air, body = np.percentile(pixels[~is_liver], [5, 85])
            yield (np.median(pixels[is_liver]) - air) / (body - air)


@pytest.mark.parametrize(("name", "turns_dark"), [("liver", True), ("tumour", False), ("label 1", False)])
def test_a_large_organ_in_mr_is_sometimes_nearly_black_and_a_lesion_never(name, turns_dark, tmp_path):
    for seed in (1, 2, 3):
        image, labels = small_case(seed)
        save_nifti((image.voxels[0] + 1000).clip(0), image.affine, tmp_path / f"data/images/{seed}.nii")
        save_nifti((labels.voxels == 1).astype(np.uint8), image.affine, tmp_path / f"data/labels/{seed}.nii")
    write_json(tmp_path / "data/labels.json", {"1": name})
    watch = Watch(Events.ITERATION_COMPLETED, lambda engine: list(liver_brightnesses(engine)))
    train_tiny(tmp_path / "data", tmp_path / "m", {"train#handlers": [watch]}, steps=15, batch_size=8)
    brightnesses = np.concatenate(watch.seen)
    assert np.median(brightnesses) > 0.9 and (brightnesses.min() < 0.35) == turns_dark
