"""The glue between a MONAI config and the library: where the bundle is, and whether its overrides make sense."""

import inspect
import sys
import time
from pathlib import Path
from typing import Any, Protocol

from monai.bundle import ConfigParser, ConfigWorkflow

from slicewise.store.bundle import Bundle
from slicewise.store.overrides import check_against
from slicewise.store.written import is_plain
from slicewise.system.console import one_line_errors, process_start
from slicewise.system.process import set_up_command
from slicewise_data.core.errors import UsageError, unknown_name


class Runnable(Protocol):
    """A trainer or an evaluator."""

    def run(self) -> Any:
        """Do the whole job."""


def bundle_root() -> str:
    """The running config's bundle. MONAI does not pass this on: `"."` would be the working directory."""
    workflow = _running(ConfigWorkflow)
    return str(workflow.config_root_path.resolve().parent if workflow else Path.cwd())


def written(config_id: str) -> Any:
    """An item of the running config as it is written, rather than the object that it would build."""
    parser = _running(ConfigParser)
    return parser.get(config_id) if parser else None


def described(config_id: str) -> dict[str, Any] | None:
    """A component of the running config, unbuilt, but with the references and expressions in it worked out."""
    parser, component = _running(ConfigParser), written(config_id)
    if parser is None or component is None:
        return None
    if not isinstance(component, dict):
        raise UsageError(f"{config_id} must be a component with a _target_")
    return {
        key: value if is_plain(value) else parser.get_parsed_content(f"{config_id}#{key}")
        for key, value in component.items()
    }


def check_overrides(config_name: str) -> None:
    """MONAI accepts a mistyped override in silence, so compare the running config with its file."""
    workflow = _running(ConfigWorkflow)
    if workflow is None or workflow.parser is not _running(ConfigParser):
        return
    with one_line_errors():
        config, own = workflow.parser.get(), Bundle(Path(bundle_root()))
        if workflow.run_id not in workflow.parser:
            raise unknown_name("run id", workflow.run_id, (key for key in config if config[key] == config["run"]))
        if own.config_file(config_name).is_file():
            check_against(config, own.config(config_name), _open_sections(config_name))


def launch(job: Runnable) -> None:
    """Run a trainer or evaluator as a command."""
    set_up_command()
    # Whoever runs a bundle's config has chosen to run its code.
    with one_line_errors(), Bundle(Path(bundle_root()), trusted=True).in_use():
        job.run()


def command_start() -> float:
    """When the time limit began: with the process if the process is this command, and otherwise now."""
    return process_start() if is_monais_command() else time.monotonic()


def is_monais_command() -> bool:
    """Whether the process is `python -m monai.bundle`, rather than a program that calls MONAI."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    return bool(main and main.name == "monai.bundle.__main__")


def as_path(name: str, value: Any) -> Path:
    """An option that names a file or folder. Fire reads `1.20` as 1.2 and `a,b` as a tuple, and the name is lost."""
    if value is None or value == "" or isinstance(value, bool):
        raise UsageError(f"--{name} is required")
    if not isinstance(value, str | Path):
        raise UsageError(f"MONAI read --{name} as the value {value!r}, not as a path; start the path with ./")
    return Path(value).expanduser().resolve()


def as_flag(name: str, value: Any) -> bool:
    """Fire leaves `false` as text, which would count as true."""
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise UsageError(f"--{name} is true or false, not '{value}'")
    return str(value).lower() in ("true", "1")


def _open_sections(config_name: str) -> dict[str, list[str]]:
    if config_name != "train":
        return {}

    from slicewise.plan.plan import Plan
    from slicewise.training.settings import Settings

    return {"settings": list(Settings.model_fields), "plan": ["window", *Plan.model_fields]}


def _running[T](kind: type[T]) -> T | None:
    """The nearest caller of this kind.

    MONAI gives a config's expressions no way to the file that they came from, nor to overrides that nothing refers to.
    Without this, a bundle would run only from its own folder, and a mistyped option would pass in silence.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
