"""Swin-Unet (Cao et al., 2021): a U-Net of Swin Transformer blocks."""

import math
import re
from collections.abc import Mapping, Sequence

import torch
from timm.layers import resize_rel_pos_bias_table
from torch import Tensor, nn
from torch.nn import functional

from slicewise.networks.base import SliceNetwork, adapt_first_layer
from slicewise.networks.swin_block import SwinBlock

_WIDTHS = (96, 192, 384, 768)
_HEAD_SIZE = 32
_PATCH = 4


class SwinUnet(SliceNetwork):
    """`last_window` sets the deepest stage's window apart; `attention_gates` weights each skip by the decoder."""

    feature_stride = _PATCH
    exports_any_size = False
    gains_from_int8 = True
    imagenet_name = "swin_tiny_patch4_window7_224.ms_in1k"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depths: Sequence[int] = (2, 2, 2, 2),
        window: int = 7,
        last_window: int | None = None,
        attention_gates: bool = False,
        dropout: float = 0.0,
        drop_path: float = 0.2,
    ) -> None:
        super().__init__()
        if len(depths) != len(_WIDTHS):
            raise ValueError("depths lists the blocks of four stages, such as [2, 2, 6, 2]")
        windows = [window, window, window, last_window or window]

        def blocks(stage: int) -> nn.Module:
            first, width = sum(depths[:stage]), _WIDTHS[stage]
            rates = (drop_path * (first + number) / max(sum(depths) - 1, 1) for number in range(depths[stage]))
            return nn.Sequential(
                *(
                    SwinBlock(width, width // _HEAD_SIZE, windows[stage], number % 2 == 1, dropout, rate)
                    for number, rate in enumerate(rates)
                )
            )

        self.embed = nn.Conv2d(in_channels, _WIDTHS[0], _PATCH, stride=_PATCH)
        self.embed_norm = nn.LayerNorm(_WIDTHS[0])
        self.encoders = nn.ModuleList(blocks(stage) for stage in range(4))
        self.merges = nn.ModuleList(PatchMerging(width) for width in _WIDTHS[:-1])
        self.bottleneck_norm = nn.LayerNorm(_WIDTHS[-1])
        # The decoder's lists are indexed by the encoder stage that they mirror.
        self.expands = nn.ModuleList(PatchExpanding(2 * width, width, 2) for width in _WIDTHS[:-1])
        self.gates = nn.ModuleList(AttentionGate(width) for width in _WIDTHS[:-1]) if attention_gates else None
        self.joins = nn.ModuleList(nn.Linear(2 * width, width) for width in _WIDTHS[:-1])
        self.decoders = nn.ModuleList(blocks(stage) for stage in range(3))
        self.head_norm = nn.LayerNorm(_WIDTHS[0])
        self.head_expand = PatchExpanding(_WIDTHS[0], _WIDTHS[0], _PATCH)
        self.classifier = nn.Linear(_WIDTHS[0], out_channels, bias=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def outputs(self, images: Tensor) -> list[Tensor]:
        tokens = self.embed_norm(self.embed(images).permute(0, 2, 3, 1))
        skips = []
        for stage, merge in enumerate(self.merges):
            skips.append(tokens)
            tokens = merge(self.stage(self.encoders[stage], tokens))
        tokens = self.bottleneck_norm(self.stage(self.encoders[-1], tokens))
        for stage, skip in reversed(list(enumerate(skips))):
            tokens = interleave(self.expands[stage](tokens))[:, : skip.shape[1], : skip.shape[2]]
            joined = torch.cat([tokens, self.gates[stage](skip, tokens) if self.gates else skip], dim=-1)
            tokens = self.stage(self.decoders[stage], self.joins[stage](joined))
        # Classifying before interleaving moves K channels instead of 96.
        return [interleave(self.classifier(self.head_expand(self.head_norm(tokens)))).permute(0, 3, 1, 2)]

    def set_priors(self, log_shares: Tensor) -> None:
        # The classifier has no bias, so one channel of the norm before it is made a constant.
        self.head_expand.norm.weight.data[0], self.head_expand.norm.bias.data[0] = 0, 1
        self.classifier.weight.data[:, 0] = log_shares

    def load_imagenet(self, weights: Mapping[str, Tensor]) -> None:
        """The encoder's blocks also initialise their twins in the decoder."""
        renames = (
            (r"embed\.", "patch_embed.proj."),
            (r"embed_norm\.", "patch_embed.norm."),
            (r"bottleneck_norm\.", "norm."),
            (r"(?:en|de)coders\.(\d)\.", r"layers.\1.blocks."),
            # timm keeps each merging layer at the start of the next stage.
            *((rf"merges\.{stage}\.", f"layers.{stage + 1}.downsample.") for stage in range(3)),
        )
        state = self.state_dict()
        for key, own in state.items():
            for pattern, replacement in renames:
                if re.match(pattern, key):
                    state[key] = weights[re.sub(pattern, replacement, key, count=1)]
            if key.endswith("bias_table") and state[key].shape != own.shape:
                window = (math.isqrt(len(own)) + 1) // 2
                state[key] = resize_rel_pos_bias_table(state[key], (window, window), own.shape)
        state["embed.weight"] = adapt_first_layer(state["embed.weight"], self.embed.in_channels)
        self.load_state_dict(state)


class PatchMerging(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        height, width, channels = (int(size) for size in tokens.shape[1:])
        if height % 2 or width % 2:
            tokens = functional.pad(tokens, (0, 0, 0, width % 2, 0, height % 2))
        cells = tokens.reshape(-1, (height + 1) // 2, 2, (width + 1) // 2, 2, channels)
        # The published order of (row, column) offsets is (0, 0), (1, 0), (0, 1), (1, 1).
        return self.reduction(self.norm(cells.permute(0, 1, 3, 4, 2, 5).flatten(3)))


class PatchExpanding(nn.Module):
    """Turns each token into `factor` x `factor` tokens: (N, H, W, C) to (N, H, W, factor, factor, outputs)."""

    def __init__(self, inputs: int, outputs: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.expand = nn.Linear(inputs, factor * factor * outputs, bias=False)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        height, width = (int(size) for size in tokens.shape[1:3])
        channels = self.norm.normalized_shape[0]
        return self.norm(self.expand(tokens).reshape(-1, height, width, self.factor, self.factor, channels))


class AttentionGate(nn.Module):
    """The additive gate of Attention U-Net (Oktay et al., 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weigh = nn.Sequential(
            nn.Linear(2 * channels, channels // 2), nn.ReLU(), nn.Linear(channels // 2, 1), nn.Sigmoid()
        )

    def forward(self, skip: Tensor, decoded: Tensor) -> Tensor:
        return skip * self.weigh(torch.cat([skip, decoded], dim=-1))


def interleave(cells: Tensor) -> Tensor:
    """(N, H, W, f, f, C) as (N, fH, fW, C). This is not PixelShuffle's channel order."""
    height, width, factor, _, channels = (int(size) for size in cells.shape[1:])
    return cells.transpose(2, 3).reshape(-1, height * factor, width * factor, channels)
