"""What the tests of training share."""

import json

import numpy as np
import torch
from support import BRIEF, save_nifti, slicewise, small_case

from slicewise.commands.train import train as train_in_python

TINY_NETWORK = {"widths": [8, 8]}


def write_small(folder):
    """Two cases of two channels, with gaps in the label values."""
    for seed in (1, 2):
        image, labels = small_case(seed)
        save_nifti(np.stack([image.voxels[0], -image.voxels[0]], -1), image.affine, folder / f"images/{seed}.nii")
        save_nifti(labels.voxels.astype(np.uint16) * 100, image.affine, folder / f"labels/{seed}.nii")
    return folder


def train(data, output, *options, template="s_mlp"):
    return slicewise("train", template, "--dataset_dir", data, "--output_dir", output, *BRIEF, *options)


def train_tiny(data, output, config=None, template="s_mlp", **options):
    """A run of a fraction of a second, with `config` in place of train.json's items."""
    brief = {"steps": 2, "batch_size": 2, "precision": "float32", "network": TINY_NETWORK}
    plan = {"patch_size": [32, 32], "planes": ["axial"]}
    given = {key: value for key, value in (brief | options).items() if value is not None}
    return train_in_python(template, data, output, config=config, plan=plan, **given)


def weights(folder):
    return torch.load(folder / "models/model.pt", weights_only=True)


def same_weights(one, other):
    first, second = weights(one), weights(other)
    return all(torch.equal(first[key], second[key]) for key in first)


def scores(folder):
    return json.loads((folder / "docs/scores.json").read_text())


class Watch:
    """A handler that calls `look` with the engine at each `event`, and lists the results in `seen`."""

    def __init__(self, event, look):
        self.event, self.look, self.seen = event, look, []

    def attach(self, engine):
        engine.add_event_handler(self.event, lambda: self.seen.append(self.look(engine)))
