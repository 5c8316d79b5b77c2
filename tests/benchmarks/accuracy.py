"""Dice on a data set's test cases after a fixed training time, and the time that segmenting them takes.

    python accuracy.py FOLDER DATASET MINUTES ARCH... [-- more options for slicewise train]

FOLDER gets the models and masks. `peer` in place of an ARCH trains a stock MONAI 3D U-Net for the same time.
"""

import csv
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


def dice_by_structure(masks, dataset):
    with tempfile.TemporaryDirectory() as scores:
        measure(*SLICEWISE, "evaluate", masks, "--dataset_dir", dataset, "--output_dir", scores)
        with Path(scores, "summary.csv").open() as file:
            return {line["structure"]: float(line["dice"]) for line in csv.DictReader(file)}


def main(folder, dataset, minutes, names, options):
    for name in names:
        model, masks = folder / name, folder / f"{name}_masks"
        train(name, dataset, model, minutes, options)
        if name == "peer":
            segmenting = measure(PEER, "predict", dataset, model, masks)
        else:
            segmenting = measure(*SLICEWISE, "segment", model, dataset / "imagesTs", "--output_dir", masks)
        print(name, dice_by_structure(masks, dataset), f"segmented in {segmenting}", sep="; ", flush=True)


if __name__ == "__main__":
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:end], sys.argv[end + 1 :])
