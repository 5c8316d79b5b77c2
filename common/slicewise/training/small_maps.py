"""Quicker convolutions on small maps for training on the CPU, with the same result."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

_SMALL_MAP_PIXELS = 16


class SmallMapConv(nn.Conv2d):
    """A 3 x 3 convolution that is a matrix product on small maps.

    There, oneDNN spends longer re-ordering the weights than multiplying, and computes dilated taps that only
    ever see padding.
    """

    def forward(self, features: Tensor) -> Tensor:
        """What `nn.Conv2d` gives."""
        height, width = features.shape[-2:]
        if height * width > _SMALL_MAP_PIXELS:
            return super().forward(features)
        pixels, weights = features.permute(0, 2, 3, 1), self.weight.permute(0, 2, 3, 1)
        reach, stride = self.dilation[0], self.stride[0]
        shape = pixels[:, ::stride, ::stride].shape[:3]
        if reach >= max(height, width):
            pixels, weights = pixels[:, ::stride, ::stride], weights[:, 1, 1]
        else:
            pixels = _taps(height, width, reach, stride).expand(len(pixels), -1, -1).bmm(pixels.flatten(1, 2))
        outputs = functional.linear(pixels.reshape(shape.numel(), -1), weights.flatten(1), self.bias)
        return outputs.unflatten(0, shape).permute(0, 3, 1, 2)


@functools.cache
def _taps(height: int, width: int, reach: int, stride: int) -> Tensor:
    """Zeros and ones that pick each output pixel's nine inputs: one product, where slicing takes nine passes back."""
    with torch.inference_mode(False):
        spikes = torch.eye(height * width).view(-1, 1, height, width)
        return functional.unfold(spikes, 3, reach, reach, stride).permute(2, 1, 0).flatten(0, 1).contiguous()


def use_small_map_convs(network: nn.Module) -> None:
    """Replace each plain 3 x 3 convolution by a `SmallMapConv` that holds the same parameters."""
    for name, conv in list(network.named_modules()):
        if type(conv) is nn.Conv2d and (conv.kernel_size, conv.groups, conv.padding) == ((3, 3), 1, conv.dilation):
            reach, stride = conv.dilation[0], conv.stride[0]
            quicker = SmallMapConv(conv.in_channels, conv.out_channels, 3, stride, reach, reach, device="meta")
            quicker.weight, quicker.bias = conv.weight, conv.bias
            network.set_submodule(name, quicker)
