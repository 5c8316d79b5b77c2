"""inference.json is the truth: stock MONAI parts work in its slots, and an edited one runs only when trusted."""

import json
import os
import shutil
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
from support import dice, python, reoriented, rows, save_nifti, slicewise, voxels

import slicewise as api
from slicewise.inference.torch_runtime import load_network
from slicewise.store.bundle import Bundle
from slicewise_data.datasets import phantom

OURS = "slicewise.transforms.dictionary"
LOAD = {"_target_": f"{OURS}.LoadVolumed", "keys": "image"}
GRID = {"_target_": f"{OURS}.ToModelGridd", "keys": "image", "model": "@model"}
FINISH = {"_target_": f"{OURS}.FinishLabelsd", "keys": "pred", "model": "@model"}
PATCH = "$@model.plan.patch_size"


def pre(name, **arguments):
    return {"_target_": name, "keys": "image", **arguments}


def post(name, **arguments):
    return {"_target_": name, "keys": "pred", **arguments}


def steps(before=(LOAD, GRID), after=(FINISH,), **inferer):
    chosen = {"preprocessing#transforms": list(before), "postprocessing#transforms": list(after)}
    return chosen | ({"inferer": inferer} if inferer else {})


SOFTMAX, ARGMAX = post("Activationsd", softmax=True), post("AsDiscreted", argmax=True)
INVERT = post("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=False)
LPI = pre("Orientationd", axcodes="LPI")
STOCK_LOAD = [pre("LoadImaged"), pre("EnsureChannelFirstd")]
SLICES = pre(f"{OURS}.ToSlicesd", neighbours="$@model.plan.neighbours")


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """Stored in an order and direction that no transform leaves as they are."""
    image = phantom.abdomen(20)[0]
    stored = reoriented(image.voxels[0], image.affine, [1, 2, 0], [True, False, True])
    return save_nifti(*stored, tmp_path_factory.mktemp("scan") / "scan.nii.gz")


@pytest.fixture(scope="module")
def usual(model, scan):
    return api.load(model).segment(scan)


@pytest.fixture(scope="module")
def layered(model, tmp_path_factory):
    """The model with gaps in its values, and with its first structure again in a layer of its own."""
    from slicewise.training.publish import TrainedModel, publish

    source, network = Bundle(model), load_network(Bundle(model))
    old, weights = source.plan(), network.state_dict()
    labels = {10 * value: name for value, name in old.labels.items()}
    plan = old.model_copy(update={"labels": labels | {7: "twin"}, "layers": [list(labels), [7]]})
    plan = plan.model_copy(update={"keep_largest": [], "closing": [], "traits": {}})
    for key in (network.output_bias, network.output_bias.replace("bias", "weight")):
        weights[key] = weights[key].unflatten(0, (old.out_channels, -1))[[*range(old.out_channels), 0, 1]].flatten(0, 1)
    definition = source.network_definition() | {"out_channels": plan.out_channels}
    output = tmp_path_factory.mktemp("layered") / "model"
    publish(TrainedModel(source, definition, plan, weights, {}), output)
    return output


def edited(bundle, folder, changes, config="inference"):
    path = shutil.copytree(bundle, folder / "edited") / f"configs/{config}.json"
    parser = monai.bundle.ConfigParser(json.loads(path.read_text()))
    parser.update(changes)
    path.write_text(json.dumps(parser.get()))
    return folder / "edited"


def run(bundle, source, output, config="inference", **overrides):
    # MONAI writes into the overrides that it is given.
    arguments = json.loads(json.dumps(overrides)) | {"dataset_dir": source and str(source), "output_dir": str(output)}
    monai.bundle.run(config_file=str(bundle / f"configs/{config}.json"), **arguments)


def least_dice(found, usual):
    return min(dice(found == value, usual.voxels == value) for value in usual.names)


@pytest.mark.parametrize(
    ("changes", "least"),
    [
        (steps([LOAD, GRID, pre("Orientationd", axcodes="LAS"), pre("Flipd", spatial_axis=1)]), 0.999),
        (steps([*STOCK_LOAD, pre("Flipd", spatial_axis=0), GRID], [FINISH, INVERT]), 0.999),
        (steps([pre("LoadImaged"), GRID], [SOFTMAX, FINISH, post("Orientationd", axcodes="SAL")]), 0.99),
        (steps([LOAD, pre("Spacingd", pixdim=[3, 3, 3]), pre("CropForegroundd", source_key="image"), GRID]), 0.8),
        (steps([LOAD, GRID, pre("BorderPadd", spatial_border=[1, 0, 5, 2, 0, 3], mode="edge")]), 0.9),
        (steps([LOAD, pre("Orientationd", axcodes="RAS"), GRID], [SOFTMAX, INVERT, ARGMAX]), 0.97),
        (steps(_target_="SimpleInferer"), 0.85),
        (steps([LOAD, GRID, LPI], _target_="SliceInferer", roi_size=PATCH, spatial_dim=2), 0.85),
        (steps(after=[SOFTMAX, ARGMAX], _target_="SlidingWindowInferer", roi_size=[4, 64, 64]), 0.85),
        (steps([LOAD, GRID, SLICES], [INVERT, FINISH], _target_="SlidingWindowInferer", roi_size=PATCH), 0.85),
    ],
)
def test_stock_parts_leave_the_mask_in_its_place(changes, least, model, scan, usual, tmp_path):
    run(model, scan, tmp_path, **changes)
    assert least_dice(voxels(tmp_path / scan.name), usual) > least
    assert np.array_equal(nib.load(tmp_path / scan.name).affine, nib.load(scan).affine)


def test_each_slot_has_its_effect_through_every_way_in(model, scan, usual, tmp_path):
    half = pre("SpatialCropd", roi_start=[0, 0, 0], roi_end=[999, 999, usual.shape[2] // 2])
    inferer = {"_target_": "SliceInferer", "roi_size": PATCH, "sw_batch_size": 8}
    changes = steps([LOAD, half, GRID], [FINISH, post("LabelFilterd", applied_labels=[1])], **inferer)
    bundle = edited(model, tmp_path, changes | {"min_confidence": 0})
    run(bundle, scan, tmp_path / "monai")
    slicewise("segment", bundle, scan, "--output_dir", tmp_path / "cli", "--trust_config").succeeded()
    found = api.load(bundle, trust_config=True).segment(scan).voxels
    assert set(np.unique(found)) == {0, 1} and not found[..., usual.shape[2] // 2 :].any()
    assert all(np.array_equal(voxels(tmp_path / way / scan.name), found) for way in ("monai", "cli"))
    assert rows(tmp_path / "monai") == rows(tmp_path / "cli")
    own = api.load(
        edited(bundle, tmp_path / "own", {"inferer": Bundle(model).config("inference")["inferer"]}), trust_config=True
    )
    assert not np.array_equal(own.segment(scan).voxels, found)


def test_an_edit_redoes_finished_scans(model, scan, usual, tmp_path):
    listed = {"_target_": "Dataset", "data": [{"image": str(scan)}], "transform": "@preprocessing"}
    run(model, None, tmp_path, min_confidence=0, dataset=listed)
    assert np.array_equal(voxels(tmp_path / scan.name), usual.voxels)
    darker = pre("ShiftIntensityd", offset=-9)
    run(model, scan, tmp_path, min_confidence=0, **steps([LOAD, GRID, darker]))
    assert least_dice(voxels(tmp_path / scan.name), usual) < 0.5


def test_layers_and_confidence_pass_through_the_config(layered, scan, tmp_path):
    expected = api.load(layered, min_confidence=0).segment(scan)
    assert (expected["twin"] & expected[10]).any()
    run(layered, scan, tmp_path / "monai", min_confidence=0)
    slicewise("segment", layered, scan, "--output_dir", tmp_path / "cli", "--min_confidence", 0).succeeded()
    assert rows(tmp_path / "monai") == rows(tmp_path / "cli")
    bundle = edited(layered, tmp_path, steps(after=[SOFTMAX, FINISH, post("LabelFilterd", applied_labels=[7, 10])]))
    found = api.load(bundle, min_confidence=0, trust_config=True).segment(scan)
    assert set(found.boxes) == {7, 10} and all(dice(found[value], expected[value]) > 0.999 for value in (7, 10))
    assert found.confidence == pytest.approx(expected.confidence, abs=0.01)
    with pytest.raises(api.SlicewiseError, match="overlap"):
        api.load(edited(layered, tmp_path / "argmax", steps(after=[ARGMAX])), trust_config=True).segment(scan)


def test_metadata_and_the_stock_label_app_agree_on_channels(layered, scan):
    formats = Bundle(layered).config("metadata")["network_data_format"]
    pred, names = formats["outputs"]["pred"], list(phantom.LABELS.values())
    assert pred["format"] == "classes" and pred["num_channels"] == 7
    assert pred["channel_def"] == dict(zip("0123456", ["background", *names, "background", "twin"], strict=True))
    assert formats["post_processed_outputs"]["pred"]["channel_def"]["7"] == "twin"
    parser = monai.bundle.ConfigParser()
    parser.read_config(layered / "configs/inference.json")
    parser.update({"bundle_root": str(layered), "min_confidence": 0})
    data = parser.get_parsed_content("preprocessing")({"image": str(scan)})
    data["pred"] = parser.get_parsed_content("inferer")(data["image"][None], load_network(Bundle(layered)))[0]
    for step in parser.get_parsed_content("post_transforms"):
        data = step(data)
    assert dice(data["pred"].numpy()[0] == 2, api.load(layered, min_confidence=0).segment(scan).voxels == 20) > 0.99


def test_listed_scans_reach_stock_handlers_with_their_labels(model, dataset, tmp_path):
    data = []
    for name in ("unseen_20", "unseen_21"):
        (tmp_path / name).mkdir()
        image = shutil.copy(dataset / f"imagesTs/{name}.nii.gz", tmp_path / name / "ct.nii.gz")
        data.append({"image": str(image), "label": str(dataset / f"labelsTs/{name}.nii.gz")})
    logged = {"_target_": "IgniteMetricHandler", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
    logged["metric_fn"] = {"_target_": "DiceMetric", "include_background": False, "num_classes": 5}
    changes = steps([LOAD | {"keys": ["image", "label"]}, GRID], [FINISH, post("SaveImaged", output_dir=str(tmp_path))])
    workflow = monai.bundle.create_workflow(
        config_file=str(model / "configs/inference.json"),
        output_dir=str(tmp_path / "out"),
        handlers=[{"_target_": "StatsHandler", "iteration_log": False}],
        dice=logged,
        initialize=["$@dice.attach(@evaluator, 'dice')"],
        **{"dataset#data": data, **changes},
    )
    workflow.run()
    state = workflow.parser.get_parsed_content("evaluator").state
    assert state.iteration == 2 and state.metrics["dice"] > 0.8
    assert np.array_equal(state.output[0]["pred"][0], voxels(tmp_path / "out/unseen_21/ct.nii.gz"))
    assert np.array_equal(voxels(tmp_path / "ct/ct_trans.nii.gz"), voxels(tmp_path / "out/unseen_21/ct.nii.gz"))
    assert [row["input"] for row in rows(tmp_path / "out")] == ["unseen_20/ct.nii.gz", "unseen_21/ct.nii.gz"]


def test_a_skip_keeps_its_reason(model, tmp_path):
    scan = save_nifti(np.indices((20, 20, 20), np.int16)[0] - 10, np.diag([99, 99, 9, 1]), tmp_path / "wide.nii.gz")
    with pytest.raises(SystemExit):
        run(model, scan, tmp_path / "out")
    (row,) = rows(tmp_path / "out")
    assert row["status"] == "skipped" and "mm across" in row["reason"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (steps([LOAD, pre("Transposed", indices=[0, 2, 1, 3]), GRID]), "Transposed does not update the affine"),
        (steps([LOAD, GRID, pre("ToNumpyd")]), "MetaTensor"),
        (steps(after=[FINISH, post("AsDiscreted", to_onehot=99)]), "one label map"),
        (steps(_target_="SliceInferer", roi_size=[64, 64]) | {"flips": True}, "flips"),
        ({"flip": True}, "did you mean 'flips'"),
        ({"inferer#roi_size": [64, 64]}, "inferer#roi_size"),
        ({"data": ["scan.nii.gz"]}, "use --dataset#data"),
        ({"dataset#data": ["scan.nii.gz"]}, "--dataset_dir would have no effect"),
        ({"network_def#width": 3}, "widths"),
        ({"min_confidence": 2}, "min_confidence"),
        ({"handlers": [{"_target_": "CheckpointLoader", "load_path": "x", "load_dict": {"a": 1}}]}, "CheckpointLoader"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(changes, words, model, scan, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(model, scan, tmp_path, **changes)
    reasons = [row["reason"] for row in rows(tmp_path)] if (tmp_path / "results.csv").exists() else []
    assert words in "".join([capsys.readouterr().err, *reasons]) and not (tmp_path / scan.name).exists()


def marker(folder):
    return f"$open({str(folder / 'ran')!r}, 'w').close()"


@pytest.mark.parametrize(
    "change",
    [
        lambda code: {"initialize": [code]},
        lambda code: {"network_def#squeeze": f"{code} or 2"},
        lambda code: {"handlers": [{"_target_": "StatsHandler", "iteration_log": False, "_requires_": code}]},
    ],
)
def test_code_in_a_config_runs_only_when_trusted(change, model, scan, dataset, usual, tmp_path):
    bundle, output = edited(model, tmp_path, change(marker(tmp_path))), ["--output_dir", tmp_path / "out"]
    slicewise("segment", bundle, scan, *output).refused("--trust_config")
    slicewise("evaluate", bundle, "--dataset_dir", dataset, *output).refused("--trust_config")
    slicewise("export", bundle, *output).refused("cannot carry the edit")
    with pytest.raises(api.SlicewiseError, match="trust_config"):
        api.load(bundle)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()
    assert np.array_equal(api.load(bundle, trust_config=True).segment(scan).voxels, usual.voxels)
    assert (tmp_path / "ran").exists()


def test_a_network_of_the_bundles_own_is_imported_only_when_trusted(model, scan, dataset, usual, tmp_path):
    bundle, output = edited(model, tmp_path, {"network_def#_target_": "own_net.SMLP"}), ["--output_dir", tmp_path / "o"]
    (bundle / "own_net.py").write_text(f"{marker(tmp_path)[1:]}\nfrom slicewise.networks import SMLP\n")
    slicewise("segment", bundle, scan, *output).refused("own_net.SMLP", "--trust_config")
    slicewise("export", bundle, *output).refused("--trust_config")
    slicewise("train", "s_mlp", "--dataset_dir", dataset, *output, "--finetune", bundle).refused("--trust_config")
    assert not (tmp_path / "ran").exists()
    slicewise("segment", bundle, scan, *output, "--trust_config").succeeded()
    assert least_dice(voxels(tmp_path / "o" / scan.name), usual) > 0.99


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"evaluator#formats": "seg"}, "monai.bundle run"),
        ({"flip": True}, "'flip'"),
        ({"inferer": "$nonesuch"}, "nonesuch"),
    ],
)
def test_a_trusted_edit_that_cannot_be_followed_is_refused(changes, words, model, scan, tmp_path):
    bundle = edited(model, tmp_path, changes)
    slicewise("segment", bundle, scan, "--output_dir", tmp_path / "out", "--trust_config").refused(words)


def test_plain_values_are_followed_without_trust_or_torch(model, export, usual, tmp_path):
    bundle = edited(model, tmp_path, {"precision": "float32", "formats": "nifti", "any_size": True})
    loaded = api.load(bundle, any_size=False)
    assert (loaded.precision, loaded.any_size, loaded.members[0].predict.precision) == ("float32", False, "f32")
    code = "import sys; sys.modules['torch'] = None; from slicewise.cli import main; main()"
    python("-c", code, "segment", bundle, export / "study_30", "--output_dir", tmp_path / "out").succeeded()
    assert len(list(tmp_path.glob("out/*/mask.nii.gz"))) == 1 and not list(tmp_path.glob("out/*/*.dcm"))
    with pytest.raises(api.SlicewiseError, match="differ in 'precision'"):
        api.load([bundle, model])


def test_evaluation_follows_the_edited_inference_config(model, dataset, tmp_path):
    bundle = edited(model, tmp_path, steps(after=[FINISH, post("LabelFilterd", applied_labels=[1])]))
    run(bundle, dataset, tmp_path / "monai", "evaluate")
    api.evaluate(bundle, dataset, tmp_path / "python", trust_config=True)
    scores = [[float(row["dice"]) for row in rows(tmp_path / way / "summary.csv")] for way in ("monai", "python")]
    assert scores[0] == scores[1] and scores[0][0] > 0.7 and scores[0][1] == 0


@pytest.mark.parametrize("place", ["train", "metadata", "logging"])
def test_training_from_an_edited_folder_needs_trust(place, model, dataset, tmp_path):
    bundle = edited(
        model, tmp_path, {} if place == "logging" else {"more": "$import this"}, place.replace("logging", "train")
    )
    if place == "logging":
        (bundle / "configs/logging.conf").touch()
    slicewise("train", bundle, "--dataset_dir", dataset, "--output_dir", tmp_path / "m").refused(
        place, "--trust_config"
    )
    slicewise("label", bundle, "--studies", dataset, "--output_dir", tmp_path / "m").refused(place, "--trust_config")
    with pytest.raises(api.SlicewiseError, match="trust_config"):
        api.train(bundle, dataset, tmp_path / "m")


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_3", "hippocampus_mr", *Bundle.templates()])
def test_stored_and_shipped_configs_count_as_unedited(name):
    stored = Path(__file__).with_name(name)
    bundle = Bundle.find(stored if stored.exists() else name)
    assert [bundle.edits(config) for config in ("inference", "evaluate", "train")] == [[], [], []]


def test_the_manuals_edit_runs(model, scan, usual, tmp_path):
    page = (Path(__file__).parents[2] / "docs/monai.md").read_text("utf-8")
    changes = json.loads(page.split("```json")[1].split("```")[0])
    path = edited(model, tmp_path, changes) / "configs/inference.json"
    # As an editor on Windows may save it.
    path.write_text(path.read_text(), "utf-8-sig")
    assert least_dice(api.load(path.parents[1], trust_config=True).segment(scan).voxels, usual) > 0.85


def test_the_library_leaves_its_process_as_it_was(model, scan):
    code = """
import logging, os, sys
import cv2
before = dict(os.environ)
import slicewise
slicewise.load(sys.argv[1]).segment(sys.argv[2])
assert dict(os.environ) == before and not logging.getLogger("slicewise").handlers
assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "HF_", "OPENCV_"))}
    python("-c", code, model, scan, env=environment).succeeded()
