"""The glue between a MONAI config and the library: where the bundle is, and whether its overrides make sense."""

import inspect
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow

from slicewise.store.bundle import Bundle
from slicewise.system.console import one_line_errors, process_start, show_messages
from slicewise_data.core.errors import UsageError, unknown_name

T = TypeVar("T")
# Sections that take any key, and are checked by what reads them.
_OPEN_SECTIONS = {"network_def", "plan", "settings", "recipes"}
# Keys that MONAI itself adds.
_MONAI_KEYS = {
    "_meta_",
    "_disabled_",
    "_requires_",
    "save_execute_config",
    "tracking_uri",
    "experiment_name",
    "run_name",
}


class Runnable(Protocol):
    def run(self) -> Any: ...


def bundle_root() -> str:
    """The running config's bundle. MONAI does not pass this on: `"."` would be the working directory."""
    workflow = _running(ConfigWorkflow)
    return str(workflow.config_root_path.resolve().parent if workflow else Path.cwd())


def written(config_id: str) -> Any:
    """An item of the running config as it is written, rather than the object that it would build."""
    parser = _running(ConfigParser)
    return parser.get(config_id) if parser else None


def check_overrides(config_name: str) -> None:
    """MONAI accepts a mistyped override in silence, so compare the running config with its file."""
    if (workflow := _running(ConfigWorkflow)) is None:
        return
    with one_line_errors():
        config = workflow.parser.get()
        if workflow.run_id not in workflow.parser:
            raise unknown_name("run id", workflow.run_id, (key for key in config if config[key] == config["run"]))
        if (own := Bundle(Path(bundle_root()))).config_file(config_name).is_file():
            _compare(config, own.config(config_name), json.dumps(config, default=str), "")


def launch(job: Runnable) -> None:
    """Run a trainer or evaluator as a command."""
    show_messages()
    with one_line_errors():
        job.run()


def command_start() -> float:
    """When the time limit began: with the process if the process is this command, and otherwise now."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    return process_start() if main and main.name == "monai.bundle.__main__" else time.monotonic()


def as_typed(name: str, value: Any) -> Any:
    """Fire turns `1.20` into a number and `a,b` into a tuple; for a path or a name, take back what was typed."""
    if value is None or isinstance(value, str | Path):
        return value
    for option, following in zip(sys.argv, [*sys.argv[1:], "--"], strict=True):
        if option.startswith(f"--{name}="):
            return option.partition("=")[2]
        if option == f"--{name}" and not following.startswith("--"):
            return following
    return value


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value := as_typed(name, value), str | Path) or value == "":
        raise UsageError(f"--{name} is required")
    return Path(value).expanduser().resolve()


def as_flag(name: str, value: Any) -> bool:
    """Fire leaves `false` as text, which would count as true."""
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise UsageError(f"--{name} is true or false, not '{value}'")
    return str(value).lower() in ("true", "1")


def _compare(running: Mapping[str, Any], own: Mapping[str, Any], text: str, prefix: str) -> None:
    for key, value in running.items():
        if key not in own:
            if key not in _MONAI_KEYS and f"@{prefix}{key}" not in text:
                raise unknown_name("config override", prefix + key, (prefix + known for known in own))
        elif key not in _OPEN_SECTIONS and _is_same_component(value, own[key]):
            _compare(value, own[key], text, f"{prefix}{key}#")


def _is_same_component(one: Any, other: Any) -> bool:
    """Another component in the same place has arguments of its own."""
    return isinstance(one, dict) and isinstance(other, dict) and one.get("_target_") == other.get("_target_")


def _running[T](kind: type[T]) -> T | None:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
