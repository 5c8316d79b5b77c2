"""S-MLP (Zeng et al.): a light U-Net of sandglass blocks with shifted token MLPs, reconstructed from its article."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from slicewise.networks.base import SliceNetwork, resize

_HEIGHT, _WIDTH = 2, 3
# Channels, height and width, in (N, H, W, C).
_POOLED_AXES = (3, 1, 2)
# The article's ablation: the axis along which each of the two token layers shifts its input.
_SHIFTS = {
    "full": (_WIDTH, _HEIGHT),
    "vertical_first": (_HEIGHT, _WIDTH),
    "horizontal": (_WIDTH, None),
    "unshifted": (None, None),
}
TOKEN_MLPS = (*_SHIFTS, "embedding", "none")


class SMLP(SliceNetwork):
    """`token_mlp` is one of `TOKEN_MLPS`. The article leaves the rest open.

    `residual` adds parameter-free shortcuts. A block's waist is its width over `squeeze`. With a `stem_stride` of 2
    the blocks work on a quarter of the pixels, and the head gives 2 x 2 logits for each.
    """

    output_bias = "head.bias"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (24, 48, 96, 192, 400),
        token_mlp: str = "full",
        residual: bool = True,
        squeeze: int = 4,
        stem_stride: int = 1,
    ) -> None:
        super().__init__()
        if token_mlp not in TOKEN_MLPS:
            raise ValueError(f"token_mlp is one of {', '.join(TOKEN_MLPS)}, not '{token_mlp}'")
        if not 2 <= len(widths) <= 5 or list(widths) != sorted(widths) or stem_stride not in (1, 2):
            raise ValueError("widths lists two to five numbers in rising order, and stem_stride is 1 or 2")
        self.residual = residual
        self.stem = nn.Sequential(
            *_conv_bn(in_channels, widths[0], 1 + 2 * stem_stride, stride=stem_stride), nn.ReLU6(inplace=True)
        )
        self.encoders = nn.ModuleList(_sandglass(*pair, squeeze, token_mlp) for pair in pairwise([widths[0], *widths]))
        self.decoders = nn.ModuleList(
            _sandglass(deep + skip, skip, squeeze, token_mlp) for deep, skip in pairwise(widths[::-1])
        )
        self.head = nn.Conv2d(widths[0], out_channels * stem_stride**2, 1)
        self.feature_stride = stem_stride

    def outputs(self, images: Tensor) -> list[Tensor]:
        features = self.stem(images)
        skips: list[Tensor] = []
        for block in self.encoders:
            inputs = functional.max_pool2d(features, 2, ceil_mode=True) if skips else features
            features = self.stage(block, inputs)
            if self.residual:
                features = features + functional.pad(inputs, (0, 0, 0, 0, 0, features.shape[1] - inputs.shape[1]))
            skips.append(features)
        for block, skip in zip(self.decoders, skips[-2::-1], strict=True):
            features = self.stage(block, torch.cat([resize(features, skip), skip], dim=1))
            if self.residual:
                features = features + skip
        return [functional.pixel_shuffle(self.head(features), self.feature_stride)]

    def fix_shapes(self) -> None:
        for name, module in list(self.named_modules()):
            if type(module) is TripletAttention:
                self.set_submodule(name, FixedTripletAttention(module))


class TokenMLP(nn.Module):
    def __init__(self, channels: int, shifts: Sequence[int | None]) -> None:
        super().__init__()
        self.shifts = shifts
        self.embed = nn.Conv2d(channels, channels, 3, padding=1)
        self.first, self.second = (
            nn.Sequential(
                nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
            )
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(channels)

    def forward(self, features: Tensor) -> Tensor:
        tokens = self.embed(features)
        hidden = functional.gelu(self.first(shift(tokens, self.shifts[0])))
        mixed = tokens + self.second(shift(hidden, self.shifts[1]))
        return self.norm(mixed.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class TripletAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.ModuleList(nn.Sequential(*_conv_bn(2, 1, 7), nn.Sigmoid()) for _ in range(3))

    def forward(self, features: Tensor) -> Tensor:
        # Written for (N, H, W, C), so that no gradient comes back in another memory layout than the features'.
        pixels = features.permute(0, 2, 3, 1)
        by_channel, by_row, by_column = _Pools.apply(pixels) if self.training else _pools(pixels)
        over_channels = self.gates[0](by_channel).permute(0, 2, 3, 1)
        over_height, over_width = (
            gate(pooled.transpose(2, 3))[:, 0].transpose(1, 2).contiguous()
            for gate, pooled in zip(self.gates[1:], (by_row, by_column), strict=True)
        )
        # Averaging the three small gates first leaves one full-size product instead of three.
        gates = over_height[:, None] / 3 + over_width[:, :, None] / 3 + over_channels / 3
        return (pixels * gates).permute(0, 3, 1, 2)


class FixedTripletAttention(nn.Module):
    """A trained `TripletAttention`, written so that OpenVINO runs the whole network in two thirds of the time.

    A gate has one output channel, which leaves most of a vector register idle, so the samples stand in for channels.
    """

    def __init__(self, attention: TripletAttention) -> None:
        super().__init__()
        self.gates = attention.gates

    def forward(self, features: Tensor) -> Tensor:
        """What the original gives in evaluation mode."""
        height, width = features.shape[2:]
        total = self._gate(0, features.amax(dim=1), features.mean(dim=1)).unsqueeze(1)
        for number, (axis, window) in enumerate([(_HEIGHT, (height, 1)), (_WIDTH, (1, width))], start=1):
            peak, mean = functional.max_pool2d(features, window), functional.avg_pool2d(features, window)
            total = total + self._gate(number, peak.squeeze(axis), mean.squeeze(axis)).unsqueeze(axis)
        return features * (total / 3)

    def _gate(self, number: int, peak: Tensor, mean: Tensor) -> Tensor:
        conv, norm, sigmoid = self.gates[number].children()
        kernels = conv.get_parameter("weight")[0].repeat_interleave(len(peak), dim=0).unsqueeze(1)
        filtered = functional.conv2d(torch.cat([peak, mean])[None], kernels, padding=3, groups=len(kernels))
        of_peak, of_mean = filtered[0].chunk(2)
        return sigmoid(norm((of_peak + of_mean).unsqueeze(1))).squeeze(1)


def _pools(pixels: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.stack([pixels.amax(axis), pixels.mean(axis)], dim=1) for axis in _POOLED_AXES)


class _Pools(torch.autograd.Function):
    """`_pools`, with one gradient tensor where autograd would fill and add up six."""

    @staticmethod
    def forward(context: Any, pixels: Tensor) -> tuple[Tensor, ...]:
        pooled = _pools(pixels)
        context.save_for_backward(pixels, *pooled)
        return pooled

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        pixels, *pooled = context.saved_tensors
        total, is_peak = torch.zeros_like(pixels), torch.empty_like(pixels)
        for axis, values, gradient in zip(_POOLED_AXES, pooled, gradients, strict=True):
            of_peak, of_mean = gradient.contiguous().unsqueeze(axis + 1).unbind(1)
            torch.eq(pixels, values[:, 0].unsqueeze(axis), out=is_peak)
            total.add_(is_peak.mul_(of_peak / is_peak.sum(axis, keepdim=True))).add_(of_mean / pixels.shape[axis])
        return total


def shift(features: Tensor, axis: int | None) -> Tensor:
    """Move five near-equal channel groups by -2 to 2 pixels along `axis`, filling with zeros."""
    if axis is None:
        return features
    channels = int(features.shape[1])
    kernel = torch.eye(5, device=features.device)[4 - 5 * torch.arange(channels, device=features.device) // channels]
    shape, padding = ((5, 1), (2, 0)) if axis == _HEIGHT else ((1, 5), (0, 2))
    # As a fixed depthwise convolution this is one pass, where slicing and joining takes several.
    return functional.conv2d(features, kernel.view(channels, 1, *shape).to(features), padding=padding, groups=channels)


def _conv_bn(inputs: int, outputs: int, kernel: int, groups: int = 1, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


def _sandglass(inputs: int, outputs: int, squeeze: int, token_mlp: str) -> nn.Module:
    waist = outputs // squeeze
    mixer: nn.Module = nn.Identity()
    if token_mlp in _SHIFTS:
        mixer = TokenMLP(waist, _SHIFTS[token_mlp])
    elif token_mlp == "embedding":
        mixer = nn.Conv2d(waist, waist, 3, padding=1)
    return nn.Sequential(
        *_conv_bn(inputs, inputs, 3, groups=inputs),
        nn.ReLU6(inplace=True),
        *_conv_bn(inputs, waist, 1),
        mixer,
        *_conv_bn(waist, outputs, 1),
        nn.ReLU6(inplace=True),
        *_conv_bn(outputs, outputs, 3, groups=outputs),
        TripletAttention(),
    )
