"""What options of `slicewise segment` gain and cost on a data set's test cases.

python options.py DATASET "MODEL" "MODEL --precision float32" "MODEL --flips" "MODEL_A MODEL_B"
"""

import shlex
import sys
import tempfile
from pathlib import Path

from accuracy import dice_by_structure
from measure import SLICEWISE, measure


def row(dataset, words, scratch):
    scans = dataset / "imagesTs"
    models = [word for word in words if Path(word).is_dir()]
    options = words[len(models) :]
    # The first run converts the networks.
    for source, output in ((min(scans.iterdir()), "first"), (scans, "masks")):
        run = measure(*SLICEWISE, "segment", *models, source, *options, "--output_dir", scratch / output)
    scores = ", ".join(f"{name} {dice:.4f}" for name, dice in dice_by_structure(scratch / "masks", dataset).items())
    return f"| {' '.join(words)} | {run} | {scores} |"


if __name__ == "__main__":
    for variant in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            print(row(Path(sys.argv[1]), shlex.split(variant), Path(folder)), flush=True)
