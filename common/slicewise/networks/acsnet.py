"""ACSNet (Zhang et al., MICCAI 2020): a ResNet-34 U-Net that selects between local and global context."""

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from slicewise.networks.base import SliceNetwork, resize
from slicewise.networks.resnet import ResNetEncoder

# Channels of the four skips, from 1/16 to 1/2 of the input's size.
_SKIP_CHANNELS = (256, 128, 64, 64)
_DECODER_CHANNELS = (512, 256, 128, 64, 64)
_BRANCH_CHANNELS = 64


class ACSNet(SliceNetwork):
    """`lca`, `gcm` and `asm` switch local context attention, the global context module and adaptive selection."""

    output_bias = "head.2.bias"
    gains_from_int8 = True
    imagenet_name = "resnet34.tv_in1k"

    def __init__(
        self, in_channels: int, out_channels: int, lca: bool = True, gcm: bool = True, asm: bool = True
    ) -> None:
        super().__init__()
        self.lca = lca
        self.encoder = ResNetEncoder("resnet34", in_channels)
        self.context = GlobalContext(self.encoder.channels[-1]) if gcm else None
        decoded = _DECODER_CHANNELS[:-1]
        joined = [channels + skip * (2 if gcm else 1) for channels, skip in zip(decoded, _SKIP_CHANNELS, strict=True)]
        self.decoders = nn.ModuleList(
            nn.Sequential(_conv_bn_relu(inputs, inputs // 4), _conv_bn_relu(inputs // 4, outputs))
            for inputs, outputs in zip([self.encoder.channels[-1], *joined], _DECODER_CHANNELS, strict=True)
        )
        self.sides = nn.ModuleList(_classifier(channels, channels // 4, out_channels) for channels in decoded)
        self.non_locals = nn.ModuleList(NonLocal(channels) if asm else nn.Identity() for channels in decoded)
        self.selections = nn.ModuleList(SqueezeExcitation(channels) if asm else nn.Identity() for channels in joined)
        self.head = _classifier(_DECODER_CHANNELS[-1], 32, out_channels)

    def outputs(self, images: Tensor) -> list[Tensor]:
        features, *skips = self.encoder(images, self.stage)[::-1]
        contexts = self.context(features) if self.context else None
        sides = []
        for level, skip in enumerate(skips):
            decoded = resize(self.stage(self.decoders[level], features), skip, align_corners=True)
            sides.append(self.sides[level](decoded))
            parts = [skip * (1 + _uncertainty(sides[-1])) if self.lca else skip, self.non_locals[level](decoded)]
            if contexts:
                parts.append(resize(contexts[level], skip, align_corners=True))
            features = self.selections[level](torch.cat(parts, dim=1))
        decoded = resize(self.stage(self.decoders[-1], features), images, align_corners=True)
        return [self.stage(self.head, decoded), *sides]

    def load_imagenet(self, weights: Mapping[str, Tensor]) -> None:
        self.encoder.load_imagenet(weights)


class NonLocal(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(channels, channels // 2, 1) for _ in range(3))
        norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(norm.weight)
        self.out = nn.Sequential(nn.Conv2d(channels // 2, channels, 1), norm)

    def forward(self, features: Tensor) -> Tensor:
        query = self.theta(features)
        key, value = (_halve(projection(features)) for projection in (self.phi, self.g))
        # Fused attention never writes the matrix out, which would take 4.3 GB for one 512 x 512 slice.
        queries, keys, values = (part.flatten(2).transpose(1, 2).contiguous()[:, None] for part in (query, key, value))
        attended = functional.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        return features + self.out(attended[:, 0].transpose(1, 2).reshape(query.shape))


class GlobalContext(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pooled = nn.ModuleList(nn.Conv2d(channels, _BRANCH_CHANNELS, 1) for _ in range(3))
        self.attended = nn.Sequential(nn.Conv2d(channels, _BRANCH_CHANNELS, 1), nn.ReLU(), NonLocal(_BRANCH_CHANNELS))
        self.heads = nn.ModuleList(nn.Conv2d(4 * _BRANCH_CHANNELS, skip, 3, padding=1) for skip in _SKIP_CHANNELS)

    def forward(self, features: Tensor) -> list[Tensor]:
        branches = [
            resize(conv(_adaptive_average(features, bins)).relu(), features, align_corners=True)
            for conv, bins in zip(self.pooled, (1, 3, 5), strict=True)
        ]
        joined = torch.cat([*branches, self.attended(features)], dim=1)
        return [head(joined).relu() for head in self.heads]


class SqueezeExcitation(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = channels // 16
        self.gate = nn.Sequential(
            nn.Linear(channels, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, channels, bias=False), nn.Sigmoid()
        )

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gate(features.mean(dim=(2, 3)))[..., None, None]


def _conv_bn_relu(inputs: int, outputs: int) -> nn.Module:
    layers = OrderedDict[str, nn.Module](
        conv=nn.Conv2d(inputs, outputs, 3, padding=1), bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True)
    )
    return nn.Sequential(layers)


def _classifier(inputs: int, hidden: int, classes: int) -> nn.Module:
    return nn.Sequential(_conv_bn_relu(inputs, hidden), nn.Dropout2d(0.1), nn.Conv2d(hidden, classes, 1))


def _uncertainty(logits: Tensor) -> Tensor:
    """One minus the lead of the likeliest class over the next."""
    if logits.shape[1] == 1:
        return 1 - (2 * logits.sigmoid() - 1).abs()
    best = logits.softmax(dim=1).topk(2, dim=1).values
    return 1 - (best[:, :1] - best[:, 1:])


def _halve(features: Tensor) -> Tensor:
    """2 x 2 max-pooling. A map of one row or column, from a tiny input, is kept."""
    return functional.max_pool2d(features, [min(2, int(size)) for size in features.shape[-2:]])


def _adaptive_average(features: Tensor, bins: int) -> Tensor:
    """`adaptive_avg_pool2d` as two matrix products: ONNX has no such operator where the bins do not divide the size."""

    def weights(size: int) -> Tensor:
        position = torch.arange(size, device=features.device)[None]
        number = torch.arange(bins, device=features.device)[:, None]
        inside = (((position + 1) * bins > number * size) & (position * bins < (number + 1) * size)).to(features.dtype)
        return inside / inside.sum(dim=1, keepdim=True)

    return weights(features.shape[2]) @ features @ weights(features.shape[3]).T
