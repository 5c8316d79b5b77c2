"""Helpers that several test modules share."""

import contextlib
import csv
import io
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import nibabel as nib
import numpy as np
import pydicom
import pytest

from slicewise.cli import main
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import phantom

ARCHITECTURES = ["swin_unet", "acsnet", "s_mlp", "cdca_deeplab"]
# Settings for a run that only has to finish.
BRIEF = ["--steps", "2", "--batch_size", "2", "--pretrained", "false", "--plan", "patch_size=[32,32]"]


@dataclass
class Result:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *words, status=2):
        assert (self.status, len(self.err.strip().splitlines())) == (status, 1), self.err
        assert all(word in self.err for word in words), self.err
        return self


def slicewise(*arguments):
    """The command line, in this process, which spares each test the seconds of importing torch."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    logging.getLogger("slicewise").handlers.clear()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tool(name):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"])  # noqa: PTH120
    return shutil.which(name, path=path) or unavailable(f"{name} is not installed")


def rows(path):
    with (path / "results.csv" if path.is_dir() else path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def save_nifti(array, affine, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def values_at(image, ras_points):
    """The nearest voxel of a nibabel image to each point."""
    indices = np.rint(nib.affines.apply_affine(np.linalg.inv(image.affine), ras_points)).astype(int)
    assert (indices >= 0).all()
    return np.asarray(image.dataobj)[tuple(indices.T)]


def small_case(seed, shape=(36, 36, 14)):
    return phantom.abdomen(seed, shape)


def reoriented(array, affine, axes, flips):
    """The same scan with its axes stored in another order and direction."""
    image = nib.Nifti1Image(array, affine).as_reoriented(np.column_stack([axes, np.where(flips, -1, 1)]))
    return np.asarray(image.dataobj), image.affine


def write_study(folder, seed, shape=(72, 72, 36), **tags):
    """A phantom as DICOM, with `tags` set in each file, or removed where None. Returns its UID."""
    uid = phantom.write_series(phantom.abdomen(seed, shape)[0], folder, seed)
    edit(
        folder,
        lambda dataset, _: [dataset.pop(k, None) if v is None else setattr(dataset, k, v) for k, v in tags.items()],
    )
    return uid


def edit(folder, change):
    for number, path in enumerate(sorted(folder.glob("*.dcm"))):
        dataset = pydicom.dcmread(path)
        change(dataset, number)
        dataset.save_as(path)


def write_annotated(folder, image: Volume, labels: Structures, seed, kind="rtstruct"):
    from slicewise_data.datasets.inputs import find_inputs
    from slicewise_data.dicom.derived import DerivedMask, Producer
    from slicewise_data.dicom.rtstruct_writer import write_rtstruct
    from slicewise_data.dicom.seg_writer import write_seg

    phantom.write_series(image, folder, seed)
    (item,) = find_inputs(folder)
    write = write_seg if kind == "seg" else write_rtstruct
    write(DerivedMask(item.series, labels, Producer("0", "test")), folder / kind)
