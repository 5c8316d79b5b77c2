"""The ways to segment a folder, each as a whole process that is given its output folder last."""

import tempfile

from measure import SLICEWISE, measure

NAMES = ("Command", "Python API", "`monai.bundle run`")
_API = """
import sys, pathlib
import slicewise
model = slicewise.load(sys.argv[1], min_confidence={limit})
for scan in pathlib.Path(sys.argv[2]).iterdir():
    model.segment(scan).save(pathlib.Path(sys.argv[3], scan.name.partition(".")[0] + ".nii.gz"))
"""


def run(*arguments, **environment):
    with tempfile.TemporaryDirectory() as output:
        return measure(*arguments, output, **environment)


def command(model, source, *options):
    return [*SLICEWISE, "segment", model, source, *options, "--output_dir"]


def bundle(workflow, config, source, *options):
    where = ["--config_file", config, "--dataset_dir", source]
    return ["-m", "monai.bundle", "run", workflow, *where, *options, "--output_dir"]


def calls(model, source, take_all=False):
    """One for each of `NAMES`. With `take_all`, no scan is turned down."""
    options = ["--min_confidence", 0] if take_all else []
    return (
        command(model, source, *options),
        ["-c", _API.format(limit=0 if take_all else None), model, source],
        bundle("inference", model / "configs/inference.json", source, *options),
    )
