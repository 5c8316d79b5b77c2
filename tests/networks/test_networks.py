import copy

import pytest
import timm
import torch
from torchvision.models.swin_transformer import SwinTransformerBlock

from slicewise.networks import SMLP, ACSNet, CDCADeepLab, SwinUnet
from slicewise.networks.acsnet import _adaptive_average
from slicewise.networks.cdca_deeplab import cumulative_share
from slicewise.networks.imagenet import initialise_from_imagenet
from slicewise.networks.s_mlp import TOKEN_MLPS, TripletAttention, shift
from slicewise.networks.swin_block import SwinBlock
from slicewise.networks.swin_unet import PatchExpanding, PatchMerging, interleave
from slicewise.training.small_maps import use_small_map_convs
from slicewise_data.core.errors import InputError

SMALL = {"backbone": "resnet18"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: SwinUnet(3, 9), 27_168_900),
        (lambda: SwinUnet(3, 9, depths=(2, 2, 6, 2)), 41_380_836),
        (lambda: ACSNet(3, 1), 29_450_709),
        (lambda: SMLP(1, 2), 346_094),
        (lambda: CDCADeepLab(3, 21), pytest.approx(64.3e6, rel=1e-3)),
    ],
)
def test_published_parameter_counts(build, expected):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build().parameters()) == expected


@pytest.mark.parametrize(("kind", "options"), [(SwinUnet, {}), (ACSNet, {}), (SMLP, {}), (CDCADeepLab, SMALL)])
def test_any_channels_classes_and_size(kind, options):
    network = kind(in_channels=5, out_channels=7, **options).eval()
    with torch.no_grad():
        for size in ((1, 1), (33, 130), (80, 17)):
            assert network(torch.randn(1, 5, *size)).shape == (1, 7, *size)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SwinUnet, {"window": 5, "last_window": 9, "attention_gates": True, "dropout": 0.1, "drop_path": 0}),
        *((ACSNet, {part: False}) for part in ("lca", "gcm", "asm")),
        *((SMLP, {"token_mlp": name, "residual": False}) for name in TOKEN_MLPS),
        *((CDCADeepLab, SMALL | {"fusions": fusions, "rates": (6, 12, 18)}) for fusions in ([], [16], [8, 16])),
        (CDCADeepLab, SMALL | {"subpixel": True}),
    ],
)
def test_every_ablation_trains_all_its_weights(kind, options):
    network = kind(1, 3, **options)
    sum(output.square().mean() for output in network.outputs(torch.randn(2, 1, 32, 32))).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_token_mlp_ablations_all_differ():
    images, outputs = torch.randn(2, 1, 32, 32), set()
    for name in TOKEN_MLPS:
        torch.manual_seed(0)
        outputs.add(SMLP(1, 2, token_mlp=name)(images).sum().item())
    assert len(outputs) == len(TOKEN_MLPS)


@pytest.mark.parametrize("size", [(7, 7), (14, 14), (8, 19), (64, 64)])
@pytest.mark.parametrize("shifted", [False, True])
def test_swin_block_equals_torchvisions(size, shifted):
    ours = SwinBlock(64, 2, 7, shifted, 0.0, 0.0).eval()
    theirs = SwinTransformerBlock(64, 2, [7, 7], [3 * shifted] * 2).eval()
    torch.nn.init.normal_(ours.attn.relative_position_bias_table)
    state = {key.replace("fc1", "0").replace("fc2", "3"): tensor for key, tensor in ours.state_dict().items()}
    assert theirs.load_state_dict(state, strict=False).missing_keys == ["attn.relative_position_index"]
    tokens = torch.randn(2, *size, 64)
    assert torch.allclose(ours(tokens), theirs(tokens), atol=1e-5)


def test_merging_and_expanding_use_the_published_order():
    tokens = torch.randn(1, 4, 6, 8)
    merging, expanding = PatchMerging(8), PatchExpanding(8, 4, 2)
    joined = torch.cat([tokens[:, row::2, column::2] for row, column in ((0, 0), (1, 0), (0, 1), (1, 1))], dim=-1)
    assert torch.allclose(merging(tokens), merging.reduction(merging.norm(joined)))
    row_one_column_zero = expanding.norm(expanding.expand(tokens)[..., 8:12])
    assert torch.allclose(interleave(expanding(tokens))[:, 1::2, 0::2], row_one_column_zero, atol=1e-6)


def test_cdca_weights():
    assert cumulative_share(torch.tensor([[0.0, 1, 1, 4], [2, 2, 2, 2]])).tolist() == [[0.25, 0.75, 0.75, 1], [1] * 4]


def test_shift_moves_five_groups():
    spike = torch.zeros(1, 10, 1, 5)
    spike[..., 2] = 1
    assert shift(spike, 3)[0, :, 0].argmax(dim=1).tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_triplet_attention_and_its_gradient_follow_the_definition():
    attention = TripletAttention().double()
    # Rounding makes several values tie for a maximum.
    features = torch.randn(2, 6, 5, 7, dtype=torch.double).round(decimals=1).requires_grad_()
    gated = [
        features * gate(torch.stack([features.amax(axis), features.mean(axis)], dim=1))[:, 0].unsqueeze(axis)
        for axis, gate in enumerate(attention.gates, start=1)
    ]
    expected, found = sum(gated) / 3, attention(features)
    assert torch.allclose(found, expected)
    assert torch.allclose(*(torch.autograd.grad(output.square().sum(), features)[0] for output in (found, expected)))


@pytest.mark.parametrize("bins", [1, 3, 5])
def test_adaptive_average_equals_torchs(bins):
    features = torch.randn(2, 3, 2, 7)
    assert torch.allclose(_adaptive_average(features, bins), torch.nn.AdaptiveAvgPool2d(bins)(features), atol=1e-6)


def test_small_map_convolutions_change_no_result():
    plain = CDCADeepLab(1, 2, **SMALL).eval()
    use_small_map_convs(tuned := copy.deepcopy(plain))
    images = torch.randn(2, 1, 48, 80)
    assert torch.allclose(plain(images), tuned(images), atol=1e-5)


def test_swin_encoder_reproduces_timm_and_grey_equals_its_threefold_copy(tmp_path):
    reference = timm.create_model("swin_tiny_patch4_window7_224").eval()
    torch.save(reference.state_dict(), tmp_path / "swin.pth")
    network, seen = SwinUnet(1, 2, depths=(2, 2, 6, 2)).eval(), []
    initialise_from_imagenet(network, tmp_path / "swin.pth")
    network.bottleneck_norm.register_forward_hook(lambda *call: seen.append(call[2]))
    grey = torch.randn(1, 1, 224, 224)
    with torch.no_grad():
        network(grey)
        assert torch.allclose(seen[0], reference.forward_features(grey.repeat(1, 3, 1, 1)), atol=1e-3)
    assert torch.equal(network.decoders[1][0].attn.qkv.weight, network.encoders[1][0].attn.qkv.weight)
    initialise_from_imagenet(SwinUnet(1, 2, window=5), tmp_path / "swin.pth")


def test_resnet_loads_strictly(tmp_path):
    reference = timm.create_model("resnet18").eval()
    torch.save(state := reference.state_dict(), tmp_path / "whole.pth")
    initialise_from_imagenet(network := CDCADeepLab(5, 2, **SMALL), tmp_path / "whole.pth")
    grey = torch.randn(1, 1, 32, 32)
    assert torch.allclose(
        network.encoder.resnet.conv1(grey.repeat(1, 5, 1, 1)), reference.conv1(grey.repeat(1, 3, 1, 1)), atol=1e-5
    )
    del state["layer3.0.conv1.weight"]
    torch.save(state, tmp_path / "short.pth")
    with pytest.raises(InputError, match=r"layer3\.0\.conv1"):
        initialise_from_imagenet(network, tmp_path / "short.pth")


def test_s_mlp_gives_the_same_logits_with_its_shapes_fixed():
    torch.manual_seed(0)
    network, images = SMLP(3, 4, widths=(8, 16, 16)), torch.randn(3, 3, 32, 48)
    network(images)
    before = network.eval()(images)
    network.fix_shapes()
    assert torch.allclose(network(images), before, atol=1e-5)
