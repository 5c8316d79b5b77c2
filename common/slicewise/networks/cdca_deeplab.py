"""DeepLabV3+ with cumulative-distribution channel attention (CDCA), reconstructed from its article."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from slicewise.networks.base import SliceNetwork, resize
from slicewise.networks.resnet import ResNetEncoder

_LAST_STAGE_DILATIONS = (2, 4, 8)
_DETAIL_CHANNELS = 48


class CDCADeepLab(SliceNetwork):
    """`fusions` lists the encoder maps, by stride, that join the decoder through CDCA; none gives DeepLabV3+.

    With `subpixel`, the decoder also takes in the stem's map, and the head gives 2 x 2 logits for each of its cells.
    """

    output_bias = "head.2.bias"
    gains_from_int8 = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        backbone: str = "resnet101.tv_in1k",
        rates: Sequence[int] = (4, 8, 12, 16),
        fusions: Sequence[int] = (8,),
        width: int = 256,
        subpixel: bool = False,
    ) -> None:
        super().__init__()
        if not set(fusions) <= {8, 16}:
            raise ValueError(f"fusions may hold 8 and 16, not {list(fusions)}")
        self.imagenet_name = backbone
        self.encoder = ResNetEncoder(backbone, in_channels, output_stride=16)
        last_stage = self.encoder.resnet.get_submodule("layer4").children()
        for block, dilation in zip(last_stage, _LAST_STAGE_DILATIONS, strict=False):
            for conv in block.modules():
                if isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3):
                    conv.dilation = conv.padding = (dilation, dilation)
        half, quarter, eighth, sixteenth, deepest = self.encoder.channels
        self.subpixel, self.feature_stride = subpixel, 2 if subpixel else 4
        self.aspp = AtrousPyramid(deepest, width, rates)
        self.fuse_16 = _conv_bn_relu(width + sixteenth, width, 1) if 16 in fusions else None
        self.fuse_8 = _conv_bn_relu(width + eighth, width, 1) if 8 in fusions else None
        self.detail = _conv_bn_relu(quarter + 4 * half if subpixel else quarter, _DETAIL_CHANNELS, 1)
        self.head = nn.Sequential(
            _conv_bn_relu(width + _DETAIL_CHANNELS, width, 3),
            _conv_bn_relu(width, width, 3),
            nn.Conv2d(width, 4 * out_channels if subpixel else out_channels, 1),
        )

    def outputs(self, images: Tensor) -> list[Tensor]:
        """The logits; there are no side outputs."""
        half, quarter, eighth, sixteenth, deepest = self.encoder(images, self.stage)
        features = self.stage(self.aspp, deepest)
        for fuse, skip, finer in ((self.fuse_16, sixteenth, eighth), (self.fuse_8, eighth, quarter)):
            if fuse:
                features = fuse(torch.cat([features, cdca(skip)], dim=1))
            features = resize(features, finer)
        if self.subpixel:
            quarter = torch.cat([quarter, functional.pixel_unshuffle(half, 2)], dim=1)
        logits = self.stage(self.head, torch.cat([features, self.detail(quarter)], dim=1))
        return [resize(functional.pixel_shuffle(logits, 2) if self.subpixel else logits, images)]

    def load_imagenet(self, weights: Mapping[str, Tensor]) -> None:
        """Initialise the encoder from the backbone's state dict."""
        self.encoder.load_imagenet(weights)


class AtrousPyramid(nn.Module):
    """ASPP: a 1 x 1 branch, a dilated 3 x 3 branch for each of `rates`, and one for the whole image."""

    def __init__(self, inputs: int, width: int, rates: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            [_conv_bn_relu(inputs, width, 1), *(_conv_bn_relu(inputs, width, 3, rate) for rate in rates)]
        )
        # No BatchNorm here: with one value per image it could not train on a batch of one.
        self.image_level = nn.Sequential(nn.Conv2d(inputs, width, 1), nn.ReLU())
        self.project = _conv_bn_relu(width * (len(rates) + 2), width, 1)

    def forward(self, features: Tensor) -> Tensor:
        """All branches, joined and projected to `width` channels."""
        branches = [branch(features) for branch in self.branches]
        pooled = self.image_level(features.mean(dim=(2, 3), keepdim=True))
        return self.project(torch.cat([*branches, pooled.expand_as(branches[0])], dim=1))


def cdca(features: Tensor) -> Tensor:
    """Weight each channel by where its mean and its maximum rank among the sample's channels."""
    values = features.detach().float()
    weights = (cumulative_share(values.mean(dim=(2, 3))) + cumulative_share(values.amax(dim=(2, 3)))) / 2
    return features * weights[..., None, None].to(features.dtype)


def cumulative_share(pooled: Tensor) -> Tensor:
    """For (N, C) values in 256 bins, the share of a row that lies in or below each value's bin."""
    low, high = pooled.amin(dim=1, keepdim=True), pooled.amax(dim=1, keepdim=True)
    bins = torch.floor(255 * ((pooled - low) / (high - low).clamp_min(1e-12)))
    return (bins[:, None, :] <= bins[:, :, None]).float().mean(dim=2)


def _conv_bn_relu(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
