"""The component that evaluate.json names."""

from dataclasses import dataclass
from typing import Any

from slicewise.evaluation.predictions import ModelPredictions
from slicewise.evaluation.scoring import evaluate
from slicewise.inference.model import Model
from slicewise.workflow import as_path
from slicewise_data.datasets import open_dataset


@dataclass
class Scorer:
    model: Model
    dataset_dir: Any
    output_dir: Any
    tolerance_mm: float

    def run(self) -> None:
        source, output = as_path("dataset_dir", self.dataset_dir), as_path("output_dir", self.output_dir)
        dataset = open_dataset(source)
        evaluate(ModelPredictions(self.model.load()), dataset, output, self.tolerance_mm).raise_failures()
