"""Which file of a case is its scan, which are its labels, and what they are called."""

import json
from os.path import normpath

import numpy as np
import pytest
from support import save_nifti, slicewise, small_case, write_annotated

from slicewise_data import formats
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.datasets import open_dataset, phantom
from slicewise_data.datasets.survey import read_as, survey

SHAPE = (12, 12, 6)
ORGAN, TUMOUR, NODE = np.zeros((3, *SHAPE), np.uint8)
ORGAN[1:7, 1:9, 1:5], TUMOUR[2:4, 2:5, 2:4], NODE[8:11, 3:6, 1:4] = 1, 1, 1
MAP = ORGAN + 2 * NODE
AFFINE = np.diag([2.0, 2, 3, 1])


def write(root, files, cases="ab"):
    """`files` maps each name, where {} stands for the case, to its voxels, or to None for a scan."""
    for case in cases:
        for name, array in files.items():
            scan = np.random.default_rng(list(f"{case}{name}".encode())).integers(0, 250, SHAPE).astype(np.uint8)
            save_nifti(scan if array is None else array, AFFINE, root / normpath(f"{case}/{name.format(case)}.nii.gz"))
    return root


def structures(root, index=0):
    """A case's masks by name, as training would get them."""
    dataset = open_dataset(root)
    surveyed = survey(dataset)
    assert not surveyed.problems
    labels = read_as(dataset.cases[index], surveyed.labels, surveyed.traits)[1]
    return {name: labels[value].astype(np.uint8).tolist() for value, name in labels.names.items()}


def expected(**masks):
    return {name: mask.tolist() for name, mask in masks.items()}


@pytest.mark.parametrize(
    "label", ["GT", "Untitled", "{}_seg", "drawn by {}", "Segmentation-label", "masks/final", "labels/{}"]
)
@pytest.mark.parametrize("image", ["image", "{}", "3 Thorax 1.0 B31f"])
def test_a_label_map_under_any_name(image, label, tmp_path):
    write(tmp_path, {image: None, label: ORGAN}, "a")
    write(tmp_path, {image: None, label: MAP}, "b")
    assert structures(tmp_path, 1) == expected(label_1=ORGAN, label_2=NODE)
    assert structures(tmp_path, 0)["label_1"] == ORGAN.tolist()


def test_a_lone_mask_is_the_structure_that_it_names(tmp_path):
    assert structures(write(tmp_path, {"ct": None, "{}_liver": ORGAN * 255})) == expected(liver=ORGAN)


@pytest.mark.parametrize("labels", [{"label": MAP}, {"organ": ORGAN, "tumour": TUMOUR}, {"masks/organ": ORGAN}])
def test_a_second_image_is_left_out_and_listed(labels, tmp_path):
    write(tmp_path / "with", {"ct": None, "pet": None, "dose": ORGAN * np.float32(1.7), **labels})
    assert structures(tmp_path / "with") == structures(write(tmp_path / "without", {"ct": None, **labels}))
    assert "a/dose.nii.gz, a/pet.nii.gz" in open_dataset(tmp_path / "with").notes[0]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"ct": None, "GT": MAP, "mask": ORGAN}, "which of GT.nii.gz, mask.nii.gz"),
        ({"ct": None, "labels/a": ORGAN, "masks/a": ORGAN}, "both labels/ and masks/"),
        ({"t1": None, "t2": None, "seg": MAP}, "both t1.nii.gz and t2.nii.gz"),
        ({"ct": None, "organs": MAP, "tumour": TUMOUR}, "organs.nii.gz holds 2 different values"),
    ],
)
def test_a_folder_with_two_readings_is_refused(files, words, tmp_path):
    result = slicewise("check", write(tmp_path / "in", files), "--output_dir", tmp_path / "out")
    assert result.status == 1 and words in result.err


def test_scans_with_a_label_each_stay_with_their_patient(tmp_path):
    write(tmp_path, {"{}_4d": None, "{}_ED": None, "{}_ED_gt": MAP, "{}_late": None, "{}_late_gt": MAP})
    dataset = open_dataset(tmp_path)
    assert [(case.name, case.patient) for case in dataset.cases] == [
        (f"{patient}_{scan}", patient) for patient in "ab" for scan in ("ED", "late")
    ]
    assert "a_4d" in dataset.notes[0] and len(open_dataset(tmp_path / "a").cases) == 2


def test_two_spellings_in_one_case_are_two_structures(tmp_path):
    write(tmp_path, {"ct": None, "masks/Lung-GTV": ORGAN - TUMOUR, "masks/Lung GTV": TUMOUR})
    assert structures(tmp_path) == expected(**{"Lung-GTV": ORGAN - TUMOUR, "Lung GTV": TUMOUR})


def test_dicom_beside_mask_files(tmp_path):
    volume, labels = small_case(1)
    phantom.write_series(volume, tmp_path / "chest/dicom", 1)
    for value, name in phantom.LABELS.items():
        mask = Structures(np.uint8(labels.voxels == value), labels.affine)
        formats.write_labels(mask, tmp_path / f"chest/masks/{name}.nrrd")
    right = expected(**{name: np.uint8(labels.voxels == value) for value, name in phantom.LABELS.items()})
    assert structures(tmp_path) == structures(tmp_path / "chest") == right


def converted(root, case, label_map, names):
    write(root, {"image": None, "labels": label_map}, [case])
    (root / case / "labels.json").write_text(json.dumps(names))


def test_converted_cases_are_matched_by_name_and_kept_with_their_patient(tmp_path):
    converted(tmp_path, "1.1", MAP, {1: "liver", 2: "spleen"})
    converted(tmp_path, "1.2", NODE, {1: "spleen"})
    converted(tmp_path, "1.3", NODE + 2 * ORGAN, {1: "Spleen", 2: "liver"})
    converted(tmp_path, "1.4", NODE, {1: "spleen"})
    write(tmp_path, {"image": None}, ["1.5"])
    patients = {"1.1": "P1", "1.2": "P1", "1.3": "***", "1.4": "***", "1.5": "P1"}
    lines = ["input,status,output,patient_id", *(f"{uid},done,{uid},{id_}" for uid, id_ in patients.items())]
    (tmp_path / "results.csv").write_text("\n".join(lines))
    assert structures(tmp_path, 0) == structures(tmp_path, 2) == expected(liver=ORGAN, spleen=NODE)
    assert structures(tmp_path, 1) == expected(spleen=NODE)
    dataset = open_dataset(tmp_path)
    assert [case.patient for case in dataset.cases] == ["P1", "P1", "1.3", "1.4"] and "1.5/" in dataset.notes[0]


def test_converted_files_that_disagree_are_refused(tmp_path):
    converted(tmp_path, "a", MAP, {1: "liver"})
    converted(tmp_path, "b", MAP, {1: "liver", 2: "spleen"})
    write(tmp_path, {"structures/liver": ORGAN - TUMOUR, "structures/spleen": NODE}, "b")
    causes = dict(survey(open_dataset(tmp_path)).problems)
    assert "holds 2, which" in causes["a"] and "one of them was edited" in causes["b"]


def nnunet(root, labels, label_map, listed=False):
    write(root, {"../imagesTr/{}_0000": None, "../labelsTr/{}": label_map})
    description = {"channel_names": {"0": "T1"}, "labels": labels}
    if listed:
        description["training"] = [
            {"image": f"imagesTr/{n}_0000.nii.gz", "label": f"labelsTr/{n}.nii.gz"} for n in "ab"
        ]
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def test_each_region_is_a_whole_structure(tmp_path):
    nnunet(tmp_path, {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, ORGAN + TUMOUR + 3 * NODE)
    assert structures(tmp_path) == expected(whole=ORGAN, core=TUMOUR)
    assert np.array_equal(open_dataset(tmp_path).cases[0].read(None)[1].ignored, NODE)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("labels", [{"organ": 1, "ignore": 255}, {"0": "background", "1": "organ", "255": "Ignore"}])
def test_ignore_works_in_every_description(labels, listed, tmp_path):
    nnunet(tmp_path, labels, ORGAN + 255 * NODE, listed)
    assert structures(tmp_path) == expected(organ=ORGAN)
    assert np.array_equal(open_dataset(tmp_path).cases[0].read(None)[1].ignored, NODE)


def test_what_convert_writes_reads_as_its_dicom_does(tmp_path):
    for seed, names in enumerate((["cord", "cord +3mm", "a/b"], ["body", "cord"])):
        volume, labels = small_case(seed)
        masks = [(name, (labels.voxels > 0) & (labels.voxels <= 4 - number)) for number, name in enumerate(names)]
        drawn = Structures.from_masks(masks, labels.shape, labels.affine, {"cord": Traits(colour=(9, 8, 7))})
        write_annotated(tmp_path / f"in/{seed}", volume, drawn, seed)
    slicewise("convert", tmp_path / "in", "--output_dir", tmp_path / "out", "--slices", "png").succeeded()
    originals = {case.name: case for case in open_dataset(tmp_path / "in").cases}
    cases = open_dataset(tmp_path / "out").cases
    assert {case.name: case.patient for case in cases} == {name: case.patient for name, case in originals.items()}
    for case in cases:
        found, original = case.read(None)[1], originals[case.name].read(None)[1]
        assert found.names == original.names and len(found.layers) > 1
        assert found.colour_of(found.value_of("cord")) == (9, 8, 7)
        assert all(np.array_equal(found[value], original[value]) for value in found.names)
