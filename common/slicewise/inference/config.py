"""The components that inference.json names. Nothing is read until they run, so a template can be inspected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from monai.data import MetaTensor
from monai.inferers import Inferer

from slicewise.batch.runner import Batch
from slicewise.batch.segmenting import Segmenting, parse_formats, scans_for
from slicewise.inference import segmenter
from slicewise.inference.mask import Mask
from slicewise.inference.model import Model
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.inference.torch_runtime import TorchPredictor
from slicewise.system.console import one_line_errors
from slicewise.transforms.dictionary import with_source
from slicewise.workflow import as_flag, as_path, as_typed, written
from slicewise_data.core.files import digest
from slicewise_data.core.text import as_list
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.inputs import Selection


def lazy_model(bundle_root: str, device: Any, precision: str, flips: Any, any_size: Any = False) -> Model:
    with one_line_errors():
        return Model(bundle_root, str(device), precision, as_flag("flips", flips), as_flag("any_size", any_size))


@dataclass
class Scans:
    dataset_dir: Any
    series_description: Any = None
    series_uid: Any = None


class VolumeInferer(Inferer):
    """Sliding-window inference in slabs, from a prepared (1, C, z, y, x) image to classes on the scan's own grid."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def __call__(self, inputs: MetaTensor, network: Callable, *args: Any, **kwargs: Any) -> MetaTensor:  # type: ignore[override]
        """`network` is a torch module, or a function from tiles to probabilities such as the model's own runtime."""
        source = inputs.meta["source"]
        prepared = segmenter.Prepared([source.grid], [np.moveaxis(inputs.as_tensor()[0].cpu().numpy(), 0, -1)])
        predict = (
            TorchPredictor(network, self.model.plan, inputs.device) if isinstance(network, torch.nn.Module) else network
        )
        members = [segmenter.Member(self.model.plan, predict)]
        prediction = segmenter.predict(prepared, members, self.model.flips, kwargs.get("maps"))
        classes = with_source(prediction.classes[0][None, None], source.volume)
        classes.meta["source"].prediction = prediction
        return classes


@dataclass
class _ConfiguredSegmenting(Segmenting):
    """The command line's task, with the config's transforms and inferer for its steps."""

    evaluator: Any = None

    @property
    def identity(self) -> str:
        return digest(super().identity, self.evaluator.steps_as_written)

    def prepare(self, volume: Volume) -> Any:
        return self.evaluator.preprocess({"image": volume})

    def infer(self, prepared: Any, maps: ProbabilityMaps | None) -> Any:
        options = {"maps": maps} if maps else {}
        pred = self.evaluator.inferer(prepared["image"][None], self.model.members[0].predict, **options)[0]
        return {**prepared, "pred": pred}

    def finish(self, inferred: Any, volume: Volume) -> Mask:
        values = self.evaluator.postprocessing(inferred)["pred"].numpy()[0]
        values = values.astype(np.min_scalar_type(max(self.model.labels)), copy=False)
        return Mask(values, volume.affine, dict(self.model.labels), header=volume.header)


@dataclass(eq=False)
class VolumeEvaluator(Engine):
    """An Ignite engine that takes one whole scan per iteration."""

    model: Model
    dataset: Scans
    preprocessing: Any
    inferer: Inferer
    postprocessing: Callable
    output_dir: Any
    formats: Any
    handlers: Sequence[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__(lambda _, work: self._batch.process(work))
        self.steps_as_written = [written(name) for name in ("preprocessing", "inferer", "postprocessing")]

    def preprocess(self, data: dict[str, Any]) -> dict[str, Any]:
        # Compose would wrap the reason for skipping a scan in an error of its own.
        for transform in self.preprocessing.transforms:
            data = transform(data)
        return data

    def run(self) -> None:  # type: ignore[override]
        scans = self.dataset
        source, output = as_path("dataset_dir", scans.dataset_dir), as_path("output_dir", self.output_dir)
        task = _ConfiguredSegmenting(output, self.model, parse_formats(self.formats), self)
        filters = (as_list(as_typed(name, getattr(scans, name))) for name in ("series_description", "series_uid"))
        inputs = scans_for(self.model, source, output, Selection(*filters))  # type: ignore[arg-type]
        for handler in self.handlers:
            handler.attach(self)
        with Batch(task, len(inputs)) as self._batch:
            if inputs:
                super().run(self._batch.loaded(inputs), epoch_length=len(inputs))
            self._batch.finish()
