"""Dice on a data set's test cases after a fixed training time.

    python accuracy.py DATASET MINUTES ARCH... [-- more options for slicewise train]

`peer` in place of an ARCH trains a stock MONAI 3D U-Net for the same time.
"""

import sys
import tempfile
from pathlib import Path

from measure import SLICEWISE, measure


def main(dataset, minutes, names, options, scratch):
    for name in names:
        model, masks = scratch / name, scratch / f"{name}_masks"
        if name == "peer":
            training = measure(Path(__file__).with_name("unet_3d.py"), dataset, masks, minutes)
        else:
            training = measure(
                *SLICEWISE,
                "train",
                name,
                "--dataset_dir",
                dataset,
                "--output_dir",
                model,
                "--minutes",
                minutes,
                *options,
            )
            measure(*SLICEWISE, "segment", model, dataset / "imagesTs", "--output_dir", masks)
        scores = measure(*SLICEWISE, "evaluate", masks, "--dataset_dir", dataset, "--output_dir", scratch / "scores")
        print(f"{name}: {training}; {scores.printed.splitlines()[-1].partition(';')[0]}", flush=True)


if __name__ == "__main__":
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:end], sys.argv[end + 1 :], Path(folder))
