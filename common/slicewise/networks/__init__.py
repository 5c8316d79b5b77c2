"""The networks. Each maps (N, C, H, W) to logits (N, K, H, W), and is imported only when it is asked for."""

import importlib
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from slicewise_data.core.errors import UsageError, unknown_name

if TYPE_CHECKING:
    from slicewise.networks.base import SliceNetwork

_MODULES = {
    "SwinUnet": "swin_unet",
    "ACSNet": "acsnet",
    "SMLP": "s_mlp",
    "CDCADeepLab": "cdca_deeplab",
    "BaselineUNet": "baseline_unet",
}
__all__ = ["SMLP", "ACSNet", "BaselineUNet", "CDCADeepLab", "SwinUnet"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def network_class(definition: Mapping[str, Any]) -> type[SliceNetwork]:
    """The class that a config's `network_def` names, once its options have been checked."""
    name = definition["_target_"].removeprefix(f"{__name__}.")
    if name not in _MODULES:
        raise unknown_name("network", name, _MODULES)
    network = __getattr__(name)
    known = inspect.signature(network).parameters
    for option in definition.keys() - known.keys() - {"_target_"}:
        raise unknown_name(f"{name} option", option, known)
    return network


def build_network(definition: Mapping[str, Any]) -> SliceNetwork:
    """Build a `network_def` without running any other part of its config."""
    network = network_class(definition)
    try:
        return network(**{key: value for key, value in definition.items() if key != "_target_"})
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot build {network.__name__}: {error}") from error
