"""The component that evaluate.json names."""

from dataclasses import dataclass
from typing import Any

from slicewise.evaluation.predictions import ModelPredictions
from slicewise.evaluation.scoring import evaluate
from slicewise.inference.config import BundleModel
from slicewise.workflow import as_path
from slicewise_data.datasets import open_dataset


@dataclass
class Scorer:
    """Scores the masks that the bundle's inference.json gives against a data set's labels."""

    model: BundleModel
    dataset_dir: Any
    output_dir: Any
    tolerance_mm: float

    def run(self) -> None:
        """Write what `slicewise evaluate` writes."""
        source, output = as_path("dataset_dir", self.dataset_dir), as_path("output_dir", self.output_dir)
        dataset = open_dataset(source, self.model.plan.series)
        predictions = ModelPredictions(self.model.with_steps().load())
        evaluate(predictions, dataset, output, self.tolerance_mm).raise_failures()
