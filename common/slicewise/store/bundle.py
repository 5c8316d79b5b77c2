"""Finding bundles, and the files in them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from slicewise.plan.plan import Plan
from slicewise_data.core.errors import InputError, UsageError, unknown_name
from slicewise_data.core.files import content_digest, digest, read_json

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the bundles in the package; a checkout holds them at its top.
SHIPPED = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parents[1] / "bundles"


@dataclass(frozen=True)
class Bundle:
    root: Path

    @classmethod
    def find(cls, name: str | Path) -> Bundle:
        """A bundle's folder, or the name of a shipped one."""
        path = Path(name).expanduser()
        for root in (path, SHIPPED / path):
            if (root / "configs").is_dir():
                return cls(root.resolve())
        if path.exists():
            raise UsageError(f"{name} is not a bundle: it has no configs folder")
        if len(path.parts) > 1:
            raise UsageError(f"the model folder {name} does not exist")
        raise unknown_name("model or template", str(name), (root.name for root in SHIPPED.iterdir()))

    @staticmethod
    def templates() -> list[str]:
        return sorted(root.name for root in SHIPPED.iterdir() if not Bundle(root).is_trained)

    def config_file(self, name: str) -> Path:
        return self.root / "configs" / f"{name}.json"

    def config(self, name: str) -> Any:
        return read_json(self.config_file(name))

    @property
    def weights_file(self) -> Path:
        return self.root / "models" / "model.pt"

    @property
    def scores_file(self) -> Path:
        return self.root / "docs" / "scores.json"

    @property
    def onnx_file(self) -> Path:
        """Only in what `slicewise export` wrote."""
        return self.root / "models" / "model.onnx"

    @property
    def is_trained(self) -> bool:
        return self.weights_file.is_file() or self.onnx_file.is_file()

    @property
    def is_shipped(self) -> bool:
        return self.root.resolve().is_relative_to(SHIPPED)

    def trained(self) -> Bundle:
        if not self.is_trained:
            raise UsageError(
                f"{self.root.name} is a template with no weights; train it first: "
                f"slicewise train {self.root.name} --dataset_dir DATA --output_dir MODEL"
            )
        return self

    def plan(self) -> Plan:
        return Plan.read(self.trained().config_file("plan"))

    def network_definition(self) -> dict[str, Any]:
        definition = self.config("inference").get("network_def")
        if not isinstance(definition, dict) or "_target_" not in definition:
            raise InputError(f"{self.config_file('inference')} has no network_def")
        return definition

    @cached_property
    def network_digest(self) -> str:
        """Identifies the function that the network computes, wherever the bundle lies."""
        if self.trained().weights_file.is_file():
            return digest(content_digest(self.weights_file), self.network_definition())
        return content_digest(self.onnx_file)
