"""The ways to segment a folder, each as a whole process that is given its output folder last."""

import tempfile

from measure import SLICEWISE, measure

NAMES = ("Command", "Python API", "`monai.bundle run`")
_API = """
import sys, pathlib
import slicewise
model = slicewise.load(sys.argv[1])
for scan in pathlib.Path(sys.argv[2]).iterdir():
    model.segment(scan).save(f"{sys.argv[3]}/{scan.name.partition('.')[0]}.nii.gz")
"""


def run(*arguments, **environment):
    with tempfile.TemporaryDirectory() as output:
        return measure(*arguments, output, **environment)


def command(model, source, *options):
    return [*SLICEWISE, "segment", model, source, *options, "--output_dir"]


def bundle(workflow, config, source, *options):
    where = ["--config_file", config, "--dataset_dir", source]
    return ["-m", "monai.bundle", "run", workflow, *where, *options, "--output_dir"]


def calls(model, source):
    """One for each of `NAMES`."""
    return (
        command(model, source),
        ["-c", _API, model, source],
        bundle("inference", model / "configs/inference.json", source),
    )


def through_each(model, source):
    return [run(*call) for call in calls(model, source)]
