"""What a dense CRF does to a model's Dice on its validation cases. It needs `pip install pydensecrf2`.

python crf.py MODEL DATASET
"""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
from pydensecrf import densecrf, utils

import slicewise
from slicewise.metrics.scores import dice
from slicewise_data.datasets import open_dataset
from slicewise_data.datasets.splits import split
from slicewise_data.datasets.survey import read_as


def refined(image, probabilities, reach, weight):
    """Krähenbühl and Koltun's smoothness and appearance kernels in 3D, with five mean-field steps."""
    crf, standard = densecrf.DenseCRF(image.size, len(probabilities)), (image - image.mean()) / image.std()
    crf.setUnaryEnergy(utils.unary_from_softmax(probabilities))
    crf.addPairwiseEnergy(utils.create_pairwise_gaussian([1] * 3, image.shape), compat=weight)
    crf.addPairwiseEnergy(utils.create_pairwise_bilateral([reach] * 3, [0.3], standard[..., None], 3), compat=weight)
    return np.argmax(crf.inference(5), axis=0).reshape(image.shape)


if __name__ == "__main__":
    model, cases = slicewise.load(sys.argv[1]), []
    for case in split(open_dataset(Path(sys.argv[2])).cases, 0, None, 5, False)[1]:
        volume, labels = read_as(case, model.labels)
        maps = [found for _, found in model.segment_with_probabilities(volume)[1]]
        cases.append((volume.voxels[0].astype(np.float32), np.stack([1 - sum(maps), *maps]), labels.voxels))
    print("| Reach, voxels | Weight | Dice | Seconds per million voxels |\n|---|---|---|---|")
    for reach, weight in [(2, 0), *itertools.product((2, 5), (0.5, 2))]:
        began, scores = time.perf_counter(), []
        for image, probabilities, truth in cases:
            classes = refined(image, probabilities, reach, weight)
            scores += [dice(truth == value, classes == number) for value, number in model.plan.class_of.items()]
        cost = (time.perf_counter() - began) / sum(image.size for image, *_ in cases) * 1e6
        print(f"| {reach} | {weight} | {np.mean(scores):.4f} | {cost:.1f} |", flush=True)
