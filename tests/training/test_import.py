"""Checkpoints of networks that have the published names, and share no code with ours."""

import numpy as np
import pytest
import torch
from PIL import Image
from published_networks import ACSNet, SwinUnet, disturbed
from support import slicewise

from slicewise.inference.torch_runtime import load_network
from slicewise.store.bundle import Bundle


def test_swin_unet_imports_strictly(tmp_path):
    torch.manual_seed(0)
    network = disturbed(SwinUnet(classes=3))
    state = network.state_dict(prefix="module.swin_unet.")
    state["module.swin_unet.layers.0.blocks.1.attn_mask"] = torch.zeros(1)
    torch.save(state, tmp_path / "epoch_149.pth")
    slicewise(
        "import", "swin_unet", tmp_path / "epoch_149.pth", "--output_dir", tmp_path / "m", "--labels", "aorta,liver"
    ).succeeded()
    plan, grey = Bundle(tmp_path / "m").plan(), torch.rand(1, 1, 224, 224)
    assert (plan.labels, plan.channels[0].window, plan.slice_size) == (
        {1: "aorta", 2: "liver"},
        (-125, 275),
        (224, 224),
    )
    with torch.no_grad():
        assert torch.allclose(load_network(Bundle(tmp_path / "m"))(grey), network(grey), atol=1e-3)

    del state["module.swin_unet.norm_up.bias"]
    torch.save(state, tmp_path / "short.pth")
    slicewise("import", "swin_unet", tmp_path / "short.pth", "--output_dir", tmp_path / "n").refused(
        "head_norm.bias", status=1
    )
    slicewise("import", "acsnet", tmp_path / "short.pth", "--output_dir", tmp_path / "n").refused(
        "no published", status=1
    )


def test_acsnet_with_one_logit_segments_pictures_as_before(tmp_path):
    torch.manual_seed(0)
    network = disturbed(ACSNet())
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with torch.no_grad():
        images = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
        network.outconv[2].weight /= network(images).std()
        network.outconv[2].bias -= network(images).median()
        logits = network(images)[0, 0]
    torch.save(network.state_dict(), tmp_path / "ck.pth")
    Image.fromarray(pixels).save(tmp_path / "polyp.png")
    size = ["--plan", "slice_size=[64,64]", "--plan", "patch_size=[64,64]"]
    slicewise("import", "acsnet", tmp_path / "ck.pth", "--output_dir", tmp_path / "m", *size).succeeded()
    options = ["--precision", "float32", "--min_confidence", 0]
    slicewise("segment", tmp_path / "m", tmp_path / "polyp.png", "--output_dir", tmp_path / "out", *options).succeeded()
    with torch.no_grad():
        assert torch.allclose(load_network(Bundle(tmp_path / "m"))(images)[0, 1], logits, atol=1e-3)
    agrees = np.asarray(Image.open(tmp_path / "out/polyp.png")) == (logits > 0).numpy()
    assert agrees.mean() == pytest.approx(1, abs=0.01)
