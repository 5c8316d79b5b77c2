"""A data set's structures, as `check` shows them and as training takes them."""

import csv
import html
import json
from dataclasses import replace

import numpy as np
import pytest
from browser import listing
from support import BRIEF, reoriented, rows, save_nifti, slicewise, small_case

from slicewise_data.core.structures import Traits
from slicewise_data.datasets import Case, Dataset, open_dataset, phantom
from slicewise_data.datasets.survey import read_as, survey

SPELLINGS = [("Liver", "Kidney_R", "Kidney_L"), ("Liver", "Rt Kidney", "Lt Kidney"), ("LIVER", "Kidney_R", "Kidney_L")]


@pytest.fixture
def clinic(tmp_path):
    """Three patients, with a body outline, a couch and a margin. The last has no margin."""
    for seed, names in enumerate(SPELLINGS):
        image, labels = small_case(seed)
        masks = dict(zip(names, (labels[1], labels[3], labels[4]), strict=True))
        masks |= {"BODY": image.voxels[0] > -500, "CouchSurface": np.indices(image.shape)[1] == 34}
        if seed < 2:
            masks["Liver +5mm"] = labels[1] | np.roll(labels[1], 1, axis=0)
        save_nifti(image.voxels[0], image.affine, tmp_path / f"data/p{seed}/ct.nii.gz")
        for name, mask in masks.items():
            save_nifti(mask.astype(np.uint8), image.affine, tmp_path / f"data/p{seed}/segmentations/{name}.nii.gz")
    return tmp_path / "data"


def edit_table(path, **changes):
    """Change cells by the row's name and save as a European spreadsheet does. None deletes a row."""
    table = {row["name"]: row for row in rows(path)}
    for name, cells in changes.items():
        table[name] = cells and table.get(name, {}) | cells
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, ["name", "aliases", "colour", "type", "train"], delimiter=";")
        writer.writeheader()
        writer.writerows(filter(None, table.values()))


def in_memory(*cases, change=lambda image, number: image):
    """A data set of phantoms, each with its first organs under these names."""
    made = []
    for number, names in enumerate(cases):
        image, labels = small_case(number)
        named = dict(enumerate(names, start=1))
        pair = change(image, number), labels.renumbered({value: value for value in named}, named)
        made.append(Case(f"case_{number}", (), lambda _, pair=pair: pair, f"case_{number}"))
    return Dataset("test", made)


def test_check_joins_spellings_leaves_the_couch_out_and_says_so(clinic, tmp_path):
    out = slicewise("check", clinic, "--output_dir", tmp_path).succeeded().out
    assert [(row["name"], row["aliases"], row["type"], row["train"]) for row in rows(tmp_path / "structures.csv")] == [
        ("BODY", "BODY", "EXTERNAL", "yes"),
        ("Kidney_L", "Kidney_L; Lt Kidney", "", "yes"),
        ("Kidney_R", "Kidney_R; Rt Kidney", "", "yes"),
        ("Liver", "Liver; LIVER", "", "yes"),
        ("Liver +5mm", "Liver +5mm", "", "yes"),
        ("CouchSurface", "CouchSurface", "SUPPORT", "no"),
    ]
    assert "Taken as Kidney_L: Lt Kidney." in out and "couches or markers: CouchSurface." in out
    assert "No problems found." not in out
    patient, *_, liver, margin, _, _ = listing(tmp_path / "check.html")["lines"][-1]["cells"]
    labels = small_case(2)[1]
    assert (patient, round(liver), margin) == ("p2", round(labels[1].sum() * labels.voxel_ml), None)


def test_an_edited_table_is_kept_and_takes_effect_in_training(clinic, tmp_path):
    out, name = tmp_path / "a, b", "=Nieren <b>ß"
    table = out / "structures.csv"
    slicewise("check", clinic, "--output_dir", out).succeeded()
    edit_table(
        table,
        Kidney_L={"name": name, "aliases": "Kidney_L; Lt Kidney; Kidney_R; Rt Kidney", "colour": "0 0 255"},
        Kidney_R=None,
        Liver={"aliases": "Liver", "type": "organ"},
        LIVER={"name": "LIVER", "train": "no"},
        BODY={"train": "FALSE"},
    )
    before = table.read_bytes()
    unused = slicewise("check", clinic, "--output_dir", out).succeeded()
    assert "was not used" in unused.out + unused.err
    slicewise("check", clinic, "--output_dir", out, "--structures", table).succeeded()
    assert table.read_bytes() == before and html.escape(name) in (out / "check.html").read_text("utf-8")

    slicewise(
        "train", "s_mlp", "--dataset_dir", clinic, "--output_dir", tmp_path / "m", "--structures", table, *BRIEF
    ).succeeded()
    plan = json.loads((tmp_path / "m/configs/plan.json").read_text())
    assert plan["labels"] == {"1": name, "2": "Liver", "3": "Liver +5mm"}
    assert (plan["traits"]["1"]["colour"], plan["traits"]["2"]["type"]) == ([0, 0, 255], "ORGAN")

    surveyed = survey(dataset := open_dataset(clinic), [str(table)])
    labels, drawn = read_as(dataset.cases[2], surveyed.labels, surveyed.traits)[1], small_case(2)[1]
    assert labels.names == {1: name} and np.array_equal(labels[1], drawn[3] | drawn[4])
    assert surveyed.prints["p2"].structures[1].voxels == labels[1].sum() and surveyed.uncontoured["p2"] == {2, 3}

    slicewise("check", clinic, "--output_dir", tmp_path / "again", "--structures", table).succeeded()
    assert survey(dataset, [str(tmp_path / "again/structures.csv")]).labels == surveyed.labels


def test_a_table_names_and_merges_the_values_of_nameless_labels(tmp_path):
    for seed in range(2):
        image, labels = small_case(seed)
        save_nifti(image.voxels[0], image.affine, tmp_path / f"data/images/{seed}.nii")
        save_nifti(labels.voxels, image.affine, tmp_path / f"data/labels/{seed}.nii")
    slicewise("check", tmp_path / "data", "--output_dir", tmp_path).succeeded()
    table = tmp_path / "structures.csv"
    edit_table(table, label_1={"name": "liver"}, label_2=None, label_3={"name": "kidneys"}, label_4={"name": "kidneys"})
    surveyed = survey(dataset := open_dataset(tmp_path / "data"), [str(table)])
    assert surveyed.labels == {1: "liver", 3: "kidneys"} and "has them: label_2." in " ".join(surveyed.notes())
    found = read_as(dataset.cases[1], surveyed.labels, surveyed.traits)[1]
    assert np.array_equal(found.voxels, np.array([0, 1, 0, 3, 3])[labels.voxels])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name,colour\nLiver,blurple", ["line 2", "blurple"]),
        ("name,train\nLiver,maybe", ["line 2", "maybe"]),
        ("name,type\nLiver,ORGN", ["line 2", "ORGAN"]),
        ("name\nLivre", ["line 2", "Livre"]),
        ("name,aliases\nLiver,Kidney_L\nKidney_L,", ["line 3", "line 2", "Kidney_L"]),
        ("name,train\nLiver,no", ["no structure to train"]),
        ("organ\nLiver", ["header"]),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(text, words, clinic, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    slicewise("check", clinic, "--output_dir", tmp_path, "--structures", tmp_path / "t.csv").refused(*words, status=1)


def test_structures_are_chosen_in_any_spelling(clinic, tmp_path):
    surveyed = survey(open_dataset(clinic), ["left_kidney", "couch surface"])
    assert list(surveyed.labels.values()) == ["CouchSurface", "Kidney_L"] and not surveyed.uncontoured
    slicewise("check", clinic, "--output_dir", tmp_path, "--structures", "Livr").refused("did you mean 'Liver'")


def test_two_spellings_in_one_file_are_two_structures_everywhere():
    dataset = in_memory(["Cord", "SpinalCord"], ["spinal_cord"], ["CORD"])
    surveyed = survey(dataset)
    assert {entry.spellings for entry in surveyed.entries} == {("Cord", "CORD"), ("SpinalCord", "spinal_cord")}
    only = survey(dataset, ["Cord"])
    assert read_as(dataset.cases[1], only.labels, only.traits)[1].names == {}


def test_types_and_colours_come_from_the_files_and_a_small_body_is_no_outline():
    dataset = in_memory(["tumour", "body", "Z1"], ["tumour", "body", "Z1"])
    for case in dataset.cases:
        case.read(None)[1].traits.update({1: Traits(colour=(1, 2, 3), type="GTV"), 3: Traits(type="MARKER")})
    surveyed = survey(dataset)
    assert surveyed.labels == {1: "body", 2: "tumour"}
    assert surveyed.traits == {1: Traits(), 2: Traits(colour=(1, 2, 3), type="GTV")}
    assert survey(in_memory(["Fiducials"])).labels == {1: "Fiducials"}


def test_notes_of_the_readers_are_grouped():
    dataset = in_memory(*[["liver"]] * 8)
    dataset.notes.append("A folder was left out.")
    for number, case in enumerate(dataset.cases):
        case.read(None)[1].notes.append(f"{case.name}.nii.gz was moved by {number}.5 mm")
    assert survey(dataset).notes() == [
        "A folder was left out.",
        "In case_0: case_0.nii.gz was moved by 0.5 mm. "
        "Likewise in case_1, case_2, case_3, case_4, case_5, case_6 and 1 more.",
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda image: replace(image, affine=np.diag([0.1, 0.1, 0.1, 1]) @ image.affine), "other units"),
        (lambda image: replace(image, voxels=image.voxels / 400), "Hounsfield"),
        (lambda image: replace(image, voxels=image.voxels + 1000), "Hounsfield"),
        (lambda image: replace(image, voxels=np.where(image.voxels < -900, -2000, image.voxels + 1024)), "Hounsfield"),
    ],
)
def test_one_case_in_other_units_is_a_problem(change, words):
    dataset = in_memory(
        *[["liver", "spleen"]] * 3, change=lambda image, number: change(image) if number == 1 else image
    )
    ((case, cause),) = survey(dataset).problems
    assert case == "case_1" and words in cause


def test_duplicate_scans_are_problems_even_in_another_form(tmp_path):
    phantom.write_case(tmp_path, "Ts", "held_back", *small_case(1))
    for name, seed in (("a", 0), ("b", 1)):
        phantom.write_case(tmp_path, "Tr", name, *small_case(seed))
    image, labels = small_case(0)
    for folder, array in (("imagesTr", image.voxels[0].astype(np.float32)), ("labelsTr", labels.voxels)):
        save_nifti(*reoriented(array, image.affine, (1, 2, 0), (True, False, False)), tmp_path / folder / "c.nii.gz")
    pairs = [{"image": f"imagesTr/{name}.nii.gz", "label": f"labelsTr/{name}.nii.gz"} for name in "abc"]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": pairs}))
    result = slicewise("check", tmp_path, "--output_dir", tmp_path / "out")
    assert result.status == 1 and "c: it is a duplicate of the scan a" in result.err
    assert "held_back: this test case is a duplicate of the training scan b" in result.err
