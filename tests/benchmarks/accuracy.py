"""Dice on a data set's test cases after a fixed training time, and the time that segmenting them takes.

    python accuracy.py FOLDER DATASET MINUTES ARCH... [-- more options for slicewise train]

FOLDER gets the models and masks. `peer` in place of an ARCH trains a stock MONAI 3D U-Net for the same time.
"""

import sys
from pathlib import Path

from measure import SLICEWISE, measure


def main(folder, dataset, minutes, names, options):
    for name in names:
        model, masks, scores = (folder / f"{name}{part}" for part in ("", "_masks", "_scores"))
        if name == "peer":
            timing = measure(Path(__file__).with_name("unet_3d.py"), dataset, masks, minutes).printed.split("\n")
        else:
            where = ["--dataset_dir", dataset, "--output_dir", model]
            training = measure(*SLICEWISE, "train", name, *where, "--minutes", minutes, *options)
            segmenting = measure(*SLICEWISE, "segment", model, dataset / "imagesTs", "--output_dir", masks)
            timing = [f"trained: {training}", f"predicted: {segmenting}"]
        scored = measure(*SLICEWISE, "evaluate", masks, "--dataset_dir", dataset, "--output_dir", scores)
        print(name, scored.printed.splitlines()[-1].partition(";")[0], *filter(None, timing), sep="; ", flush=True)


if __name__ == "__main__":
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:end], sys.argv[end + 1 :])
