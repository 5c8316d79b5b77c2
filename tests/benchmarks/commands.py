"""Each command through each of its interfaces: its time and its peak memory.

    python commands.py FOLDER [INPUT:COMMAND...] [--data DATA] [--every_interface]

With no INPUT:COMMAND, this runs the rows that have a target. `btcv` and `planning` are real scans in the folder DATA.
`many` is 300 synthetic series of 64 x 64 x 32, and `long` a synthetic CT of 512 x 512 x 1,000.
FOLDER keeps the inputs and the briefly trained models for the next run. Put a model at FOLDER/btcv/model to use that.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import requests
from interfaces import NAMES, bundle, calls
from measure import SLICEWISE, Run, measure, print_table

from slicewise.store.bundle import SHIPPED
from slicewise_data.core.files import write_json

TARGETS = (
    *("btcv:segment", "btcv:evaluate", "planning:segment", "many:around"),
    *("long:segment", "long:label", "long:compare"),
)
# The number of scans, the shape that is drawn, and how often it is repeated end to end.
SYNTHETIC = {"many": (300, (64, 64, 32), 1), "long": (1, (512, 512, 100), 10)}
STEPS, COMPARING_MINUTES, PORT = 10, 4, 8765
TRAIN = f"import sys, slicewise; slicewise.train('s_mlp', sys.argv[1], sys.argv[2], minutes=10, steps={STEPS})"
EVALUATE = "import sys, slicewise; slicewise.evaluate(*sys.argv[1:])"
# `segment` as it is, but for the network, whose first answer is used for all series.
AROUND = """
import copy, sys
from slicewise.cli import main
from slicewise.inference.model import Model
predict, first = Model.predict, []
def predict_once(*arguments):
    first[:] = first or [predict(*arguments)]
    return copy.deepcopy(first[0])
Model.predict = predict_once
main(["segment", sys.argv[1], sys.argv[2], "--min_confidence", "0", "--output_dir", sys.argv[3]])
"""


@dataclass
class Inputs:
    model: Path
    labelled: Path
    scans: Path


def write_synthetic(folder, count, shape, repeats):
    """A data set of two to eight cases, and `count` scans as DICOM."""
    import numpy as np

    from slicewise_data.datasets import phantom

    pairs = []
    for seed in range(max(count, 2)):
        image, labels = phantom.abdomen(500 + seed, shape)
        image, labels = (
            replace(image, voxels=np.tile(image.voxels, repeats)),
            labels.moved(lambda layer: np.tile(layer, repeats), labels.affine),
        )
        if seed < count:
            phantom.write_series(image, folder / "dicom" / str(seed), seed)
        if seed < 8:
            pairs.append(phantom.write_case(folder / "labelled", "Tr", str(seed), image, labels))
    described = {"modality": {0: "CT"}, "labels": {0: "background", **labels.names}, "training": pairs}
    write_json(folder / "labelled/dataset.json", described)


def inputs_of(name, folder, data):
    """Make what is missing. `long` and `planning` are segmented with the model of `many`."""
    if name in SYNTHETIC:
        found = Inputs(folder / "many/model", folder / name / "labelled", folder / name / "dicom")
        for needed in {name, "many"}:
            if not (folder / needed / "labelled/dataset.json").exists():
                # Elsewhere, since a child's peak memory starts from its parent's.
                with multiprocessing.Pool(1) as pool:
                    pool.apply(write_synthetic, (folder / needed, *SYNTHETIC[needed]))
        training = folder / "many/labelled"
    elif name == "btcv":
        found, training = Inputs(folder / "btcv/model", data / "btcv", data / "btcv/imagesTs"), data / "btcv"
    else:
        found, training = Inputs(folder / "many/model", data / "planning/chest/dicom", folder / "planning"), None
        inputs_of("many", folder, data)
        found.scans.mkdir(exist_ok=True)
        for part in ("chest", "neck"):
            with contextlib.suppress(FileExistsError):
                (found.scans / part).symlink_to(data / "planning" / part / "dicom")
    if not found.model.exists():
        length = ["--minutes", 10, "--steps", 200]
        measure(*SLICEWISE, "train", "s_mlp", "--dataset_dir", training, "--output_dir", found.model, *length)
    # The first use of a model converts it.
    measure("-c", "import sys, slicewise; slicewise.load(sys.argv[1])", found.model)
    return found


def label_request(model, studies):
    """From the server's start to the first mask."""
    url, began = f"http://127.0.0.1:{PORT}", time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        call = [sys.executable, *SLICEWISE, "label", model, "--studies", studies, "--port", str(PORT)]
        server = subprocess.Popen(call, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            image = None
            while not image and server.poll() is None:
                time.sleep(0.1)
                with contextlib.suppress(requests.ConnectionError):
                    image = requests.post(f"{url}/activelearning/random", json={}).json()["id"]
            form = {"params": json.dumps({"result_extension": ".nrrd", "min_confidence": 0})}
            requests.post(f"{url}/infer/{model.name}?image={image}&output=image", data=form).raise_for_status()
        finally:
            os.kill(server.pid, signal.SIGKILL)
        return Run(time.perf_counter() - began, os.wait4(server.pid, 0)[2].ru_maxrss / 1024, "")


def calls_of(name, inputs):
    """By interface: Python's arguments, which an output folder will follow."""
    model, labelled = inputs.model, inputs.labelled
    length = ["--dataset_dir", labelled, "--minutes", 10, "--steps", STEPS, "--output_dir"]
    training = bundle("training", SHIPPED / "s_mlp/configs/train.json", labelled, "--settings#steps", STEPS)
    by_name = {
        "check": [[*SLICEWISE, "check", labelled, "--output_dir"]],
        "convert": [[*SLICEWISE, "convert", inputs.scans, "--output_dir"]],
        "around": [["-c", AROUND, model, inputs.scans]],
        "segment": calls(model, inputs.scans, take_all=True),
        "evaluate": [
            [*SLICEWISE, "evaluate", model, "--dataset_dir", labelled, "--output_dir"],
            ["-c", EVALUATE, model, labelled],
            bundle("evaluation", model / "configs/evaluate.json", labelled),
        ],
        "train": [[*SLICEWISE, "train", "s_mlp", *length], ["-c", TRAIN, labelled], training],
        "compare": [[*SLICEWISE, "compare", "--dataset_dir", labelled, "--minutes", COMPARING_MINUTES, "--output_dir"]],
    }
    return dict(zip(NAMES, by_name[name], strict=False))


def rows(folder, data, wanted, every_interface):
    made = {source: inputs_of(source, folder, data) for source in dict.fromkeys(source for source, _ in wanted)}
    for source, name in wanted:
        if name == "label":
            yield [f"`{source}`", "`label`", "HTTP", label_request(made[source].model, made[source].scans)]
            continue
        title = "`segment` without the network" if name == "around" else f"`{name}`"
        for interface, call in calls_of(name, made[source]).items():
            if every_interface or source == "long" or interface == NAMES[0]:
                # Training writes beside its output folder too.
                with tempfile.TemporaryDirectory() as output:
                    yield [f"`{source}`", title, interface, measure(*call, Path(output, "out"))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("rows", nargs="*", default=TARGETS)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), default="data")
    parser.add_argument("--every_interface", action="store_true")
    options = parser.parse_args()
    os.environ["SLICEWISE_CACHE"] = str(options.folder / "cache")
    table = rows(options.folder, options.data, [row.split(":") for row in options.rows], options.every_interface)
    print_table(["Input", "Command", "Interface", "Time and memory"], table)
