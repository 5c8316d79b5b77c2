"""Two changes that make a training step on the CPU quicker and leave its result as it is."""

import ctypes
import platform

import torch
from torch import Tensor, nn
from torch.nn import functional

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 * 2**20
_SMALL_MAP_PIXELS = 64


def keep_freed_memory() -> None:
    """By default glibc hands each freed tensor back to the system, and the next step faults every page in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


class SmallMapConv(nn.Conv2d):
    """A 3 x 3 convolution that is a matrix product on small maps.

    There, oneDNN spends longer re-ordering the weights than multiplying, and computes dilated taps that only
    ever see padding.
    """

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[-2:]
        if height * width > _SMALL_MAP_PIXELS:
            return super().forward(features)
        pixels, weights = features.permute(0, 2, 3, 1), self.weight.permute(0, 2, 3, 1)
        reach, stride = self.dilation[0], self.stride[0]
        if reach >= max(height, width):
            pixels, weights = pixels[:, ::stride, ::stride], weights[:, 1, 1]
        else:
            padded, offsets = functional.pad(pixels, (0, 0, *[reach] * 4)), (0, reach, 2 * reach)
            taps = [
                padded[:, row : row + height : stride, column : column + width : stride]
                for row in offsets
                for column in offsets
            ]
            pixels = torch.cat(taps, dim=-1)
        outputs = functional.linear(pixels.flatten(0, 2), weights.flatten(1), self.bias)
        return outputs.unflatten(0, pixels.shape[:3]).permute(0, 3, 1, 2)


def use_small_map_convs(network: nn.Module) -> None:
    for conv in network.modules():
        if type(conv) is nn.Conv2d and (conv.kernel_size, conv.groups, conv.padding) == ((3, 3), 1, conv.dilation):
            conv.__class__ = SmallMapConv
