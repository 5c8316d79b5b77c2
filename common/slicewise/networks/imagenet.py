"""ImageNet weights, from a local file, the Hugging Face cache or, failing those, the hub."""

import logging
from pathlib import Path

from torch import nn

from slicewise.networks.base import SliceNetwork
from slicewise_data.core.errors import InputError, UsageError, describe

_log = logging.getLogger(__name__)


def initialise_from_imagenet(network: nn.Module, weights_file: Path | None = None) -> None:
    """Load the encoder's weights, if the network has such an encoder."""
    if not isinstance(network, SliceNetwork) or network.imagenet_name is None:
        if weights_file:
            raise UsageError(f"{type(network).__name__} has no ImageNet encoder; to start from a model, use finetune")
        return
    name = network.imagenet_name

    from huggingface_hub import try_to_load_from_cache
    from timm.models import get_pretrained_cfg, load_state_dict, load_state_dict_from_hf

    if weights_file is None:
        repository = getattr(get_pretrained_cfg(name), "hf_hub_id", None) or f"timm/{name}"
        # timm asks the hub even for a cached file, and a hospital network may not answer.
        cached = try_to_load_from_cache(repository, "model.safetensors")
        if isinstance(cached, str):
            weights_file = Path(cached)
    try:
        if weights_file:
            weights = load_state_dict(str(weights_file))
        else:
            _log.info("Downloading the ImageNet weights %s from huggingface.co", repository)
            weights = load_state_dict_from_hf(repository, weights_only=True)
    except Exception as error:  # The hub client and the two file formats each have their own.
        raise InputError(
            f"cannot get the ImageNet weights {name} ({describe(error)[:160]}); set pretrained to a copy of "
            f"model.safetensors from huggingface.co/timm/{name}, or to false to start from random weights"
        ) from error
    try:
        network.load_imagenet(weights)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"the ImageNet weights do not fit {name}: {describe(error)[:200]}") from error
