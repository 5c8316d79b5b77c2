"""One data set, written in each layout and with each ordinary oddity, gives the same labels and geometry."""

import json

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from support import reoriented, save_nifti, slicewise, small_case, voxels, write_annotated

from slicewise_data.datasets import open_dataset
from slicewise_data.datasets.case import Case, patient_in
from slicewise_data.datasets.phantom import LABELS
from slicewise_data.datasets.splits import split
from slicewise_data.datasets.survey import read_as, survey

CASES = {f"case_{seed}": small_case(seed) for seed in (1, 2, 10)}
DECLARED = {"0": "background", **LABELS}


def pairs(root, image="images/{}.nii.gz", label="labels/{}.nii.gz"):
    for name, (volume, labels) in CASES.items():
        save_nifti(volume.voxels[0], volume.affine, root / image.format(name))
        save_nifti(labels.voxels, labels.affine, root / label.format(name))
    return [{"image": image.format(name), "label": label.format(name)} for name in CASES]


def decathlon(root):
    training = pairs(root, "imagesTr/{}.nii.gz", "labelsTr/{}.nii.gz")
    (root / "dataset.json").write_text(json.dumps({"labels": DECLARED, "modality": {"0": "CT"}, "training": training}))


def nnunet(root):
    pairs(root, "imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii.gz")
    labels = {name: int(value) for value, name in DECLARED.items()}
    (root / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": labels}))


def masks_folder(root):
    pairs(root, "Images/{}.NII.GZ".lower(), "masks/{}_mask.nii")
    (root / "images").rename(root / "Images")
    (root / "Images/case_1.nii.gz").rename(root / "Images/CASE_1.NII.GZ")
    (root / "Images/._case_2.nii.gz").write_bytes(b"resource fork")


def per_structure(root):
    for number, (name, (volume, labels)) in enumerate(CASES.items()):
        save_nifti(volume.voxels[0], volume.affine, root / name / "ct.nii.gz")
        for value, structure in LABELS.items():
            spelling = structure.title().replace("_", " ") if number == 1 else structure
            save_nifti(
                np.uint8(labels.voxels == value), labels.affine, root / name / f"segmentations/{spelling}.nii.gz"
            )


def table(root):
    lines = [
        "Our cases",
        "Label; Image",
        *(f"{pair['label']}; {pair['image']}" for pair in pairs(root, "ä/{}.nii", "b/{}.nii")),
        ";",
    ]
    (root / "pairs.csv").write_text("\r\n".join(lines).replace("ä/", "a\u0308\\"), encoding="utf-8-sig")


def datalist(root):
    first, *others = pairs(root, "a/{}/scan.nii.gz", "b/{}.nii.gz")
    (root / "list.json").write_text(json.dumps({"training": others, "validation": [first]}))


def itk(root):
    pairs(root)
    for path in list(root.glob("*/*.nii.gz")):
        suffix = ".mha" if path.parent.name == "images" else ".nrrd"
        sitk.WriteImage(sitk.ReadImage(path), str(path).replace(".nii.gz", suffix))
        path.unlink()


def slicer(root):
    pairs(root)
    for path in list(root.glob("labels/*")):
        # Two layers, cropped to the segments, as Slicer saves overlapping ones.
        whole = sitk.ReadImage(path)[2:, 3:, :]
        layers = sitk.Compose(sitk.Mask(whole, whole <= 2), sitk.Mask(whole, whole > 2))
        for number, (value, name) in enumerate(LABELS.items()):
            for key, text in (("Name", name), ("LabelValue", value), ("Layer", int(value > 2))):
                layers.SetMetaData(f"Segment{number}_{key}", str(text))
        sitk.WriteImage(layers, str(path).replace(".nii.gz", ".seg.nrrd"))
        path.unlink()


def oddities(root):
    for name, (volume, labels) in CASES.items():
        image = nib.Nifti1Image(volume.voxels[0][..., None].astype(np.float32), None)
        image.set_qform(volume.affine, 1)
        (root / "images").mkdir(exist_ok=True)
        nib.save(image, root / "images" / f"{name}_größe.nii")
        array, affine = reoriented(labels.voxels * np.float32(0.99999), labels.affine, (2, 0, 1), (True, False, True))
        affine[0, 1] += 1e-3
        save_nifti(array, affine, root / "labels" / f"{name}_gro\u0308ße.nii.gz")


def rtstruct(root):
    for seed, (name, case) in enumerate(CASES.items()):
        write_annotated(root / name, *case, seed)


def seg(root):
    for seed, (name, case) in enumerate(CASES.items()):
        write_annotated(root / name, *case, seed, "seg")


def synapse(root):
    (root / "train_npz").mkdir()
    for name, (volume, labels) in CASES.items():
        for number, (image, label) in enumerate(zip(volume.voxels[0].T, labels.voxels.T, strict=True)):
            np.savez(root / "train_npz" / f"{name}_slice{number}.npz", image=image, label=label.astype(np.float32))


def synapse_volumes(root):
    for name, (volume, labels) in CASES.items():
        with h5py.File(root / f"{name}.npy.h5", "w") as file:
            file["image"], file["label"] = volume.voxels[0].T, labels.voxels.T


NAMED = [decathlon, nnunet, per_structure, slicer, rtstruct, seg]


@pytest.mark.parametrize("write", [*NAMED, masks_folder, table, datalist, itk, oddities, synapse, synapse_volumes])
def test_every_layout_gives_the_same_data(write, tmp_path):
    write(tmp_path)
    dataset = open_dataset(tmp_path)
    surveyed = survey(dataset)
    assert (surveyed.problems, surveyed.uncontoured, len(dataset.cases)) == ([], {}, 3)
    values = {name: value for value, name in surveyed.labels.items()}
    for case in dataset.cases:
        image, labels = read_as(case, surveyed.labels)
        ((original, drawn),) = (pair for pair in CASES.values() if np.array_equal(pair[0].voxels, image.voxels))
        assert image.space == "array" or np.allclose(image.affine, original.affine, atol=1e-3)
        for value, name in LABELS.items():
            assert np.array_equal(labels.voxels == (values[name] if write in NAMED else value), drawn.voxels == value)


def test_check_lists_every_problem_at_once(tmp_path):
    nnunet(root := tmp_path / "data")
    volume, labels = CASES["case_1"]
    for name in ("unlabelled", "far", "undeclared", "forms", "blurred", "cut", "offset"):
        save_nifti(volume.voxels[0] + 1200 * (name == "offset"), volume.affine, root / f"imagesTr/{name}_0000.nii.gz")
    far = labels.affine + np.eye(4, k=3) * 900
    for name, array, affine in (
        ("far", labels.voxels, far),
        ("undeclared", labels.voxels * 3, labels.affine),
        ("blurred", labels.voxels * np.float32(0.5), labels.affine),
        *((name, labels.voxels, labels.affine) for name in ("orphan", "forms", "cut", "offset")),
    ):
        save_nifti(array, affine, root / f"labelsTr/{name}.nii.gz")
    image = nib.Nifti1Image(volume.voxels[0], volume.affine)
    image.set_qform(volume.affine * [-1, 1, 1, 1], 1)
    image.set_sform(volume.affine, 1)
    nib.save(image, root / "imagesTr/forms_0000.nii.gz")
    (cut := root / "imagesTr/cut_0000.nii.gz").write_bytes(cut.read_bytes()[:5000])

    result = slicewise("check", root, "--output_dir", tmp_path / "out")
    causes = dict(line.strip().split(": ", 1) for line in result.err.splitlines()[1:])
    expected = {
        "far": "does not overlap",
        "undeclared": "6, 9, 12",
        "forms": "qform and sform",
    }
    expected |= {"blurred": "whole number", "orphan": "no image", "cut": "cut", "offset": "Hounsfield"}
    assert result.status == 1 and causes.keys() == expected.keys()
    assert all(words in causes[case] for case, words in expected.items())
    training = slicewise("train", "s_mlp", "--dataset_dir", root, "--output_dir", tmp_path / "m")
    assert (training.status, training.err) == (1, result.err) and not (tmp_path / "m").exists()


def test_check_explains_the_plan_and_draws_every_case(dataset, tmp_path):
    out = slicewise("check", dataset, "--output_dir", tmp_path).succeeded().out
    assert all(words in out for words in ("is CT", "sees values from", "never mirrors", "voxels are", "patches of"))
    assert (tmp_path / "check.html").read_text().count("<img") == 6


def test_a_structure_without_a_file_is_unknown_and_an_empty_one_is_absent(tmp_path):
    per_structure(tmp_path)
    (tmp_path / "case_1/segmentations/spleen.nii.gz").unlink()
    volume, labels = CASES["case_10"]
    save_nifti(0 * labels.voxels, volume.affine, tmp_path / "case_10/segmentations/spleen.nii.gz")
    surveyed = survey(open_dataset(tmp_path))
    assert {case: [surveyed.labels[value] for value in values] for case, values in surveyed.uncontoured.items()} == {
        "case_1": ["spleen"]
    }
    assert list(survey(open_dataset(tmp_path), ["Liver"]).labels.values()) == ["liver"]


def test_nan_voxels_become_the_lowest_value(tmp_path):
    from slicewise_data.formats import read_volume

    array = np.arange(8, dtype=np.float32).reshape(2, 2, 2) + 5
    array[1, 1] = np.nan, np.inf
    assert read_volume(save_nifti(array, np.eye(4), tmp_path / "x.nii")).voxels.ravel().tolist() == [
        5,
        6,
        7,
        8,
        9,
        10,
        5,
        5,
    ]


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_convert_turns_annotations_into_label_maps(kind, tmp_path):
    volume, labels = CASES["case_1"]
    write_annotated(tmp_path / "in", volume, labels, 0, kind)
    slicewise("convert", tmp_path / "in", "--output_dir", tmp_path / "out").succeeded()
    (path,) = (tmp_path / "out").glob("*/labels.nii.gz")
    values = {name: int(value) for value, name in json.loads(path.with_name("labels.json").read_text()).items()}
    assert all(np.array_equal(voxels(path) == values[name], labels.voxels == value) for value, name in LABELS.items())


def test_splits_are_seeded_and_keep_patients_together():
    names = [f"patient{number:03d}_frame{frame}" for number in range(20) for frame in (1, 12)]
    cases = [Case(name, (), None, patient_in(name)) for name in names]
    folds = [split(cases, fold=fold)[1] for fold in range(5)]
    assert sorted(case.name for fold in folds for case in fold) == sorted(names)
    for training, validation in (split(cases), split(cases, fold=3)):
        assert validation and not {case.patient for case in training} & {case.patient for case in validation}
    assert split(cases) == split(cases) != split(cases, seed=1)
    assert [len(part) for part in split(cases[1:3])] == [1, 1]


def test_data_package_never_imports_torch():
    from support import python

    code = (
        "import importlib, pkgutil, sys, slicewise_data as d;"
        "[importlib.import_module(m.name) for m in pkgutil.walk_packages(d.__path__, 'slicewise_data.')];"
        "print({'torch', 'monai', 'slicewise'} & set(sys.modules))"
    )
    assert python("-c", code).succeeded().out.strip() == "set()"
