"""Swin-Unet and ACSNet under their published tensor names, written from the articles with torchvision's parts.

They share no code with slicewise, so a checkpoint of theirs tests both the import's names and our networks.
"""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional
from torchvision.models import resnet34
from torchvision.models.swin_transformer import SwinTransformerBlock


class Group(nn.Module):
    """Gives its members their names."""

    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


def in_turn(**members):
    return nn.Sequential(OrderedDict(members))


def disturbed(network):
    """With no two normalisation layers alike, so that mixing them up shows."""
    for layer in network.modules():
        if isinstance(layer, nn.LayerNorm | nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1.2)
            nn.init.uniform_(layer.bias, -0.2, 0.2)
    return network.eval()


def swin_blocks(stage):
    width, blocks = 96 * 2**stage, []
    for shift in (0, 3):
        block = SwinTransformerBlock(width, 3 * 2**stage, [7, 7], [shift, shift])
        block.mlp = in_turn(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))
        nn.init.normal_(block.attn.relative_position_bias_table)
        blocks.append(block)
    return nn.Sequential(*blocks)


class Merging(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.reduction = nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, tokens):
        corners = [tokens[:, row::2, column::2] for row, column in ((0, 0), (1, 0), (0, 1), (1, 1))]
        return self.reduction(self.norm(torch.cat(corners, dim=-1)))


class Expanding(nn.Module):
    def __init__(self, inputs, outputs, factor):
        super().__init__()
        self.expand, self.norm = nn.Linear(inputs, outputs * factor**2, bias=False), nn.LayerNorm(outputs)
        self.factor = factor

    def forward(self, tokens):
        cells = self.expand(tokens).unflatten(-1, (self.factor, self.factor, -1))
        return self.norm(cells.transpose(2, 3).flatten(3, 4).flatten(1, 2))


class SwinUnet(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.patch_embed = Group(proj=nn.Conv2d(3, 96, 4, 4), norm=nn.LayerNorm(96))
        self.layers = nn.ModuleList(
            in_turn(blocks=swin_blocks(stage), downsample=Merging(96 * 2**stage) if stage < 3 else nn.Identity())
            for stage in range(4)
        )
        self.norm = nn.LayerNorm(768)
        self.layers_up = nn.ModuleList(
            [
                Expanding(768, 384, 2),
                in_turn(blocks=swin_blocks(2), upsample=Expanding(384, 192, 2)),
                in_turn(blocks=swin_blocks(1), upsample=Expanding(192, 96, 2)),
                in_turn(blocks=swin_blocks(0)),
            ]
        )
        self.concat_back_dim = nn.ModuleList(
            [nn.Identity(), *(nn.Linear(2 * width, width) for width in (384, 192, 96))]
        )
        self.norm_up, self.up, self.output = (
            nn.LayerNorm(96),
            Expanding(96, 96, 4),
            nn.Conv2d(96, classes, 1, bias=False),
        )

    def forward(self, grey):
        tokens, skips = self.patch_embed.norm(self.patch_embed.proj(grey.repeat(1, 3, 1, 1)).permute(0, 2, 3, 1)), []
        for layer in self.layers:
            skips.append(tokens)
            tokens = layer(tokens)
        tokens = self.layers_up[0](self.norm(tokens))
        for up in (1, 2, 3):
            tokens = self.layers_up[up](self.concat_back_dim[up](torch.cat([tokens, skips[3 - up]], dim=-1)))
        return self.output(self.up(self.norm_up(tokens)).permute(0, 3, 1, 2))


def conv_bn_relu(inputs, outputs):
    return in_turn(conv=nn.Conv2d(inputs, outputs, 3, padding=1), bn=nn.BatchNorm2d(outputs), relu=nn.ReLU())


class NonLocal(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.theta = nn.Conv2d(width, width // 2, 1)
        self.g, self.phi = (nn.Sequential(nn.Conv2d(width, width // 2, 1), nn.MaxPool2d(2)) for _ in range(2))
        self.W = nn.Sequential(nn.Conv2d(width // 2, width, 1), nn.BatchNorm2d(width))

    def forward(self, features):
        attention = (self.theta(features).flatten(2).mT @ self.phi(features).flatten(2)).softmax(dim=-1)
        attended = (attention @ self.g(features).flatten(2).mT).mT.unflatten(2, features.shape[2:])
        return features + self.W(attended)


class ACSNet(nn.Module):
    def __init__(self):
        super().__init__()
        resnet = resnet34()
        self.encoder1_conv, self.encoder1_bn = resnet.conv1, resnet.bn1
        widths = {5: (512, 512), 4: (1024, 256), 3: (512, 128), 2: (256, 64), 1: (192, 64)}
        for stage, (inputs, outputs) in widths.items():
            waist, doubled = inputs // 4, nn.UpsamplingBilinear2d(scale_factor=2)
            decoder = in_turn(conv1=conv_bn_relu(inputs, waist), conv2=conv_bn_relu(waist, outputs), up=doubled)
            self.add_module(f"decoder{stage}", decoder)
            if stage > 1:
                self.add_module(f"encoder{stage}", resnet.get_submodule(f"layer{stage - 1}"))
                side = in_turn(conv1=conv_bn_relu(outputs, outputs // 4), conv2=nn.Conv2d(outputs // 4, 1, 1))
                self.add_module(f"sideout{stage}", side)
                joined = widths[stage - 1][0]
                squeeze, excite = nn.Linear(joined, joined // 16, False), nn.Linear(joined // 16, joined, False)
                selection = Group(fc=nn.Sequential(squeeze, nn.ReLU(), excite, nn.Sigmoid()))
                self.add_module(f"asm{stage - 1}", Group(non_local=NonLocal(outputs), selayer=selection))
        self.outconv = nn.Sequential(conv_bn_relu(64, 32), nn.Dropout2d(0.1), nn.Conv2d(32, 1, 1))
        pools = [nn.Sequential(nn.AdaptiveAvgPool2d(bins), nn.Conv2d(512, 64, 1), nn.ReLU()) for bins in (1, 3, 5)]
        heads = [
            nn.Sequential(nn.Conv2d(256, width, 3, padding=1), nn.ReLU(), nn.UpsamplingBilinear2d(scale_factor=factor))
            for width, factor in ((256, 2), (128, 4), (64, 8), (64, 16))
        ]
        attended = nn.Sequential(nn.Conv2d(512, 64, 1), nn.ReLU(), NonLocal(64))
        self.gcm = Group(GCmodule=nn.ModuleList([*pools, attended]), GCoutmodel=nn.ModuleList(heads))

    def forward(self, images):
        part = self.get_submodule
        encoded = {1: self.encoder1_bn(self.encoder1_conv(images)).relu()}
        features = functional.max_pool2d(encoded[1], 3, 2, 1)
        for stage in range(2, 6):
            encoded[stage] = features = part(f"encoder{stage}")(features)
        to_size = nn.UpsamplingBilinear2d(features.shape[2:])
        context = torch.cat([to_size(branch(features)) for branch in self.gcm.GCmodule], dim=1)
        for stage, head in zip((5, 4, 3, 2), self.gcm.GCoutmodel, strict=True):
            decoded, asm = part(f"decoder{stage}")(features), part(f"asm{stage - 1}")
            doubt = 1 - (part(f"sideout{stage}")(decoded).sigmoid() - 0.5).abs() / 0.5
            joined = torch.cat([encoded[stage - 1] * (1 + doubt), asm.non_local(decoded), head(context)], dim=1)
            features = joined * asm.selayer.fc(joined.mean(dim=(2, 3)))[..., None, None]
        return self.outconv(self.decoder1(features))
