"""MONAI's residual U-Net, the baseline that `slicewise compare` sets beside the four networks."""

from monai.networks.nets import UNet
from torch import Tensor

from slicewise.networks.base import SliceNetwork


class BaselineUNet(SliceNetwork):
    """Five levels of 16 to 256 channels, with two residual units each."""

    feature_stride = 2
    output_bias = "unet.model.2.1.conv.unit0.conv.bias"

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.unet = UNet(2, in_channels, out_channels, (16, 32, 64, 128, 256), (2,) * 4, num_res_units=2, norm="batch")

    def outputs(self, images: Tensor) -> list[Tensor]:
        """The logits; there are no side outputs."""
        return [self.stage(self.unet, images)]
