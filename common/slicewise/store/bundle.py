"""Finding bundles and the files in them, and whether what they name may run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from slicewise import networks
from slicewise.plan.plan import Plan
from slicewise.store.written import COMMAND_OPTIONS, MODEL_OPTIONS, arguments_of, edited_ids, is_plain
from slicewise_data.core.errors import InputError, UsageError, unknown_name
from slicewise_data.core.files import content_digest, digest, read_json

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the bundles in the package; a checkout holds them at its top.
SHIPPED = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parents[1] / "bundles"

_VOUCHED_FOR: ContextVar[tuple[Path, ...]] = ContextVar("vouched_for", default=())


@dataclass(frozen=True)
class Bundle:
    """A template or a trained model on disk. Reading one runs nothing that it holds."""

    root: Path
    # Whether the user vouches for the code that its configs name.
    trusted: bool = field(default=False, compare=False)
    # A running config's `network_def`, which stands in for the one in inference.json.
    network: dict[str, Any] | None = field(default=None, compare=False)

    @classmethod
    def find(cls, name: str | Path, trusted: bool = False) -> Bundle:
        """A bundle's folder, or the name of a shipped one."""
        path = Path(name).expanduser()
        for root in (path, SHIPPED / path):
            if (root / "configs").is_dir():
                return cls(root.resolve(), trusted)
        if path.exists():
            raise UsageError(f"{name} is not a bundle: it has no configs folder")
        if len(path.parts) > 1:
            raise UsageError(f"the model folder {name} does not exist")
        raise unknown_name("model or template", str(name), (root.name for root in SHIPPED.iterdir()))

    @staticmethod
    def templates() -> list[str]:
        """The names of the shipped bundles that have no weights."""
        return sorted(root.name for root in SHIPPED.iterdir() if not Bundle(root).is_trained)

    def config_file(self, name: str) -> Path:
        """Where the config of this name, such as `inference`, lies."""
        return self.root / "configs" / f"{name}.json"

    def config(self, name: str) -> dict[str, Any]:
        """A config as it is written."""
        content = read_json(self.config_file(name))
        if not isinstance(content, dict):
            raise InputError(f"{self.config_file(name)} is not a config: it holds no JSON object")
        return content

    def options(self, name: str) -> dict[str, Any]:
        """The options that a config sets to a plain value. An exported model may have no such config."""
        config = self.config(name) if self.config_file(name).is_file() else {}
        options = {key: config.get(key) for key in (*MODEL_OPTIONS, *COMMAND_OPTIONS)}
        for key in ("formats", "series_description", "series_uid"):
            if not isinstance(options[key], str | list | dict | None):
                raise UsageError(f"'{key}' in {self.config_file(name)} is text or a list, not {options[key]!r}")
        return {key: value for key, value in options.items() if value is not None and is_plain(value)}

    def edits(self, name: str) -> list[str]:
        """The ids of a config whose steps are not those that slicewise wrote."""
        if not self.config_file(name).is_file():
            return []
        shipped = [Bundle(root).config(name) for root in SHIPPED.iterdir()] if name == "train" else []
        return edited_ids(name, self.config(name), shipped)

    def check_trusted(self, name: str) -> None:
        """Refuse a config that could run code of the bundle's choosing, unless the user trusts the bundle."""
        if self._may_run or not self.config_file(name).is_file():
            return
        if edits := self.edits(name):
            raise self._distrust(f"{self.config_file(name)} was edited at {', '.join(map(repr, edits))}")
        if definition := self.config(name).get("network_def"):
            self._check_network(definition)
        if name == "train":
            # MONAI's workflow, through which training goes, also runs what these two files hold.
            metadata, logging = self.config_file("metadata"), self.root / "configs" / "logging.conf"
            if metadata.is_file() and not is_plain(self.config("metadata")):
                raise self._distrust(f"{metadata} holds a config expression")
            if logging.exists():
                raise self._distrust(f"{logging} was added")

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within it, a trusted bundle is trusted by all that opens it, and its own modules can be imported."""
        if not self.trusted:
            yield
            return
        sys.path.append(str(self.root))
        try:
            with _VOUCHED_FOR.set((*_VOUCHED_FOR.get(), self.root.resolve())):
                yield
        finally:
            sys.path.remove(str(self.root))

    @property
    def weights_file(self) -> Path:
        """The network's state dictionary."""
        return self.root / "models" / "model.pt"

    @property
    def scores_file(self) -> Path:
        """How the model was trained, and how it scored."""
        return self.root / "docs" / "scores.json"

    @property
    def onnx_file(self) -> Path:
        """Only in what `slicewise export` wrote."""
        return self.root / "models" / "model.onnx"

    def int8_file(self, plan: Plan) -> Path:
        """The graph of the network's 8-bit copy, if it has one. By its name, it is never taken for another's."""
        return self.root / "models" / f"int8_{digest(self.network_digest, plan.patch_size, plan.layers)}.xml"

    @property
    def is_trained(self) -> bool:
        """Whether it has weights, for torch or as ONNX."""
        return self.weights_file.is_file() or self.onnx_file.is_file()

    @property
    def is_shipped(self) -> bool:
        """Whether it came with slicewise, and so is read-only."""
        return self.root.resolve().is_relative_to(SHIPPED)

    def trained(self) -> Bundle:
        """This bundle, unless it is a template."""
        if not self.is_trained:
            raise UsageError(
                f"{self.root.name} is a template with no weights; train it first: "
                f"slicewise train {self.root.name} --dataset_dir DATA --output_dir MODEL"
            )
        return self

    def plan(self) -> Plan:
        """The plan of a trained bundle."""
        plan = Plan.read(self.trained().config_file("plan"))
        if plan.experience or not self.scores_file.is_file():
            return plan
        match read_json(self.scores_file):
            case {"dice": dict(by_name)}:
                dice = {value: by_name.get(name) for value, name in plan.labels.items()}
                known = {value: score for value, score in dice.items() if isinstance(score, float)}
                return plan.model_copy(update={"recorded_dice": known})
        return plan

    def network_definition(self) -> dict[str, Any]:
        """The `network_def` to build. One that is neither ours nor MONAI's needs trust, whoever asks for it."""
        definition = self.network or self.config("inference").get("network_def")
        self._check_network(definition)
        return definition  # type: ignore[return-value]

    @cached_property
    def network_digest(self) -> str:
        """Identifies the function that the network computes, wherever the bundle lies."""
        if not self.trained().weights_file.is_file():
            return content_digest(self.onnx_file)
        definition = self.network_definition()
        code = [] if networks.is_known(definition) else self.code_digests()
        return digest(content_digest(self.weights_file), definition, *code)

    def code_digests(self) -> list[str]:
        """Changes with the Python files in the bundle."""
        return [content_digest(path) for path in sorted([*self.root.glob("*.py"), *self.root.glob("scripts/**/*.py")])]

    @property
    def _may_run(self) -> bool:
        return self.trusted or self.root.resolve() in _VOUCHED_FOR.get()

    def _check_network(self, definition: Any) -> None:
        if not isinstance(definition, dict) or not isinstance(definition.get("_target_"), str):
            raise InputError(f"{self.root} has a config with no network_def")
        if self._may_run:
            return
        if not is_plain(arguments_of(definition)):
            raise self._distrust(f"the network_def of {self.root} holds a config expression")
        if not networks.is_known(definition):
            raise self._distrust(f"the network {definition['_target_']!r} of {self.root} is not slicewise's or MONAI's")

    def _distrust(self, cause: str) -> UsageError:
        return UsageError(f"{cause}, so it could run any code; if you trust the bundle, add --trust_config")
