"""The networks. Each maps (N, C, H, W) to logits (N, K, H, W), and is imported only when it is asked for.

A definition is a config's `network_def`. It may name one of ours, one of MONAI's, or any importable torch module.
"""

import importlib
import inspect
import pydoc
from collections.abc import Mapping
from typing import Any

from slicewise_data.core.errors import UsageError, describe, unknown_name

_MODULES = {
    "SwinUnet": "swin_unet",
    "ACSNet": "acsnet",
    "SMLP": "s_mlp",
    "CDCADeepLab": "cdca_deeplab",
    "BaselineUNet": "baseline_unet",
}
__all__ = ["SMLP", "ACSNet", "BaselineUNet", "CDCADeepLab", "SwinUnet"]
_MONAI_NETS = "monai.networks.nets"
# What networks call their numbers of inputs and outputs.
_INPUT_OPTIONS = ("in_channels", "in_chans", "input_channels", "n_input_channels")
_OUTPUT_OPTIONS = ("out_channels", "num_classes", "classes", "out_classes", "n_classes")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def is_own(definition: Mapping[str, Any]) -> bool:
    """Whether the definition names one of slicewise's networks. This imports nothing."""
    return _short_name(definition) in _MODULES


def is_known(definition: Mapping[str, Any]) -> bool:
    """Whether building it runs only our code or MONAI's, and fetches nothing. For ours, torch is not imported."""
    options = _options(definition)
    if not _is_data(options):
        return False
    if is_own(definition):
        return True
    loads_weights = any(value for key, value in options.items() if key.startswith("pretrain"))
    return not loads_weights and _monai_class(str(definition.get("_target_"))) is not None


def network_class(definition: Mapping[str, Any]) -> Any:
    """The class or function that a definition names, once its options have been checked. This may import any module."""
    name = _short_name(definition)
    network = __getattr__(name) if is_own(definition) else _other_class(name)
    known = inspect.signature(network).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for option in _options(definition).keys() - known.keys():
            raise unknown_name(f"{name} option", option, known)
    return network


def with_channels(definition: Mapping[str, Any], inputs: int, outputs: int) -> dict[str, Any]:
    """The definition for these numbers of channels, under whatever names its network has for them."""
    sized = {key: value for key, value in definition.items() if key not in ("in_channels", "out_channels")}
    known = inspect.signature(network_class(sized)).parameters
    for names, count in ((_INPUT_OPTIONS, inputs), (_OUTPUT_OPTIONS, outputs)):
        taken = [name for name in names if name in known] or [name for name in names if name in definition]
        if taken:
            sized[taken[0]] = count
    if "spatial_dims" in known:
        sized.setdefault("spatial_dims", 2)
    return sized


def build_network(definition: Mapping[str, Any]) -> Any:
    """Build a definition, as a torch module, without running any other part of its config."""
    network = network_class(definition)
    try:
        return network(**_options(definition)) if is_own(definition) else _build_other(network, definition)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = describe(error.__cause__ or error).partition(": ")[2]
        raise UsageError(f"cannot build {_short_name(definition)}: {cause}") from error


def _build_other(network: Any, definition: Mapping[str, Any]) -> Any:
    import torch
    from monai.bundle import ConfigParser

    # Ours can be built on the meta device and filled from a file. Others may hold tensors that no file has.
    with torch.device("cpu"):
        module = ConfigParser({"network": {"_target_": network, **_options(definition)}}).get_parsed_content("network")
    if not isinstance(module, torch.nn.Module):
        raise TypeError("it is not a torch module")
    # Only ours are known to pad an input of any size.
    module.exports_any_size = False  # type: ignore[assignment]
    return module


def _short_name(definition: Mapping[str, Any]) -> str:
    return str(definition.get("_target_")).removeprefix(f"{__name__}.")


def _options(definition: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in definition.items() if key not in ("_target_", "_desc_")}


def _is_data(value: Any) -> bool:
    """Whether MONAI would leave the value alone, rather than build it or run it as code, a reference or a macro."""
    if isinstance(value, Mapping):
        return "_target_" not in value and _is_data(list(value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return not (isinstance(value, str) and value.startswith(("$", "@", "%")))


def _monai_class(name: str) -> Any:
    """MONAI's network of this short or full name, or None. No module outside MONAI is imported."""
    module, _, short = name.rpartition(".")
    if module and not f"{module}.".startswith(f"{_MONAI_NETS}."):
        return None
    found = getattr(importlib.import_module(_MONAI_NETS), short, None)
    is_network = inspect.isclass(found) and hasattr(found, "forward") and found.__module__.startswith(_MONAI_NETS)
    return found if is_network and module in ("", _MONAI_NETS, found.__module__) else None


def _other_class(name: str) -> Any:
    if found := _monai_class(name):
        return found
    if "." not in name:
        monai_names = filter(_monai_class, dir(importlib.import_module(_MONAI_NETS)))
        raise unknown_name("network", name, [*_MODULES, *monai_names])
    try:
        found = pydoc.locate(name)
    except pydoc.ErrorDuringImport as error:
        raise UsageError(f"cannot import the network {name}: {describe(error)}") from error
    if not callable(found):
        raise UsageError(f"cannot import the network {name}; install its package, or put its folder on PYTHONPATH")
    return found
