"""The bundles as MONAI sees them, and that every interface gives the same mask."""

import json
import shutil
from pathlib import Path

import monai.bundle
import numpy as np
import pytest
from monai.bundle import ConfigWorkflow
from support import ARCHITECTURES, BRIEF, dice, python, rows, slicewise, voxels

import slicewise as api
from slicewise.inference.torch_runtime import load_network
from slicewise.store.bundle import Bundle


def monai_run(run_id, bundle, config, *options, **keywords):
    return python(
        "-m", "monai.bundle", "run", run_id, "--config_file", bundle / f"configs/{config}.json", *options, **keywords
    )


@pytest.mark.parametrize("name", [*ARCHITECTURES, "hippocampus_mr"])
def test_bundle_passes_monais_checks(name):
    bundle = Bundle.find(name)
    for config, kind in (("train", "train"), ("inference", "infer")):
        workflow = ConfigWorkflow(str(bundle.config_file(config)), workflow_type=kind)
        workflow.initialize()
        assert workflow.check_properties() == [] and workflow.bundle_root == str(bundle.root)
    monai.bundle.verify_net_in_out(
        "network_def", str(bundle.config_file("metadata")), str(bundle.config_file("inference"))
    )


@pytest.mark.parametrize("config", ["train", "inference", "evaluate"])
def test_templates_differ_only_in_network_and_recipe(config):
    assert Bundle.templates() == sorted(ARCHITECTURES)
    first, *others = (
        Bundle.find(name).config(config) | {"network_def": None, "recipes": None} for name in ARCHITECTURES
    )
    assert all(other == first for other in others)


def test_monai_trains_from_any_folder_into_a_name_that_looks_like_a_number(dataset, tmp_path):
    options = ["--dataset_dir", dataset, "--output_dir", "./1.20", "--settings#steps", 2, "--plan#window", "bone,lung"]
    options += ["--settings#batch_size", 2]
    monai_run("training", Bundle.find("s_mlp").root, "train", *options, cwd=tmp_path).succeeded()
    assert len(Bundle(tmp_path / "1.20").plan().channels) == 2


def test_moved_bundle_gives_one_mask_through_every_interface(model, export, dataset, tmp_path):
    moved = shutil.copytree(model, tmp_path / "else where" / model.name)
    source = shutil.copytree(export / "study_30", tmp_path / "in/dicom").parent
    shutil.copy(dataset / "imagesTs/unseen_20.nii.gz", source)
    monai_run(
        "inference", moved, "inference", "--dataset_dir", source, "--output_dir", "monai", cwd=tmp_path
    ).succeeded()
    slicewise("segment", model, source, "--output_dir", tmp_path / "cli").succeeded()
    assert rows(tmp_path / "monai") == rows(tmp_path / "cli") and len(list(tmp_path.glob("monai/*/*.dcm"))) == 2
    for scan, pattern in (("dicom", "*/mask.nii.gz"), ("unseen_20.nii.gz", "*.nii.gz")):
        expected = api.load(moved).segment(source / scan).voxels
        for folder in ("monai", "cli"):
            assert expected.any() and np.array_equal(voxels(next((tmp_path / folder).glob(pattern))), expected)


def test_python_checks_a_data_set(dataset, tmp_path):
    assert len(api.check(dataset, tmp_path).labels) == 4 and (tmp_path / "check.html").is_file()


def test_evaluate_config_scores(model, dataset, tmp_path):
    monai.bundle.run(
        config_file=str(model / "configs/evaluate.json"), dataset_dir=str(dataset), output_dir=str(tmp_path)
    )
    assert all(float(row["dice"]) > 0.7 for row in rows(tmp_path / "summary.csv"))


@pytest.mark.parametrize(
    ("config", "overrides", "words"),
    [
        ("train", {"epochs": 5}, "use --settings#epochs"),
        ("train", {"window": "lung"}, "use --plan#window"),
        ("train", {"max_epochs": 5}, "use --train#trainer#max_epochs"),
        ("train", {"learning_rat": 5}, "did you mean 'settings#learning_rate'"),
        ("train", {"output_dir": 1.2}, "start the path with ./"),
        ("train", {"minuts": 5}, "did you mean 'minutes'"),
        ("train", {"train#trainer#max_epoch": 5}, "train#trainer#max_epochs"),
        ("train", {"settings#learning_rat": 1}, "learning_rate"),
        ("train", {"plan#spacing": "fine"}, "spacing"),
        ("train", {"network_def#width": 3}, "widths"),
        ("train", {"minutes": "five"}, "--minutes"),
        ("train", {"dataset_dir": "nowhere"}, "does not exist"),
        ("train", {"run_id": "trainig"}, "did you mean 'training'"),
        ("inference", {}, "template"),
        ("evaluate", {}, "template"),
    ],
)
def test_wrong_config_calls_get_one_line_before_any_work(config, overrides, words, dataset, tmp_path, capsys):
    arguments = {"dataset_dir": str(dataset), "output_dir": str(tmp_path / "out")} | overrides
    with pytest.raises(SystemExit) as stop:
        monai.bundle.run(config_file=str(Bundle.find("s_mlp").config_file(config)), **arguments)
    assert stop.value.code == 2 and words in capsys.readouterr().err.splitlines()[-1] and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train s_mlp --datset_dir D --output_dir O", "did you mean '--dataset_dir'"),
        ("train smlp --dataset_dir D --output_dir O", "did you mean 's_mlp'"),
        ("train s_mlp --dataset_dir nowhere --output_dir O", "does not exist"),
        ("train s_mlp --dataset_dir D --output_dir O --minutes 0", "above 0"),
        ("train s_mlp --dataset_dir D --output_dir O --plan window=lungs", "did you mean 'lung'"),
        ("train s_mlp --dataset_dir D --output_dir O --recipe papers", "did you mean 'paper'"),
        ("train s_mlp --dataset_dir D --output_dir O --device gpu", "unknown device"),
        ("segment s_mlp D --output_dir O", "template"),
        ("segment hippocampus_mr nowhere --output_dir O", "does not exist"),
        ("segment hippocampus_mr D --output_dir O --formats nifty", "did you mean 'nifti'"),
        ("label s_mlp --studies D --output_dir O", "--labels"),
        ("segmnt", "invalid choice"),
    ],
)
def test_wrong_commands_get_one_line_before_any_work(arguments, words, dataset, tmp_path):
    slicewise(*({"D": dataset, "O": tmp_path / "out"}.get(word, word) for word in arguments.split())).refused(words)
    assert not list(tmp_path.iterdir())


def test_label_names_are_never_run_as_config_code(dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    description = json.loads((data / "dataset.json").read_text())
    description["labels"] |= {"1": "$import nonesuch", "2": "%nowhere", "3": "@nothing"}
    (data / "dataset.json").write_text(json.dumps(description))
    slicewise("train", "s_mlp", "--dataset_dir", data, "--output_dir", tmp_path / "m", *BRIEF).succeeded()
    workflow = ConfigWorkflow(str(tmp_path / "m/configs/inference.json"), workflow_type="infer")
    workflow.initialize()
    assert workflow.check_properties() == []
    for config in ("train", "inference", "evaluate"):
        Bundle(tmp_path / "m").check_trusted(config)


def mean_dice(model, dataset, output, count=None):
    """Of the first `count` test cases, or of all."""
    (source := output.with_name("scans")).mkdir()
    labels = sorted((dataset / "labelsTs").iterdir())[:count]
    for path in labels:
        shutil.copyfile(dataset / "imagesTs" / path.name, source / path.name)
    slicewise("segment", model, source, "--output_dir", output).succeeded()
    pairs = [(voxels(path), voxels(output / path.name)) for path in labels]
    return np.mean([dice(truth == value, mask == value) for truth, mask in pairs for value in (1, 2)])


def test_shipped_model_is_small_credited_and_accurate(public_data, tmp_path):
    root = Bundle.find("hippocampus_mr").root
    assert sum(path.stat().st_size for path in root.rglob("*")) < 2e6
    assert all(words in (root / "LICENSE").read_text() for words in ("CC BY-SA 4.0", "Vanderbilt"))
    assert mean_dice("hippocampus_mr", public_data / "hippocampus", tmp_path / "out") > 0.875


@pytest.mark.parametrize(("name", "expected"), [("format_1", 0.9029), ("format_2", 0.9066), ("format_3", 0.8452)])
def test_stored_bundles_still_give_their_masks(name, expected, public_data, tmp_path):
    root, dataset = Path(__file__).with_name(name), public_data / "hippocampus"
    assert mean_dice(root, dataset, tmp_path / "cli", 6) == pytest.approx(expected, abs=0.002)
    scan = min((dataset / "imagesTs").iterdir())
    mask = voxels(tmp_path / "cli" / scan.name)
    monai.bundle.run(
        config_file=str(root / "configs/inference.json"),
        output_dir=str(tmp_path / "monai"),
        min_confidence=0,
        **{"dataset#data": [str(scan)]},
    )
    assert np.array_equal(voxels(tmp_path / "monai" / scan.name), mask)
    assert np.array_equal(api.load(root).segment(scan).voxels, mask)
    # As MONAI Label's stock app runs it.
    parser = monai.bundle.ConfigParser()
    parser.read_config(root / "configs/inference.json")
    parser["bundle_root"] = str(root)
    data = parser.get_parsed_content("preprocessing")({"image": str(scan)})
    data["pred"] = parser.get_parsed_content("inferer")(data["image"][None], load_network(Bundle(root)))[0]
    assert dice(parser.get_parsed_content("postprocessing")(data)["pred"].numpy()[0] == 1, mask == 1) > 0.99
