"""timm's ResNets as an encoder of five feature maps."""

from collections.abc import Callable, Mapping

import timm
from torch import Tensor, nn

from slicewise.networks.base import adapt_first_layer

_FAMILIES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


class ResNetEncoder(nn.Module):
    """`name` is timm's, such as resnet18.a1_in1k. `channels` lists the widths of the maps."""

    def __init__(self, name: str, in_channels: int, output_stride: int = 32) -> None:
        super().__init__()
        if not name.startswith(_FAMILIES) or not timm.is_model(name):
            raise ValueError(f"'{name}' is not one of timm's ResNets, such as resnet18.a1_in1k")
        self.resnet = timm.create_model(name, in_chans=in_channels, num_classes=0, output_stride=output_stride)
        self.channels = [stage["num_chs"] for stage in self.resnet.feature_info]  # type: ignore[union-attr]

    def forward(self, images: Tensor, run: Callable[[nn.Module, Tensor], Tensor]) -> list[Tensor]:
        """The maps, finest first. `run` applies each stage, as `SliceNetwork.stage` does."""
        part = self.resnet.get_submodule
        maps = [part("act1")(part("bn1")(part("conv1")(images)))]
        features = part("maxpool")(maps[0])
        for number in range(1, 5):
            features = run(part(f"layer{number}"), features)
            maps.append(features)
        return maps

    def load_imagenet(self, weights: Mapping[str, Tensor]) -> None:
        """Load timm's state dict strictly, with its first layer adapted to our number of inputs."""
        state = {key: tensor for key, tensor in weights.items() if not key.startswith("fc.")}
        state["conv1.weight"] = adapt_first_layer(
            state["conv1.weight"], self.resnet.get_parameter("conv1.weight").shape[1]
        )
        self.resnet.load_state_dict(state)
