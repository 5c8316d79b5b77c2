"""A trained network with its large layers in 8-bit integers, in the form that OpenVINO turns into integer kernels."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

# Processors without VNNI add pairs of products in 16 bits, which weights of all 8 bits would overflow.
_LARGEST_WEIGHT = 63
_LEVELS = 255
# Smaller layers take little of the time, and lose the most by rounding.
_FEWEST_INPUTS, _FEWEST_OUTPUTS = 32, 16

type _Dense = nn.Conv2d | nn.Linear


def in_int8[Network: nn.Module](network: Network, examples: Tensor) -> Network:
    """A copy whose ranges suit these (N, C, H, W) inputs. The first layer and the last stay as they are."""
    rounded = copy.deepcopy(network).eval()
    names = {
        layer: name
        for name, layer in rounded.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear) and getattr(layer, "groups", 1) == 1
    }
    # In the order in which the layers run: the lowest, the highest and the mean input in each channel.
    seen: dict[_Dense, list[Tensor]] = {}

    def watch(layer: _Dense, inputs: tuple[Tensor]) -> None:
        values = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        # A layer that sees one value for each image gates whole channels.
        if values.numel() > len(values) * values.shape[-1]:
            values = values.flatten(0, -2)
            seen.setdefault(layer, []).append(torch.stack([values.amin(0), values.amax(0), values.mean(0)]))

    hooks = [layer.register_forward_pre_hook(watch) for layer in names]
    with torch.no_grad():
        for batch in examples.split(max(1, 2**16 // examples[0, 0].numel())):
            rounded(batch)
        for hook in hooks:
            hook.remove()
        for layer in list(seen)[1:-1]:
            if layer.weight[0].numel() >= _FEWEST_INPUTS and len(layer.weight) >= _FEWEST_OUTPUTS:
                lows, highs, means = torch.stack(seen[layer]).unbind(1)
                rounded.set_submodule(names[layer], _Int8(layer, lows.min().item(), highs.max().item(), means.mean(0)))
    return rounded


class _Int8(nn.Module):
    """A linear layer becomes a convolution too: without VNNI, only those are quicker in integers."""

    bias: Tensor
    integers: Tensor
    steps: Tensor

    def __init__(self, layer: _Dense, low: float, high: float, mean: Tensor) -> None:
        super().__init__()
        is_conv = isinstance(layer, nn.Conv2d)
        self.geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation")} if is_conv else {}
        low, high = min(low, 0), max(high, 1e-6)
        self.step = (high - low) / _LEVELS
        self.zero = round(-low / self.step)
        weight = layer.weight if self.geometry else layer.weight[..., None]
        steps = weight.abs().amax(dim=list(range(1, weight.ndim)), keepdim=True).clamp_min(1e-12) / _LARGEST_WEIGHT
        integers = _rounded_keeping_sums((weight / steps).flatten(2)).view(weight.shape)
        # What the rounding takes from an average output goes into the bias.
        lost = (weight - integers * steps).flatten(2).sum(dim=2) @ mean
        self.register_buffer("bias", lost if layer.bias is None else lost + layer.bias)
        self.register_buffer("integers", integers.to(torch.int8).contiguous())
        self.register_buffer("steps", steps)

    def forward(self, features: Tensor) -> Tensor:
        weight = self.integers.float() * self.steps
        if self.geometry:
            return functional.conv2d(self._rounded(features), weight, self.bias, **self.geometry)
        # In three dimensions, OpenVINO sees that the two transpositions move nothing.
        tokens = self._rounded(features.reshape(1, -1, features.shape[-1])).transpose(1, 2)
        return functional.conv1d(tokens, weight, self.bias).transpose(1, 2).reshape(*features.shape[:-1], -1)

    def _rounded(self, features: Tensor) -> Tensor:
        return torch.fake_quantize_per_tensor_affine(features, self.step, self.zero, 0, _LEVELS)


def _rounded_keeping_sums(kernels: Tensor) -> Tensor:
    """Round (..., taps) so that each kernel's sum is rounded too: on smooth features, its error is what shows."""
    floors = kernels.floor()
    rests = kernels - floors
    ranks = rests.argsort(dim=-1, descending=True).argsort(dim=-1)
    return floors + (ranks < rests.sum(dim=-1, keepdim=True).round())
