"""Dice and HD95 on a data set's test cases after a fixed training time.

    python accuracy.py FOLDER DATASET MINUTES ARCH... [-- more options for slicewise train]

FOLDER gets the models. `peer` in place of an ARCH trains a stock MONAI 3D U-Net for the same time.
"""

import csv
import statistics
import sys
import tempfile
from pathlib import Path

from measure import SLICEWISE, measure

PEER = Path(__file__).with_name("unet_3d.py")


def train(name, dataset, model, minutes, options=()):
    if name == "peer":
        measure(PEER, "train", dataset, model, minutes)
    else:
        where = ["--dataset_dir", dataset, "--output_dir", model]
        measure(*SLICEWISE, "train", name, *where, "--minutes", minutes, *options)


def summary(model_or_masks, dataset):
    with tempfile.TemporaryDirectory() as scores:
        measure(*SLICEWISE, "evaluate", model_or_masks, "--dataset_dir", dataset, "--output_dir", scores)
        with Path(scores, "summary.csv").open() as file:
            return list(csv.DictReader(file))


def dice_by_structure(model_or_masks, dataset):
    return {line["structure"]: float(line["dice"]) for line in summary(model_or_masks, dataset)}


def main(folder, dataset, minutes, names, options):
    for name in names:
        scored = model = folder / name
        train(name, dataset, model, minutes, options)
        if name == "peer":
            scored = folder / "peer_masks"
            measure(PEER, "predict", dataset, model, scored)
        lines = summary(scored, dataset)
        dice, hd95 = (statistics.mean(float(line[key]) for line in lines if line[key]) for key in ("dice", "hd95_mm"))
        each = ", ".join(f"{line['structure']} {float(line['dice']):.3f}" for line in lines)
        print(f"{name}: Dice {dice:.3f}, HD95 {hd95:.1f}; {each}", flush=True)


if __name__ == "__main__":
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:end], sys.argv[end + 1 :])
