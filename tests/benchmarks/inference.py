"""Segmenting five 512 x 512 x 200 CTs through each interface, beside the stock MONAI pipeline with the same weights.

    python inference.py FOLDER [ARCH...] [--classes 14 2] [--quick]

FOLDER keeps the synthetic scans and the models. ONEDNN_MAX_CPU_ISA=AVX2 shows a processor without bfloat16.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

import abdomens
from measure import SLICEWISE, measure

from slicewise.bundle import Bundle

API = """
import sys, pathlib
import slicewise
model = slicewise.load(sys.argv[1])
for scan in pathlib.Path(sys.argv[2]).iterdir():
    model.segment(scan).save(f"{sys.argv[3]}/{scan.name}")
"""
# Prints the seconds that the network alone needs for the tiles of one scan.
NETWORK = """
import sys, time, slicewise
from slicewise.inference import segmenter
from slicewise.inference.model import as_volume
model, seconds = slicewise.load(sys.argv[1]), []
def timed(tiles):
    began = time.perf_counter()
    scores = model.members[0].predict(tiles)
    seconds.append(time.perf_counter() - began)
    return scores
for _ in segmenter.probabilities(model.prepare(as_volume(sys.argv[2])), [segmenter.Member(model.plan, timed)]):
    pass
print(sum(seconds))
"""


def run(*arguments):
    with tempfile.TemporaryDirectory() as output:
        return measure(*arguments, output)


def segment(model, source, formats="nifti"):
    return run(*SLICEWISE, "segment", model, source, "--formats", formats, "--output_dir")


def stock_seconds(model, folder, quick, *options):
    script = Path(__file__).with_name("stock_pipeline.py")
    stock = run(script, *options, model, folder / ("one" if quick else "nifti"))
    return stock.seconds + quick * (abdomens.COUNT - 1) * stock.last_number


def speed_row(model, folder, quick):
    stock, argmax_first = stock_seconds(model, folder, quick), stock_seconds(model, folder, quick, "--argmax_first")
    network = abdomens.COUNT * measure("-c", NETWORK, model, folder / "one/0.nii.gz").last_number
    bundle = ["-m", "monai.bundle", "run", "inference", "--config_file", model / "configs/inference.json"]
    command, *_ = interfaces = (
        segment(model, folder / "nifti").seconds,
        run("-c", API, model, folder / "nifti").seconds,
        run(*bundle, "--dataset_dir", folder / "nifti", "--output_dir").seconds,
    )
    return [
        f"{stock:.0f} s",
        *(f"{seconds:.1f} s, {stock / seconds:.1f}x" for seconds in interfaces),
        f"{argmax_first / command:.1f}x",
        f"{segment(model, folder / 'dicom', 'seg').seconds / command - 1:+.0%}",
        f"{1 - network / command:.0%}",
    ]


def main(folder, networks, classes, quick):
    os.environ["SLICEWISE_CACHE"] = str(folder / "cache")
    abdomens.write_scans(folder)
    print("| Network | Classes | Stock | Command | Python API | `monai.bundle run` | Over argmax first ", end="")
    print("| DICOM and SEG | Outside the network |\n" + "|---" * 9 + "|")
    for count, network in itertools.product(classes, networks):
        row = speed_row(abdomens.trained(folder, network, count), folder, quick)
        print(f"| `{network}` | {count} | {' | '.join(row)} |", flush=True)
    print(f"\n| `{networks[0]}` | 200 slices | 1,000 slices |\n|---|---|---|")
    for count in (14, 100):
        model = abdomens.trained(folder, networks[0], count)
        _, short, long = (segment(model, folder / source) for source in ("one", "one", "long"))
        print(f"| {count} classes | {short} | {long} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("networks", nargs="*", default=Bundle.templates())
    parser.add_argument("--classes", nargs="*", type=int, default=[14, 2], choices=[2, 14])
    parser.add_argument("--quick", action="store_true", help="the stock pipelines do one scan, which counts five times")
    main(**vars(parser.parse_args()))
