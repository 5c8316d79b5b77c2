"""Segmenting real scans, beside the 3D U-Net and beside the stock pipeline with the same network.

    python real_scans.py DATASET SERIES MODEL...

DATASET has the models' test scans. SERIES is a full-size DICOM series that they suit. Times are of whole processes.
"""

import sys
import tempfile
from pathlib import Path

from accuracy import PEER
from interfaces import command, run
from measure import SLICEWISE, measure, print_table

STOCK = Path(__file__).with_name("stock_pipeline.py")


def rows(dataset, series, models, scratch):
    # The peer takes as long whatever its weights.
    measure(PEER, "train", dataset, scratch / "peer", 0.01)
    peer = run(PEER, "predict", dataset, scratch / "peer").seconds
    measure(*SLICEWISE, "convert", series, "--output_dir", scratch / "converted")
    (scratch / "one").mkdir()
    next(scratch.glob("converted/*/image.nii.gz")).move_into(scratch / "one")
    for model in models:
        # The first run converts the network.
        _, one = (run(*command(model, scratch / "one")) for _ in range(2))
        stock = run(STOCK, "--argmax_first", model, scratch / "one")
        own = run(*command(model, dataset / "imagesTs")).seconds
        times = [f"{peer:.1f} s", f"{own:.1f} s", f"{peer / own:.1f}x"]
        yield [f"`{model.name}`", *times, stock, one, f"{stock.seconds / one.seconds:.1f}x"]


if __name__ == "__main__":
    dataset, series, *models = map(Path, sys.argv[1:])
    columns = ["3D U-Net, test scans", "slicewise", "Ratio", "Stock, the series", "slicewise", "Ratio"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Model", *columns], rows(dataset, series, models, Path(folder)))
