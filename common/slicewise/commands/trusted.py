"""Training runs a bundle's train.json, which may hold any code. These are the ways in that ask for trust first."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slicewise.store.bundle import Bundle
from slicewise.system.privacy import without_telemetry

if TYPE_CHECKING:
    from slicewise.commands.crossvalidate import CrossValidation


@contextmanager
def training_from(template: str | Path, finetune: str | Path | None, trust_config: bool) -> Iterator[None]:
    """Refuse an edited template or a foreign network to start from, or else let both run within this block."""
    with ExitStack() as stack:
        bundle = Bundle.find(template, trust_config)
        bundle.check_trusted("train")
        stack.enter_context(bundle.in_use())
        if finetune:
            source = Bundle.find(finetune, trust_config).trained()
            if source.weights_file.is_file():
                source.network_definition()
            stack.enter_context(source.in_use())
        yield


def train(
    template: str | Path, dataset_dir: str | Path, output_dir: str | Path, *, trust_config: bool = False, **options: Any
) -> Path:
    """Train a template, or a trained bundle's network anew, and return the new bundle's folder.

    A bundle whose train.json was edited, or whose network is neither ours nor MONAI's, needs `trust_config`.
    The other keywords are those of `slicewise.commands.train.trainer_for`: `minutes`, `recipe`, `device`, `overwrite`,
    `network`, `plan`, and the settings.
    """
    with training_from(template, options.get("finetune"), trust_config):
        with without_telemetry():
            from slicewise.commands import train as training

        return training.train(template, dataset_dir, output_dir, **options)


def crossvalidate(
    template: str | Path, dataset_dir: str | Path, output_dir: str | Path, *, trust_config: bool = False, **options: Any
) -> CrossValidation:
    """Train a model for each fold of patients, score each case by the one that never saw it, and return the scores.

    `folds` is 5 and `minutes`, which bounds the whole, is 50 unless given. The other keywords are those of `train`.
    """
    with training_from(template, options.get("finetune"), trust_config):
        with without_telemetry():
            from slicewise.commands import crossvalidate as folds

        return folds.crossvalidate(template, dataset_dir, output_dir, **options)
