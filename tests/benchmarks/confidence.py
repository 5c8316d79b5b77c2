"""How well a model's confidence foretells its Dice, which scans it turns down, and what judging costs.

    python confidence.py MODEL DATASET [OTHER...]

DATASET has the model's own test cases. Each OTHER is a file or folder of further scans, whose fate is listed.
"""

import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from measure import print_table
from scipy.stats import spearmanr

import slicewise
from slicewise.inference import segmenter
from slicewise.inference.evidence import Witness
from slicewise_data.datasets import open_dataset
from slicewise_data.datasets.inputs import find_inputs
from slicewise_data.datasets.survey import read_as

SPOILT_CASES = 3


def spoilt_copies(scan):
    values, random = scan.voxels[0].astype(np.float32), np.random.default_rng(0)
    arrays = {
        "offset by 1024": values + 1024,
        "8-bit, full range": np.rint((values - values.min()) / np.ptp(values) * 255),
        "8-bit, windowed": np.rint(((values + 160) / 400).clip(0, 1) * 255),
        "standardised": (values - values.mean()) / values.std(),
        "material map": np.where(values > -200, 0.4 * (values - 30), 0) + random.normal(0, 3, values.shape),
        "noise": random.normal(values.mean(), values.std(), values.shape),
        "constant": np.full(values.shape, 40.0),
    }
    for name, array in arrays.items():
        yield name, slicewise.Volume(array.astype(np.float32), scan.affine, "CT")
    yield "in metres", slicewise.Volume(values, np.diag([1e-3, 1e-3, 1e-3, 1]) @ scan.affine, "CT")


def other_coverage(scan):
    depth = scan.shape[2]
    for name, part in (("one half", slice(depth // 2)), ("the other half", slice(depth // 2, None))):
        yield name, slicewise.Volume(scan.voxels[..., part], scan.affine)


def fate(model, scan):
    try:
        model.segment(scan)
    except slicewise.SlicewiseError:
        return "skipped"
    return "done"


class Stopwatch:
    """Adds up the processor time of the functions that judge, in whichever thread they run."""

    seconds = 0.0

    def around(self, owner, name):
        function = getattr(owner, name)

        def timed(*arguments):
            began = time.thread_time()
            result = function(*arguments)
            self.seconds += time.thread_time() - began
            return result

        return mock.patch.object(owner, name, timed)


def main(bundle, dataset, others):
    model, lenient = slicewise.load(bundle), slicewise.load(bundle, min_confidence=0)
    expected, real, fates, watch, total = [], [], {}, Stopwatch(), 0.0
    for number, case in enumerate(open_dataset(dataset).test_cases):
        scan, truth = read_as(case, model.labels)
        with (
            watch.around(Witness, "see"),
            watch.around(Witness, "evidence"),
            watch.around(segmenter, "judge"),
            watch.around(segmenter, "implausibility"),
        ):
            began = time.process_time()
            try:
                mask = model.segment(scan)
            except slicewise.SlicewiseError:
                mask = None
            total += time.process_time() - began
        fates.setdefault("own test scans", Counter())["done" if mask else "skipped"] += 1
        mask = mask or lenient.segment(scan)
        pairs = [(truth[value], mask[value]) for value in truth.boxes | mask.boxes]
        real.append(np.mean([2 * (one & other).sum() / (one.sum() + other.sum()) for one, other in pairs]))
        expected.append(mask.confidence)
        if number < SPOILT_CASES:
            for name, copy in (*spoilt_copies(scan), *other_coverage(scan)):
                fates.setdefault(name, Counter())[fate(model, copy)] += 1
    for other in others:
        fates[str(other)] = Counter(fate(model, item.read()) for item in find_inputs(other) if not item.error)
    figures = [np.mean(real), spearmanr(expected, real).statistic, np.abs(np.subtract(expected, real)).mean()]
    row = [*(f"{figure:.3f}" for figure in figures), f"{watch.seconds / (total - watch.seconds):.1%}"]
    print_table(["Dice", "Spearman", "Mean error", "More processor time"], [row])
    print_table(["Scans", "Done", "Skipped"], [[name, n["done"], n["skipped"]] for name, n in fates.items()])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), [Path(other) for other in sys.argv[3:]])
