"""Refusing, by name, an override of a config that could have no effect."""

import inspect
import json
import pydoc
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from monai.bundle import ConfigComponent

from slicewise.store.written import MODEL_OPTIONS, Config, is_referred_to
from slicewise_data.core.errors import UsageError, unknown_name

# Sections that take any key, and are checked by what reads them.
_OPEN_SECTIONS = {"network_def", "plan", "settings", "recipes"}
# Keys that MONAI itself reads or adds.
_MONAI_KEYS = {
    *ConfigComponent.non_arg_keys,
    *("_meta_", "finalize", "save_execute_config", "tracking_uri", "experiment_name", "run_name"),
}


def check_against(running: Config, own: Config, fields: Mapping[str, Collection[str]]) -> None:
    """Compare a running config with its file. `fields` lists the names that belong in each open section."""
    text = json.dumps(running, default=str)
    # The model of an older bundle takes today's options too.
    options = MODEL_OPTIONS if "model" in own else ()
    for key, value in running.items():
        if key in own:
            if key not in _OPEN_SECTIONS:
                _check_part(key, value, own[key], text)
        elif is_referred_to(key, text):
            _check_part(key, value, None, text)
        elif key not in _MONAI_KEYS and key not in options:
            raise _misplaced(key, own, fields)


def _check_part(config_id: str, running: Any, own: Any, text: str) -> None:
    if running == own:
        return
    if isinstance(running, list):
        for index, item in enumerate(running):
            _check_part(f"{config_id}#{index}", item, None, text)
    elif isinstance(running, dict):
        is_same = isinstance(own, dict) and own.get("_target_") == running.get("_target_")
        written = own if is_same else {}
        known = _parameters(running) if "_target_" in running else (list(written) or None)
        for key, value in running.items():
            inner = f"{config_id}#{key}"
            is_used = key in written or key in _MONAI_KEYS or is_referred_to(inner.replace("#", "::"), text)
            if known is not None and key not in known and not is_used:
                raise unknown_name("config override", inner, (f"{config_id}#{name}" for name in known))
            if key not in _OPEN_SECTIONS:
                _check_part(inner, value, written.get(key), text)


def _parameters(component: Config) -> list[str] | None:
    """The names of a component's arguments; None if it takes any, or cannot be found yet."""
    target = ConfigComponent(component).resolve_module_name()
    try:
        found = pydoc.locate(target) if isinstance(target, str) else target
        parameters = inspect.signature(found).parameters  # type: ignore[arg-type]
    except TypeError, ValueError, pydoc.ErrorDuringImport:
        return None
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return None if takes_any else list(parameters)


def _misplaced(key: str, own: Config, fields: Mapping[str, Collection[str]]) -> UsageError:
    """The error for an unknown top-level id, which points to the place where that name belongs."""
    homes = [f"{section}#{key}" for section, names in fields.items() if key in names]
    homes += [config_id for config_id in _nested_ids(own, "") if config_id.endswith(f"#{key}")]
    if "network_def" in own and key in (_parameters(own["network_def"]) or ()):
        homes.append(f"network_def#{key}")
    if homes:
        return UsageError(f"unknown config override '{key}': use --{homes[0]}")
    inner = [f"{section}#{name}" for section, names in fields.items() for name in names]
    error = unknown_name("config override", key, [*own, *inner])
    return error if "did you mean" in str(error) else unknown_name("config override", key, own)


def _nested_ids(section: Config, prefix: str) -> Iterator[str]:
    for key, value in section.items():
        yield prefix + key
        if isinstance(value, dict) and key != "recipes":
            yield from _nested_ids(value, f"{prefix}{key}#")
