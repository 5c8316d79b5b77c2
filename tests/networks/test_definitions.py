"""Networks from a config's `network_def`: ours, MONAI's, and any other."""

import pytest
import torch
from support import python

from slicewise.networks import build_network, is_known, with_channels
from slicewise_data.core.errors import UsageError

UNET = {"_target_": "UNet", "channels": [4, 8], "strides": [2]}


@pytest.mark.parametrize(
    ("change", "known"),
    [
        ({}, True),
        ({"_target_": "monai.networks.nets.UNet"}, True),
        ({"_target_": "monai.networks.nets.unet.UNet"}, True),
        ({"_target_": "monai.networks.nets.unet.nn.UNet"}, False),
        ({"_target_": "elsewhere.UNet"}, False),
        ({"_target_": "download_url"}, False),
        ({"_target_": "torch.nn.Conv2d"}, False),
        ({"act": {"_target_": "torch.nn.ReLU"}}, False),
        ({"channels": [4, "$4 + 4"]}, False),
        ({"_target_": "FlexibleUNet", "pretrained": True}, False),
    ],
)
def test_only_our_networks_and_monais_with_plain_options_are_known(change, known):
    assert is_known(UNET | change) is known


def test_ours_are_known_without_torch():
    script = "import sys, slicewise.networks as n; print(n.is_known({'_target_': 'slicewise.networks.SMLP'}))"
    assert python("-c", f"{script}; print('torch' in sys.modules)").succeeded().out.split() == ["True", "False"]


@pytest.mark.parametrize(
    "definition", [UNET, {"_target_": "torch.nn.Conv2d", "kernel_size": 1}, {"_target_": "slicewise.networks.SMLP"}]
)
def test_any_network_gets_its_channels(definition):
    assert build_network(with_channels(definition, 5, 3))(torch.zeros(2, 5, 32, 32)).shape == (2, 3, 32, 32)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"_target_": "UNett"}, "did you mean 'UNet'"),
        ({"_target_": "nowhere.Net"}, "PYTHONPATH"),
        ({"chanels": [4]}, "did you mean 'channels'"),
        ({"channels": [4]}, "cannot build UNet: the length of `channels`"),
    ],
)
def test_a_wrong_definition_is_refused_by_name(change, words):
    with pytest.raises(UsageError, match=words):
        build_network(with_channels(UNET | change, 1, 2))
