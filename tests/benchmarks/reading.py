"""Reading, scanning and checking, with how each grows.

    python reading.py DATASET

DATASET is in the Decathlon layout. The DICOM files are synthetic.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from measure import SLICEWISE, measure

TIMED = "import sys, time, pathlib; {0}; began = time.perf_counter(); {1}; print(time.perf_counter() - began)"
OURS = TIMED.format("from slicewise_data.datasets.inputs import read_one", "read_one(pathlib.Path(sys.argv[1]))")
MONAI = TIMED.format(
    "from monai.transforms import LoadImage; import itk; itk.ImageSeriesReader", "LoadImage()(sys.argv[1])"
)
SCAN = TIMED.format("from slicewise_data.datasets.inputs import find_inputs", "find_inputs(pathlib.Path(sys.argv[1]))")
# In a process of its own, since a child's peak memory starts from its parent's.
PHANTOM = """
import sys, pathlib
from slicewise_data.datasets import phantom
print(phantom.write_series(phantom.abdomen(0, tuple(map(int, sys.argv[2:])))[0], pathlib.Path(sys.argv[1]), 0))
"""


def reading(scratch):
    measure("-c", PHANTOM, scratch / "series", 512, 512, 300)
    for name, code in (("MONAI LoadImage", MONAI), ("slicewise", OURS)):
        run = measure("-c", code, scratch / "series")
        print(f"Reading 300 slices, {name}: {run.last_number:.2f} s after imports; whole process {run}", flush=True)


def scanning(scratch):
    uid = measure("-c", PHANTOM, scratch / "small", 16, 16, 100).printed.strip().encode()
    files = [path.read_bytes() for path in (scratch / "small").iterdir()]
    for series in range(1000):
        (folder := scratch / "tree" / str(series // 100) / str(series)).mkdir(parents=True)
        for number, content in enumerate(files):
            (folder / str(number)).write_bytes(content.replace(uid, uid[:-4] + b"%04d" % series))
    for count, folder in ((10_000, scratch / "tree/0"), (100_000, scratch / "tree")):
        print(f"Scanning {count:,} files: {measure('-c', SCAN, folder)}", flush=True)


def checking(dataset, scratch):
    description = json.loads((dataset / "dataset.json").read_text())
    for copy in range(10):
        for pair in description["training"]:
            for role, path in pair.items():
                (target := scratch / "tenfold" / f"{role}s" / f"{copy}_{Path(path).name}").parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copyfile(dataset / path, target)
    for name, folder in (("the data set", dataset), ("ten times its cases", scratch / "tenfold")):
        print(f"check on {name}: {measure(*SLICEWISE, 'check', folder, '--output_dir', scratch / 'check')}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        reading(Path(temporary))
        checking(Path(sys.argv[1]), Path(temporary))
        scanning(Path(temporary))
