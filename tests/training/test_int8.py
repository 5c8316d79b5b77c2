"""The 8-bit copy of a network: when training keeps one, and when it is what runs."""

import shutil
import sys

import numpy as np
import pytest
import torch
from filelock import FileLock
from support import dice, python, slicewise, voxels
from training_support import scores

import slicewise as api
from slicewise.inference.openvino_runtime import OpenVinoPredictor, converted
from slicewise.networks import ACSNet, SwinUnet, int8
from slicewise.plan.plan import Plan
from slicewise.system.processor import has_int8_kernels
from slicewise.training import int8_copy
from slicewise_data.datasets import phantom

pytestmark = pytest.mark.skipif(not has_int8_kernels(), reason="8-bit copies are for x86 processors")
SMALL = ["--pretrained", "false", "--network", "width=32", "--plan", "patch_size=[32,32]", "--batch_size", 4]


def train(dataset, folder, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8_copy, "_FEWEST_STEPS", 1)
        where = ["--dataset_dir", dataset, "--output_dir", folder]
        return slicewise("train", "cdca_deeplab", *where, *SMALL, *options).succeeded()


def probabilities(folder, **options):
    model = api.load(folder, device="cpu", **options)
    tiles = np.random.default_rng(0).uniform(-1, 1, (2, model.plan.in_channels, 32, 32)).astype(np.float32)
    return model.members[0].predict(tiles)


@pytest.fixture(scope="module")
def rounded(dataset, shared_folder):
    folder = shared_folder / "rounded"
    with FileLock(shared_folder / "rounded.lock"):
        if not folder.exists():
            train(dataset, folder, "--steps", 120)
    return folder


def test_the_copy_runs_by_default_in_each_interface_and_finds_the_same_organs(rounded, dataset, tmp_path):
    assert 0 <= scores(rounded)["int8_dice_lost"] <= 0.003
    assert "8-bit integers" in (rounded / "docs/README.md").read_text()
    (graph,) = rounded.glob("models/int8_*.xml")
    assert str(rounded.parent) not in graph.read_text() and sys.prefix not in graph.read_text()
    assert np.abs(probabilities(rounded) - probabilities(rounded, precision="float32")).max() > 1e-4

    scan = dataset / "imagesTs/unseen_20.nii.gz"
    quick, exact = (api.load(rounded, "cpu", name, min_confidence=0).segment(scan) for name in ("auto", "float32"))
    assert dice(quick["liver"], phantom.abdomen(20)[1]["liver"]) > 0.7
    assert 0.99 < dice(quick.voxels > 0, exact.voxels > 0) < 1

    slicewise("export", rounded, "--output_dir", tmp_path / "onnx").succeeded()
    assert np.array_equal(probabilities(tmp_path / "onnx"), probabilities(rounded))
    config = ["--config_file", rounded / "configs/inference.json", "--min_confidence", 0, "--device", "cpu"]
    config += ["--dataset_dir", scan, "--output_dir", tmp_path / "o"]
    python("-m", "monai.bundle", "run", "inference", *config).succeeded()
    assert np.array_equal(voxels(tmp_path / "o" / scan.name), quick.voxels)


@pytest.mark.parametrize("change", ["weights", "damage"])
def test_a_copy_that_is_damaged_or_of_other_weights_is_passed_over(change, rounded, tmp_path):
    folder = shutil.copytree(rounded, tmp_path / "m")
    if change == "weights":
        state = torch.load(folder / "models/model.pt")
        torch.save(state | {"head.2.bias": state["head.2.bias"].flip(0)}, folder / "models/model.pt")
    else:
        next(folder.glob("models/int8_*.bin")).write_bytes(b"cut short")
    found = probabilities(folder)
    for file in folder.glob("models/int8_*"):
        file.unlink()
    assert np.array_equal(found, probabilities(folder))


def test_a_copy_that_loses_accuracy_is_not_kept(rounded, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "_LARGEST_WEIGHT", 1)
    run = train(dataset, tmp_path / "m", "--finetune", rounded, "--steps", 1)
    assert "lose accuracy on" in run.out and "int8_dice_lost" not in scores(tmp_path / "m")
    assert [file.name for file in (tmp_path / "m/models").iterdir()] == ["model.pt"]


def test_a_fault_in_making_the_copy_does_not_cost_the_model(dataset, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(int8_copy, "in_int8", fail)
    run = train(dataset, tmp_path / "m", "--steps", 1)
    assert "no such kernel" in run.out + run.err and (tmp_path / "m/models/model.pt").is_file()


@pytest.mark.parametrize("build", [lambda: SwinUnet(1, 2, depths=(2, 1, 1, 1)), lambda: ACSNet(1, 2)])
def test_the_other_networks_keep_their_probabilities_in_integer_kernels(build):
    import openvino as ov

    torch.manual_seed(0)
    network, tiles = build(), torch.randn(8, 1, 48, 48)
    with torch.no_grad():
        # Gives BatchNorm statistics, without which an untrained network's output is nearly constant.
        for _ in range(10):
            network(tiles)
        expected = network.eval()(tiles).softmax(dim=1).numpy()
    plan = Plan(labels={1: "liver"}, modality="CT", channels=[{}], patch_size=(48, 48))
    graph = converted(int8.in_int8(network, tiles), plan)
    error = OpenVinoPredictor(graph, plan, "float32")(tiles.numpy()) - expected
    assert np.abs(error).mean() < 0.2 * expected[:, 1].std()
    steps = [step.get_rt_info() for step in ov.Core().compile_model(graph, "CPU").get_runtime_model().get_ops()]
    types = [step["runtimePrecision"].astype(str) for step in steps if step["layerType"].astype(str) == "Convolution"]
    assert np.isin(types, ["u8", "i8"]).mean() > 0.75
