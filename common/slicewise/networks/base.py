"""The contract that all networks share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

SIZE_MULTIPLE = 16


class SliceNetwork(nn.Module):
    """Pads any input to a size that the network can halve four times, and crops the logits back."""

    # Input pixels per cell of the finest feature map. The plan enlarges small structures for coarse networks.
    feature_stride = 1
    # False where the computation depends on the input's size, so that an exported graph holds for one size only.
    exports_any_size: ClassVar[bool] = True
    # True where most of the time goes into large convolutions and linear layers.
    gains_from_int8: ClassVar[bool] = False
    # The timm weights that initialise the encoder.
    imagenet_name: str | None = None
    # The name of the last layer's bias.
    output_bias: ClassVar[str]
    recompute_activations = False

    def forward(self, images: Tensor) -> Tensor:
        """The (N, K, H, W) logits of (N, C, H, W) images of any size."""
        height, width = images.shape[-2:]
        padding = (0, _shortfall(width), 0, _shortfall(height))
        return self.outputs(functional.pad(images, padding))[0][..., :height, :width]

    def outputs(self, images: Tensor) -> list[Tensor]:
        """The logits, then any side outputs, for images whose sides are multiples of `SIZE_MULTIPLE`."""
        raise NotImplementedError

    def load_imagenet(self, weights: Mapping[str, Tensor]) -> None:
        """Initialise from the state dict of `imagenet_name`. A missing tensor is an error."""
        raise NotImplementedError

    def set_priors(self, log_shares: Tensor) -> None:
        """Start the output at the classes' frequencies, which a short run would otherwise spend long learning."""
        bias = self.get_parameter(self.output_bias)
        bias.data.copy_(log_shares.repeat_interleave(len(bias) // len(log_shares)))

    def fix_shapes(self) -> None:
        """Swap in layers that give the same result sooner, in a graph that is converted for one shape of input."""

    def stage(self, module: nn.Module, features: Tensor) -> Tensor:
        """Run one stage, trading time for memory where gradient checkpointing is on."""
        if self.recompute_activations and self.training:
            return checkpoint(
                module, features, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_held(module))
            )
        return module(features)


@contextmanager
def _statistics_held(module: nn.Module) -> Iterator[None]:
    """A stage that is computed again must not count its batch in BatchNorm's running statistics again."""
    norms = [norm for norm in module.modules() if isinstance(norm, nn.BatchNorm2d)]
    before = [(norm.momentum, norm.get_buffer("num_batches_tracked").clone()) for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, (momentum, batches) in zip(norms, before, strict=True):
            norm.momentum, norm.num_batches_tracked = momentum, batches


def _shortfall(size: int) -> int:
    # Without a remainder, which makes an export for any size several times slower.
    return (size + SIZE_MULTIPLE - 1) // SIZE_MULTIPLE * SIZE_MULTIPLE - size


def resize(features: Tensor, like: Tensor, align_corners: bool = False) -> Tensor:
    """Bilinear interpolation to the height and width of `like`."""
    return functional.interpolate(features, like.shape[-2:], mode="bilinear", align_corners=align_corners)


def adapt_first_layer(weight: Tensor, channels: int) -> Tensor:
    """RGB filters for `channels` inputs, such that a grey image gives the features of its three-fold copy."""
    return weight if channels == 3 else torch.cat([weight.sum(dim=1, keepdim=True) / channels] * channels, dim=1)
