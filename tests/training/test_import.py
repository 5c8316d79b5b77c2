"""Checkpoints with the published names. They are made here by naming our own tensors the published way."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from support import slicewise

from slicewise.inference.torch_runtime import load_network
from slicewise.networks import ACSNet, SwinUnet
from slicewise.store.bundle import Bundle

SWIN = [
    (r"embed\.", "patch_embed.proj."),
    (r"embed_norm", "patch_embed.norm"),
    (r"encoders\.(\d)", r"layers.\1.blocks"),
    (r"merges\.(\d)", r"layers.\1.downsample"),
    (r"bottleneck_norm", "norm"),
    (r"expands\.2", "layers_up.0"),
    (r"expands\.(\d)", lambda m: f"layers_up.{2 - int(m[1])}.upsample"),
    (r"decoders\.(\d)", lambda m: f"layers_up.{3 - int(m[1])}.blocks"),
    (r"joins\.(\d)", lambda m: f"concat_back_dim.{3 - int(m[1])}"),
    (r"head_norm", "norm_up"),
    (r"head_expand", "up"),
    (r"classifier", "output"),
]
ACSNET = [
    (r"encoder\.resnet\.(conv|bn)1", r"encoder1_\1"),
    (r"encoder\.resnet\.layer(\d)", lambda m: f"encoder{int(m[1]) + 1}"),
    (r"decoders\.(\d)\.(\d)", lambda m: f"decoder{5 - int(m[1])}.conv{int(m[2]) + 1}"),
    (r"sides\.(\d)\.(\d)", lambda m: f"sideout{5 - int(m[1])}.conv{int(m[2]) // 2 + 1}"),
    (r"head\.", "outconv."),
    (r"context\.pooled\.(\d)", r"gcm.GCmodule.\1.1"),
    (r"context\.attended", "gcm.GCmodule.3"),
    (r"context\.heads\.(\d)", r"gcm.GCoutmodel.\1.0"),
    (r"non_locals\.(\d)", lambda m: f"asm{4 - int(m[1])}.non_local"),
    (r"selections\.(\d)\.gate", lambda m: f"asm{4 - int(m[1])}.selayer.fc"),
    (r"(.*)\.(g|phi)\.", r"\1.\2.0."),
    (r"(.*)\.out\.", r"\1.W."),
]


def published(network, names, prefix=""):
    state = {}
    for key, tensor in network.state_dict().items():
        for ours, theirs in names:
            key = re.sub(f"^{ours}", theirs, key)
        state[prefix + key] = tensor
    return state


def test_swin_unet_imports_strictly(tmp_path):
    network = SwinUnet(3, 3).eval()
    state = published(network, SWIN, "module.swin_unet.")
    state["module.swin_unet.output.weight"] = state["module.swin_unet.output.weight"][..., None, None]
    state["module.swin_unet.layers.0.blocks.1.attn_mask"] = torch.zeros(1)
    torch.save(state, tmp_path / "epoch_149.pth")
    slicewise(
        "import", "swin_unet", tmp_path / "epoch_149.pth", "--output_dir", tmp_path / "m", "--labels", "aorta,liver"
    ).succeeded()
    plan, grey = Bundle(tmp_path / "m").plan(), torch.rand(1, 1, 64, 64)
    assert (plan.labels, plan.channels[0].window, plan.slice_size) == (
        {1: "aorta", 2: "liver"},
        (-125, 275),
        (224, 224),
    )
    assert torch.allclose(load_network(Bundle(tmp_path / "m"))(grey), network(grey.repeat(1, 3, 1, 1)), atol=1e-4)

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
    network = ACSNet(3, 1).eval()
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with torch.no_grad():
        images = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
        network.head[2].weight *= 1000
        network.head[2].bias -= network(images).median()
        expected = (network(images)[0, 0] > 0).numpy()
    torch.save(published(network, ACSNET), tmp_path / "ck.pth")
    Image.fromarray(pixels).save(tmp_path / "polyp.png")
    size = ["--plan", "slice_size=[64,64]", "--plan", "patch_size=[64,64]"]
    slicewise("import", "acsnet", tmp_path / "ck.pth", "--output_dir", tmp_path / "m", *size).succeeded()
    slicewise(
        "segment", tmp_path / "m", tmp_path / "polyp.png", "--output_dir", tmp_path / "out", "--precision", "float32"
    ).succeeded()
    assert (np.asarray(Image.open(tmp_path / "out/polyp.png")) == expected).mean() == pytest.approx(1, abs=0.01)
