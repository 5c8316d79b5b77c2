"""`slicewise evaluate`: a model, or a folder of masks, scored against a data set's labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slicewise.evaluation import scoring
from slicewise.evaluation.predictions import FolderPredictions, ModelPredictions
from slicewise.inference.model import Model, Options, load
from slicewise.store.written import MODEL_OPTIONS
from slicewise_data.core.errors import UsageError
from slicewise_data.datasets import open_dataset

_TOLERANCE_MM = 2.0


def evaluate(
    model: str | Path | Sequence[str | Path],
    dataset_dir: str | Path,
    output_dir: str | Path,
    tolerance_mm: float | None = None,
    **options: Any,
) -> scoring.Evaluation:
    """Score a trained bundle, an ensemble or a folder of masks, write the tables and the report, and return the scores.

    The other keywords are those of `load`. If a case could not be scored, this raises once all is written.
    """
    names = [model] if isinstance(model, str | Path) else list(model)
    first = Path(names[0]).expanduser()
    holds_masks = len(names) == 1 and first.is_dir() and not (first / "configs").is_dir()
    dataset = open_dataset(Path(dataset_dir), None if holds_masks else Model(names, **options).plan.series)
    chosen = {} if holds_masks else _stored_options(Model(names, **options))
    chosen |= {name: value for name, value in (options | {"tolerance_mm": tolerance_mm}).items() if value is not None}
    tolerance = chosen.pop("tolerance_mm", _TOLERANCE_MM)
    predictions = FolderPredictions(first) if holds_masks else ModelPredictions(load(names, **chosen))
    evaluation = scoring.evaluate(predictions, dataset, Path(output_dir), tolerance)
    evaluation.raise_failures()
    return evaluation


def _stored_options(model: Model) -> dict[str, Any]:
    """What the bundles' evaluate.json sets, besides the defaults that older ones spell out."""
    for bundle in model.bundles:
        if edits := bundle.edits("evaluate"):
            where = bundle.config_file("evaluate")
            raise UsageError(f"the edit of '{edits[0]}' in {where} has no effect here; use python -m monai.bundle run")
    stored = {name: model.stored_option(name, "evaluate") for name in (*MODEL_OPTIONS, "tolerance_mm")}
    return {name: value for name, value in stored.items() if value != getattr(Options(), name, None)}
