"""Each command through each of its interfaces, on a small input and on two that are ten times the usual size.

    python commands.py FOLDER [COMMAND...]

`many` is 300 small CTs, and `long` is 512 x 512 x 2,000. FOLDER keeps them, and the model, for the next run.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import abdomens
import numpy as np
import requests
from interfaces import NAMES, bundle, command, run, through_each
from measure import SLICEWISE, Run, measure, print_table

from slicewise.store.bundle import SHIPPED
from slicewise_data.core.files import write_json
from slicewise_data.datasets import phantom

# The number of scans, the shape that is drawn, and how often it is repeated end to end.
SIZES = {"small": (2, (80, 80, 40), 1), "many": (300, (64, 64, 32), 1), "long": (2, (512, 512, 200), 10)}
STEPS = 10
TRAIN = f"import sys, slicewise; slicewise.train('s_mlp', sys.argv[1], sys.argv[2], minutes=10, steps={STEPS})"
PORT = 8765


def write_inputs(folder, size):
    """A data set, and its scans as DICOM. Of the long ones, only one is segmented, converted and scored."""
    (count, shape, repeats), pairs = SIZES[size], []
    for seed in range(count):
        image, labels = (
            replace(part, voxels=np.tile(part.voxels, repeats))
            for part in phantom.abdomen(500 + seed, shape, abdomens.ORGANS[14])
        )
        pairs.append(phantom.write_case(folder / size / "training", "Tr", str(seed), image, labels))
        if not seed or size == "many":
            phantom.write_case(folder / size / "test", "Tr", str(seed), image, labels)
            phantom.write_series(image, folder / size / "dicom" / str(seed), seed)
    described = {"modality": {0: "CT"}, "labels": {0: "background", **labels.names}}
    write_json(folder / size / "test/dataset.json", described | {"training": pairs if size == "many" else pairs[:1]})
    write_json(folder / size / "training/dataset.json", described | {"training": pairs})


def in_own_folder(*arguments):
    """Training writes beside its output folder too."""
    with tempfile.TemporaryDirectory() as folder:
        return measure(*arguments, Path(folder, "model"))


def label_request(model, studies):
    """From the server's start to the first mask."""
    url, began = f"http://127.0.0.1:{PORT}", time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        call = [sys.executable, *SLICEWISE, "label", model, "--studies", studies, "--port", str(PORT)]
        server = subprocess.Popen(call, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        image = None
        while not image and server.poll() is None:
            time.sleep(0.1)
            with contextlib.suppress(requests.ConnectionError):
                image = requests.post(f"{url}/activelearning/random", json={}).json()["id"]
        form = {"params": json.dumps({"result_extension": ".nrrd"})}
        requests.post(f"{url}/infer/{model.name}?image={image}&output=image", data=form).raise_for_status()
        os.kill(server.pid, signal.SIGKILL)
        return Run(time.perf_counter() - began, os.wait4(server.pid, 0)[2].ru_maxrss / 1024, "")


def runs(name, model, inputs):
    """By interface."""
    training, test, dicom = (inputs / part for part in ("training", "test", "dicom"))
    if name in ("check", "convert"):
        return {NAMES[0]: run(*SLICEWISE, name, training if name == "check" else dicom, "--output_dir")}
    if name == "segment":
        return dict(zip(NAMES, through_each(model, dicom), strict=True))
    if name == "label":
        return {"HTTP": label_request(model, dicom)}
    if name == "evaluate":
        return {
            NAMES[0]: run(*SLICEWISE, name, model, "--dataset_dir", test, "--output_dir"),
            NAMES[2]: run(*bundle("evaluation", model / "configs/evaluate.json", test)),
        }
    length = ["--dataset_dir", training, "--minutes", 10, "--steps", STEPS, "--output_dir"]
    if name == "compare":
        return {NAMES[0]: run(*SLICEWISE, name, *length)}
    config = SHIPPED / "s_mlp/configs/train.json"
    return {
        NAMES[0]: in_own_folder(*SLICEWISE, name, "s_mlp", *length),
        NAMES[1]: in_own_folder("-c", TRAIN, training),
        NAMES[2]: in_own_folder(*bundle("training", config, training, "--minutes", 10, "--settings#steps", STEPS)),
    }


def rows(folder, names):
    if not (model := folder / "model").exists():
        data = ["--dataset_dir", folder / "many/training", "--output_dir", model]
        measure(*SLICEWISE, "train", "s_mlp", *data, "--minutes", 10, "--steps", 300)
    run(*command(model, folder / "small/dicom"))
    for name in names:
        by_size = [runs(name, model, folder / size) for size in SIZES]
        for interface in by_size[0]:
            yield [f"`{name}`", interface, *(found[interface] for found in by_size)]


def main(folder, names):
    os.environ["SLICEWISE_CACHE"] = str(folder / "cache")
    missing = [(folder, size) for size in SIZES if not (folder / size / "training/dataset.json").exists()]
    # Elsewhere, since a child's peak memory starts from its parent's.
    with multiprocessing.Pool(2) as pool:
        pool.starmap(write_inputs, missing)
    print_table(["Command", "Interface", "Small", "Many", "Long"], rows(folder, names))


if __name__ == "__main__":
    every = ["check", "convert", "segment", "label", "evaluate", "train", "compare"]
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or every)
