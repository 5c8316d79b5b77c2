"""Synthetic CTs of clinical size, and models trained briefly on them. What exists in the folder is used again."""

import itertools

import numpy as np
from measure import SLICEWISE, measure

from slicewise_data.core.files import write_json
from slicewise_data.datasets import phantom
from slicewise_data.formats.nifti import write_array

SHAPE, COUNT = (512, 512, 200), 5
_SMALLER_ORGANS = (
    ("stomach", (-42, 46, 38), (38, 28, 40), -30),
    ("pancreas", (-14, 4, -14), (46, 11, 14), 70),
    ("gallbladder", (48, 62, -34), (14, 16, 22), 0),
    ("aorta", (-14, -26, 0), (12, 12, 400), 250),
    ("vena_cava", (16, -22, 0), (13, 11, 400), 140),
    ("duodenum", (22, 30, -52), (22, 12, 26), -10),
    ("colon", (-70, 44, -54), (40, 20, 24), -200),
    ("bowel", (-14, 62, -66), (24, 20, 26), 100),
    ("adrenal", (-38, -40, 34), (8, 12, 16), 60),
)
_NODULES = [
    (f"nodule_{number}", centre, (9, 9, 10), 100 + 40 * number % 500)
    for number, centre in enumerate(itertools.product(range(-90, 91, 45), range(-30, 61, 30), range(-72, 73, 36)))
]
ORGANS = {2: phantom.ORGANS[:1], 14: (*phantom.ORGANS, *_SMALLER_ORGANS), 100: _NODULES[:99]}


def write_scans(folder):
    """`nifti` and `dicom` hold the same five scans, `one` the first, and `long` five times that one end to end."""
    for name in ("nifti", "one", "long"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for seed in range(COUNT):
        image, _ = phantom.abdomen(100 + seed, SHAPE, ORGANS[14])
        write_array(image.voxels[0], image.affine, folder / "nifti" / f"{seed}.nii.gz")
        phantom.write_series(image, folder / "dicom" / str(seed), seed)
    write_array(image.voxels[0], image.affine, folder / "one" / "0.nii.gz")
    write_array(np.tile(image.voxels[0], COUNT), image.affine, folder / "long" / "0.nii.gz")


def trained(folder, network, classes):
    """The plan is that of a ten-minute run; training stops once the masks look like masks."""
    dataset, model = folder / f"dataset_{classes}", folder / f"{network}_{classes}"
    if not dataset.exists():
        cases = [phantom.abdomen(seed, (192, 192, 100), ORGANS[classes]) for seed in range(5)]
        pairs = [phantom.write_case(dataset, "Tr", str(seed), *case) for seed, case in enumerate(cases)]
        labels = {0: "background", **cases[0][1].names}
        write_json(dataset / "dataset.json", {"modality": {0: "CT"}, "labels": labels, "training": pairs})
    if not model.exists():
        length = ["--minutes", 10, "--epochs", 1, "--epoch_steps", 60 if classes == 2 else 150]
        measure(*SLICEWISE, "train", network, "--dataset_dir", dataset, "--output_dir", model, *length)
    return model
