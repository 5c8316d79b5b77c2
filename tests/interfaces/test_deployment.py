"""Exports, runtimes and ensembles."""

import monai.bundle
import numpy as np
import pytest
import torch
from support import ARCHITECTURES, BRIEF, dice, slicewise

import slicewise as api
from slicewise.inference.torch_runtime import choose_device, exact_float32, load_network
from slicewise.store.bundle import Bundle
from slicewise_data.datasets import phantom

# Exporting takes time for each block. These have every kind of block, fewer times.
SHALLOW = {"swin_unet": ["--network", "depths=[2,1,1,1]"], "cdca_deeplab": ["--network", "backbone=resnet50"]}


@pytest.mark.parametrize("template", ARCHITECTURES)
def test_onnx_export_agrees_with_torch_in_another_runtime(template, dataset, tmp_path, request):
    import onnxruntime

    trained, onnx = tmp_path / "m", tmp_path / "onnx"
    if template == "s_mlp":
        trained, onnx = request.getfixturevalue("model"), request.getfixturevalue("exported")
    else:
        options = [*BRIEF, "--plan", "patch_size=[48,64]", *SHALLOW.get(template, ())]
        slicewise("train", template, "--dataset_dir", dataset, "--output_dir", trained, *options).succeeded()
        slicewise("export", trained, "--output_dir", onnx).succeeded()
    plan = Bundle(onnx).plan()
    slices = torch.randn(3, plan.in_channels, *(plan.patch_size if template == "swin_unet" else (101, 70)))
    (found,) = onnxruntime.InferenceSession(onnx / "models/model.onnx").run(None, {"slices": slices.numpy()})
    with torch.no_grad():
        assert np.abs(found - load_network(Bundle(trained))(slices).softmax(1).numpy()).mean() < 1e-4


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
    options = ["--finetune", model, "--steps", 2, "--batch_size", 2, "--plan", "spacing=[6,6,6]"]
    options += ["--learning_rate", 1e-3]
    slicewise("train", "s_mlp", "--dataset_dir", dataset, "--output_dir", tmp_path / "coarse", *options).succeeded()
    image = phantom.abdomen(61)[0]
    both, first, second = (
        dict(api.load(bundles).segment_with_probabilities(image)[1])[1]
        for bundles in ([model, tmp_path / "coarse"], model, tmp_path / "coarse")
    )
    assert np.abs(both - (first + second) / 2).mean() < 0.4 * np.abs(first - second).mean()
    with pytest.raises(api.SlicewiseError, match="must agree in their labels"):
        api.load([model, "hippocampus_mr"])


def test_segmenting_needs_no_torchscript(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SLICEWISE_CACHE", str(tmp_path))
    for name in ("trace", "script", "save", "load"):
        monkeypatch.delattr(torch.jit, name)
    image, labels = phantom.abdomen(20)
    assert dice(api.load(model).segment(image)["liver"], labels["liver"]) > 0.85


def test_a_card_that_torch_has_no_kernels_for_is_passed_over(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for...")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert choose_device("auto") == torch.device("cpu")
    for name, words in (("cuda", "choose cpu: CUDA error: no kernel image"), ("mps", "is not used")):
        with pytest.raises(api.SlicewiseError, match=words):
            choose_device(name)


def test_float32_on_a_gpu_is_not_tf32_and_leaves_torch_as_it_was():
    before = torch.backends.cudnn.conv.fp32_precision
    with exact_float32(torch.device("cuda"), torch.float32):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"
