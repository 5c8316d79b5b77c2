"""Exports, ensembles, and the installed package."""

import os
import shutil
from pathlib import Path

import monai.bundle
import numpy as np
import pytest
import torch
from support import ARCHITECTURES, BRIEF, dice, python, rows, slicewise, voxels

import slicewise as api
from slicewise.inference.torch_runtime import load_network
from slicewise.store.bundle import Bundle
from slicewise_data.datasets import phantom

# Runs the command line, with `names` made unimportable and any use of the network reported.
GUARDED = """
import sys
sys.modules.update(dict.fromkeys({names}))
watched = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
sys.addaudithook(lambda event, details: event in watched and print("NETWORK", details, file=sys.stderr))
from slicewise.cli import main
main()
print(sys.modules["slicewise"].__file__)
"""


@pytest.mark.parametrize("template", ARCHITECTURES)
def test_onnx_export_agrees_with_torch_in_another_runtime(template, dataset, tmp_path):
    import onnxruntime

    options = [*BRIEF, "--plan", "patch_size=[48,64]"]
    slicewise("train", template, "--dataset_dir", dataset, "--output_dir", tmp_path / "m", *options).succeeded()
    slicewise("export", tmp_path / "m", "--output_dir", tmp_path / "onnx").succeeded()
    plan = Bundle(tmp_path / "onnx").plan()
    slices = torch.randn(3, plan.in_channels, *(plan.patch_size if template == "swin_unet" else (101, 70)))
    (found,) = onnxruntime.InferenceSession(tmp_path / "onnx/models/model.onnx").run(None, {"slices": slices.numpy()})
    with torch.no_grad():
        assert np.abs(found - load_network(Bundle(tmp_path / "m"))(slices).softmax(1).numpy()).mean() < 1e-4


def test_exported_model_segments_without_torch(model, export, tmp_path):
    slicewise("export", model, "--output_dir", tmp_path / "onnx").succeeded()
    code = GUARDED.format(names=["torch", "monai", "ignite", "timm"])
    assert (
        "NETWORK"
        not in python("-c", code, "segment", tmp_path / "onnx", export, "--output_dir", tmp_path / "lean")
        .succeeded()
        .err
    )
    for row in rows(tmp_path / "lean"):
        expected = api.load(model).segment(export / f"study_{int(row['patient_id'][1:])}").voxels
        assert dice(voxels(tmp_path / "lean" / row["output"] / "mask.nii.gz") > 0, expected > 0) > 0.995


@pytest.mark.parametrize("command", ["ckpt_export", "onnx_export"])
def test_monais_own_exports_work(command, model, tmp_path):
    files = {
        "ckpt_file": "models/model.pt",
        "meta_file": "configs/metadata.json",
        "config_file": "configs/inference.json",
    }
    arguments = {key: str(model / name) for key, name in files.items()}
    getattr(monai.bundle, command)("network_def", str(tmp_path / "exported"), use_trace=True, **arguments)
    (path,) = tmp_path.glob("exported*")
    plan = Bundle(model).plan()
    slices = torch.randn(1, plan.in_channels, *plan.patch_size)
    if command == "ckpt_export":
        found = torch.jit.load(path)(slices).detach().numpy()
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        (found,) = session.run(None, {session.get_inputs()[0].name: slices.numpy()})
    assert np.allclose(found, load_network(Bundle(model))(slices).detach().numpy(), atol=1e-3)


def test_default_runtime_agrees_with_float32_torch(model):
    from slicewise.inference.segmenter import Member
    from slicewise.inference.torch_runtime import TorchPredictor

    image, labels = phantom.abdomen(60, (150, 150, 50))
    reference = api.Model(model)
    reference.members = [
        Member(
            reference.plan,
            TorchPredictor(load_network(Bundle(model)), reference.plan, torch.device("cpu"), torch.float32),
        )
    ]
    fast, exact = api.load(model).segment(image).voxels, reference.segment(image).voxels
    for value in labels.names:
        assert dice(fast == value, labels.voxels == value) > dice(exact == value, labels.voxels == value) - 0.002


def test_ensemble_of_models_with_different_plans(model, dataset, tmp_path):
    options = ["--finetune", model, "--steps", 10, "--learning_rate", 1e-3, "--plan", "spacing=[6,6,6]"]
    slicewise("train", "s_mlp", "--dataset_dir", dataset, "--output_dir", tmp_path / "coarse", *options).succeeded()
    image = phantom.abdomen(61)[0]
    both, first, second = (
        dict(api.load(bundles).segment_with_probabilities(image)[1])[1]
        for bundles in ([model, tmp_path / "coarse"], model, tmp_path / "coarse")
    )
    assert np.abs(both - (first + second) / 2).mean() < 0.4 * np.abs(first - second).mean()
    with pytest.raises(api.SlicewiseError, match="must agree in their labels"):
        api.load([model, "hippocampus_mr"])


def test_demo_runs_from_a_wheel_and_uses_no_network(tmp_path):
    checkout = Path(__file__).parents[2]
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, checkout).succeeded()
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert {path.name for path in (tmp_path / "site").glob("[!.]*") if "dist-info" not in path.name} == {
        "slicewise",
        "slicewise_data",
    }
    # Some libraries keep quiet only because they see that they run in CI.
    environment = {key: value for key, value in os.environ.items() if key != "CI"} | {
        "PYTHONPATH": str(tmp_path / "site")
    }
    result = python("-c", GUARDED.format(names=[]), "demo", cwd=tmp_path, env=environment).succeeded()
    assert "NETWORK" not in result.err and str(tmp_path / "site") in result.out
    assert all(float(row["dice"]) > 0.8 for row in rows(tmp_path / "slicewise_demo/summary.csv"))
    page = (tmp_path / "slicewise_demo/report.html").read_text()
    assert "synthetic" in page and page.count("<img") == 3
