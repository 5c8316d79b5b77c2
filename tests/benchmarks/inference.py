"""Segmenting through each interface, beside the stock MONAI pipeline with the same weights.

    python inference.py MODEL INPUT

INPUT is a folder of NIfTI files, or of folders that each hold a DICOM series.
"""

import os
import sys
import tempfile
from pathlib import Path

from measure import SLICEWISE, measure

API = """
import sys, time, pathlib, slicewise
model, scans, began = slicewise.load(sys.argv[1]), sorted(pathlib.Path(sys.argv[2]).iterdir()), time.perf_counter()
for number, scan in enumerate(scans):
    model.segment(scan).save(f"{sys.argv[3]}/{number}.nii.gz")
print((time.perf_counter() - began) / len(scans))
"""


def main(model, source, scratch):
    stock = Path(__file__).with_name("stock_pipeline.py")
    segment = [*SLICEWISE, "segment", model, source, "--output_dir"]
    monai = [
        "-m",
        "monai.bundle",
        "run",
        "inference",
        "--config_file",
        model / "configs/inference.json",
        "--dataset_dir",
        source,
    ]
    commands = {
        "stock pipeline": [stock, model, source, scratch / "stock"],
        "stock pipeline, argmax first": [stock, model, source, scratch / "quick", "--argmax_first"],
        "slicewise segment, first use of the model": [*segment, scratch / "first", "--formats", "nifti"],
        "slicewise segment": [*segment, scratch / "cli", "--formats", "nifti"],
        "slicewise segment, with SEG and RTSTRUCT": [*segment, scratch / "dicom"],
        "monai.bundle run": [*monai, "--output_dir", scratch / "monai", "--formats", "nifti"],
        "Python API": ["-c", API, model, source, scratch / "api"],
    }
    print("| | Whole process | Speed-up | Over argmax first | Per volume, once started |\n|---|---|---|---|---|")
    runs = []
    for name, command in commands.items():
        if "SEG" in name and not all(path.is_dir() for path in source.iterdir()):
            continue
        runs.append(run := measure(*command))
        ratios = " | ".join(f"{peer.seconds / run.seconds:.1f}x" for peer in (runs[0], runs[min(1, len(runs) - 1)]))
        per_volume = f"{run.last_number:.2f} s" if "stock" in name or "API" in name else ""
        print(f"| {name} | {run} | {ratios} | {per_volume} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SLICEWISE_CACHE"] = f"{folder}/cache"
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))
