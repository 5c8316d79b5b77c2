"""The components that train.json names. They only hold their arguments until the trainer runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slicewise.store.bundle import Bundle
from slicewise.training.job import TrainingJob
from slicewise.training.settings import Settings
from slicewise.workflow import as_flag, as_path, command_start
from slicewise_data.core.errors import UsageError, unknown_name
from slicewise_data.datasets import Dataset, open_dataset
from slicewise_data.datasets.described import from_pairs

# Settings that are paths or apply to one run only. A trained bundle does not repeat them.
_NOT_KEPT = {"cache_dir", "finetune", "pretrained", "licence", "credit"}


@dataclass
class LabelledScans:
    """A data set in any layout, or `data`: a list of image and label paths, as MONAI Label gives."""

    dataset_dir: Any = None
    data: Sequence[Mapping[str, Any]] | None = None


@dataclass
class Trainer:
    bundle_root: str
    network: dict[str, Any]
    dataset: LabelledScans
    validation: LabelledScans
    inferer: Callable[..., Any]
    output_dir: Any
    minutes: Any
    max_epochs: int | None
    device: Any
    overwrite: Any
    recipe: str
    recipes: dict[str, dict[str, Any]]
    plan: dict[str, Any]
    settings: dict[str, Any]
    handlers: Sequence[Any] = field(default_factory=list)

    def run(self, began: float | None = None) -> None:
        self.job(began).run()

    def job(self, began: float | None = None) -> TrainingJob:
        if self.recipe not in self.recipes:
            raise unknown_name("recipe", str(self.recipe), self.recipes)
        minutes = self.minutes
        if minutes is not None and (type(minutes) not in (int, float) or not 0 < minutes < math.inf):
            raise UsageError(f"--minutes is a number above 0, not '{minutes}'")
        template, recipe = Bundle(Path(self.bundle_root).resolve()), self.recipes[self.recipe]
        epochs = {} if self.max_epochs is None else {"epochs": self.max_epochs, "steps": None}
        settings = Settings.parse(recipe.get("settings", {}) | self.settings | epochs, "setting")
        # MONAI Label names no output: it expects the bundle itself to learn from the new labels.
        in_place = self.output_dir is None and self.dataset.data is not None and template.is_trained
        output = template.root if in_place else as_path("output_dir", self.output_dir)
        dataset, held_out = self._cases()
        if in_place:
            settings = settings.model_copy(update={"finetune": str(template.root)})
        if self.dataset.data is not None and template.is_trained:
            plan = template.plan()
            dataset = replace(dataset, names=plan.labels, modalities=[plan.modality])
        kept = {key: value for key, value in self.settings.items() if key not in _NOT_KEPT and _is_plain(value)}
        return TrainingJob(
            template=template,
            definition=recipe.get("network", {}) | self.network,
            dataset=dataset,
            output=output,
            settings=settings,
            plan_overrides=recipe.get("plan", {}) | self.plan,
            minutes=minutes,
            device=str(self.device),
            overwrite=as_flag("overwrite", self.overwrite),
            held_out=held_out,
            to_beat=template if in_place else None,
            choices={"recipe": self.recipe, "plan": self.plan, "settings": kept},
            inferer=self.inferer,
            handlers=self.handlers,
            began=began or command_start(),
        )

    def _cases(self) -> tuple[Dataset, list[str]]:
        if self.dataset.data is None:
            return open_dataset(as_path("dataset_dir", self.dataset.dataset_dir)), []
        cases, problems = from_pairs([*self.dataset.data, *(self.validation.data or ())], Path.cwd())
        return Dataset("list of pairs", cases, problems=problems), [
            case.name for case in cases[len(self.dataset.data) :]
        ]


def _is_plain(value: Any) -> bool:
    """Whether MONAI would leave the value alone, rather than run it as code, a reference or a macro."""
    values = value if isinstance(value, list | tuple) else [value]
    return not any(str(item).startswith(("$", "@", "%")) for item in values)
