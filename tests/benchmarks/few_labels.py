"""Dice on the test cases after training on few or partial labels, beside a run of the same length to compare with.

    python few_labels.py FOLDER DATA... [--rows slices scribbles unlabelled] [--minutes M] [--alone] [-- TRAIN OPTIONS]

Each DATA is a folder that holds some of btcv, chaos_t2 and head_neck. FOLDER gets the derived data sets and the models.
A model that is there already is scored again, not trained again.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from accuracy import dice_by_structure, train
from measure import print_table

from slicewise_data.datasets import open_dataset

sys.path.append(str(Path(__file__).parents[1]))
from partial_labels import every_few_slices, scribbled

IGNORE = 100
LABELLED = 5


def derived(source, target, change=None, count=None):
    """A copy of a data set with labels for its first `count` training cases, and `change` applied to each of them."""
    dataset, pairs = open_dataset(source), []
    for number, case in enumerate(sorted(dataset.cases, key=lambda case: case.name)):
        (image, label), is_labelled = case.files, count is None or number < count
        pair = {"image": f"{'imagesTr' if is_labelled else 'unlabelled'}/{case.name}.nii.gz"}
        (target / pair["image"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image, target / pair["image"])
        if is_labelled:
            pairs.append(pair | {"label": f"labelsTr/{case.name}.nii.gz"})
            drawn = nib.load(label)
            values = np.asarray(drawn.dataobj).astype(np.uint8)
            (target / "labelsTr").mkdir(exist_ok=True)
            changed = change(values, number) if change else values
            nib.save(nib.Nifti1Image(changed, drawn.affine), target / pairs[-1]["label"])
    labels = {0: "background", **dataset.names, IGNORE: "ignore"}
    description = {"modality": dict(enumerate(dataset.modalities)), "labels": labels, "training": pairs}
    (target / "dataset.json").write_text(json.dumps(description))
    return target


def slices(source, folder):
    sparse = derived(source, folder, lambda labels, number: every_few_slices(labels, 5, number % 5))
    return {"every fifth slice": (sparse, []), "all labels": (source, [])}


def scribbles(source, folder):
    strokes = derived(source, folder, lambda labels, _: scribbled(labels, IGNORE))
    return {"scribbles": (strokes, []), "all labels": (source, [])}


def unlabelled(source, folder):
    few = derived(source, folder, count=LABELLED)
    return {"5 labelled and the rest unlabelled": (few, ["--unlabelled", few / "unlabelled"]), "5 labelled": (few, [])}


ROWS = {
    "slices": (slices, "btcv", 10),
    "scribbles": (scribbles, "chaos_t2", 10),
    "unlabelled": (unlabelled, "head_neck", 20),
}


def rows(arguments, options):
    for row in arguments.rows:
        runs, name, minutes = ROWS[row]
        source = next((data / name for data in arguments.data if (data / name).is_dir()), None)
        if source is None:
            sys.exit(f"none of the data folders holds {name}")
        minutes = arguments.minutes or minutes
        pair = list(runs(source, arguments.folder / row).items())
        for labels, (dataset, own_options) in pair[:1] if arguments.alone else pair:
            model = arguments.folder / f"{name}_{labels.replace(' ', '_')}_{minutes:g}"
            if not (model / "models/model.pt").exists():
                train("s_mlp", dataset, model, minutes, [*own_options, *options])
            dice = dice_by_structure(model, source)
            yield [f"`{name}`", labels, f"{minutes:g}", f"{np.mean(list(dice.values())):.3f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--minutes", type=float, help="of each run; by default 10, 10 and 20")
    parser.add_argument("--alone", action="store_true", help="leave out the runs to compare with")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    print_table(["Data", "Labels", "Minutes", "Dice"], rows(parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]))
