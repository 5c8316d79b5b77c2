"""Every figure of inference speed and memory, through each interface and beside its peer.

    python inference.py FOLDER HEAD_NECK [ARCH...] [--classes 14 2] [--quick]

FOLDER keeps the synthetic scans and the models for the next run. HEAD_NECK is that data set, in the Decathlon layout.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path

import abdomens
import accuracy
from interfaces import NAMES, calls, command, run, through_each
from measure import SLICEWISE, measure, print_table

from slicewise.store.bundle import Bundle
from slicewise_data.datasets import phantom

STOCK = Path(__file__).with_name("stock_pipeline.py")
# Prints the seconds that the network alone needs for the tiles of a folder's scans.
NETWORK = """
import sys, time, pathlib, slicewise
from slicewise.inference import segmenter
from slicewise.inference.model import as_volume
model, seconds = slicewise.load(sys.argv[1]), []
def timed(tiles):
    began = time.perf_counter()
    scores = model.members[0].predict(tiles)
    seconds.append(time.perf_counter() - began)
    return scores
for scan in pathlib.Path(sys.argv[2]).iterdir():
    for _ in segmenter.probabilities(model.prepare(as_volume(scan)), [segmenter.Member(model.plan, timed)]):
        pass
print(sum(seconds))
"""


def stock_seconds(model, folder, quick, *options):
    stock = run(STOCK, *options, model, folder / ("one" if quick else "nifti"))
    return stock.seconds + quick * (abdomens.COUNT - 1) * stock.last_number


def speed_row(folder, network, classes, quick):
    model, scans = abdomens.trained(folder, network, classes), folder / "nifti"
    stock, argmax_first = stock_seconds(model, folder, quick), stock_seconds(model, folder, quick, "--argmax_first")
    # The first of these also converts the network.
    timings = (
        lambda: measure("-c", NETWORK, model, scans).last_number,
        lambda: run(*command(model, scans)).seconds,
        lambda: run(*command(model, folder / "dicom", "--formats", "seg")).seconds,
    )
    rounds = [[timing() for timing in timings] for _ in range(3)]
    alone, nifti, dicom = map(statistics.median, zip(*rounds, strict=True))
    older = run(*command(model, scans, "--precision", "float32"), ONEDNN_MAX_CPU_ISA="AVX2").seconds
    interfaces = [nifti, *(run(*call).seconds for call in calls(model, scans)[1:])]
    return [
        f"`{network}`",
        classes,
        f"{stock:.0f} s",
        *(f"{seconds:.1f} s, {stock / seconds:.0f}x" for seconds in (*interfaces, older)),
        f"{argmax_first / nifti:.0f}x",
        f"{dicom / nifti - 1:+.0%}",
        f"{1 - alone / nifti:.0%}",
    ]


def memory_row(folder, network, classes):
    model = abdomens.trained(folder, network, classes)
    _, short = (run(*command(model, folder / "one")) for _ in range(2))
    return [f"`{network}`", classes, short, *through_each(model, folder / "long")]


def head_neck_rows(folder, dataset):
    peer, model = folder / "head_neck/peer", folder / "head_neck/s_mlp"
    for path in (peer, model):
        if not path.exists():
            accuracy.train(path.name, dataset, path, 10)
    scans = dataset / "imagesTs"
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        seconds = measure(accuracy.PEER, "predict", dataset, peer, theirs).seconds
        measure(*command(model, scans), ours)
        dice = [statistics.mean(accuracy.dice_by_structure(masks, dataset).values()) for masks in (theirs, ours)]
    times = [one.seconds for one in through_each(model, scans)]
    yield ["Time", f"{seconds:.1f} s", *(f"{own:.1f} s, {seconds / own:.1f}x" for own in times)]
    yield ["Dice", *(f"{value:.3f}" for value in dice), "", ""]


def start_up_rows():
    with tempfile.TemporaryDirectory() as series:
        phantom.write_series(phantom.abdomen(0, (64, 64, 100))[0], Path(series), 0)
        yield ["`slicewise --help`", f"{measure(*SLICEWISE, '--help').seconds:.2f}"]
        yield [
            "`slicewise convert`, 64 x 64 x 100",
            f"{run(*SLICEWISE, 'convert', series, '--output_dir').seconds:.2f}",
        ]


def main(folder, head_neck, networks, classes, quick):
    os.environ["SLICEWISE_CACHE"] = str(folder / "cache")
    if not (folder / "long/0.nii.gz").exists():
        # Elsewhere, since a child's peak memory starts from its parent's.
        with multiprocessing.Pool(1) as pool:
            pool.apply(abdomens.write_scans, [folder])
    ratios = ["Command on AVX2", "Over argmax first", "DICOM and SEG", "Outside the network"]
    speeds = (speed_row(folder, network, count, quick) for count, network in itertools.product(classes, networks))
    print_table(["Network", "Classes", "Stock", *NAMES, *ratios], speeds)
    sizes = [*((network, 14) for network in networks), (networks[0], 100)]
    memory = (memory_row(folder, *size) for size in sizes)
    print_table(["Network", "Classes", "200 slices, command", *(f"1,000 slices, {name}" for name in NAMES)], memory)
    print_table(["`head_neck`", "3D U-Net", *NAMES], head_neck_rows(folder, head_neck))
    print_table(["Start-up", "Seconds"], start_up_rows())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("head_neck", type=Path)
    parser.add_argument("networks", nargs="*", default=Bundle.templates())
    parser.add_argument("--classes", nargs="*", type=int, default=[14, 2], choices=[2, 14])
    parser.add_argument("--quick", action="store_true", help="the stock pipelines do one scan, which counts five times")
    main(**vars(parser.parse_args()))
