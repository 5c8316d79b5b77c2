"""A trained model, ready to segment: the Python API."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from slicewise.inference import segmenter
from slicewise.inference.mask import Mask
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.inference.segmenter import Member, Prediction, Prepared
from slicewise.inference.sliding import Predictor
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise_data.core.errors import UsageError, unknown_name
from slicewise_data.core.files import digest
from slicewise_data.core.volume import Volume

PRECISIONS = ("auto", "float32")
MIN_CONFIDENCE = 0.5


class Model:
    """One trained bundle or an ensemble of several. Nothing is read until it is needed; see `load`."""

    def __init__(
        self,
        bundles: str | Path | Sequence[str | Path],
        device: str = "auto",
        precision: str = "auto",
        flips: bool = False,
        any_size: bool = False,
        min_confidence: float = MIN_CONFIDENCE,
        trust_config: bool = False,
    ) -> None:
        self._names = [bundles] if isinstance(bundles, str | Path) else list(bundles)
        self.device, self.precision, self.flips, self.any_size = str(device), precision, flips, any_size
        self.min_confidence, self.trust_config = min_confidence, trust_config

    def segment(self, scan: str | Path | Volume) -> Mask:
        """The mask of an image file, a folder with one DICOM series, or a `Volume`, on the scan's own grid."""
        volume = as_volume(scan)
        return self.finish(self.predict(self.prepare(volume)), volume)

    def segment_with_probabilities(self, scan: str | Path | Volume) -> tuple[Mask, ProbabilityMaps]:
        """The mask, and each label value with its probability map. Each map is made when it is asked for."""
        volume = as_volume(scan)
        maps = ProbabilityMaps(self.plan)
        return self.finish(self.predict(self.prepare(volume), maps), volume), maps

    def load(self) -> Model:
        """Read and compile now, so that a fault in the model is not blamed on the first scan."""
        _ = self.members, self.identity
        return self

    def prepare(self, volume: Volume) -> Prepared:
        return segmenter.prepare(volume, self.plans, self.any_size)

    def probabilities(self, prepared: Prepared) -> Iterator[np.ndarray]:
        return segmenter.probabilities(prepared, self.members, self.flips)

    def predict(self, prepared: Prepared, maps: ProbabilityMaps | None = None) -> Prediction:
        """The second of `segment`'s three steps: the network, and the way back to the scan's grid."""
        return segmenter.predict(prepared, self.members, self.flips, maps)

    def finish(self, prediction: Prediction, volume: Volume) -> Mask:
        """The last step: the mask with its confidence. A scan below `min_confidence` is turned down."""
        return segmenter.finish(prediction, volume, self.plan, self.min_confidence)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `load` that give this model again."""
        names = ("device", "precision", "flips", "any_size", "min_confidence", "trust_config")
        return {name: getattr(self, name) for name in names}

    @property
    def labels(self) -> dict[int, str]:
        return self.plan.labels

    @property
    def plan(self) -> Plan:
        return self.plans[0]

    @cached_property
    def bundles(self) -> list[Bundle]:
        return [Bundle.find(name).trained() for name in self._names]

    @cached_property
    def plans(self) -> list[Plan]:
        if self.precision not in PRECISIONS:
            raise unknown_name("precision", str(self.precision), PRECISIONS)
        first, *others = plans = [bundle.plan() for bundle in self.bundles]
        for name in ("labels", "layers", "modality", "space", "acquired_slices"):
            if any(getattr(other, name) != getattr(first, name) for other in others):
                raise UsageError(f"the models of an ensemble must agree in their {name}")
        if self.flips and not any(plan.flips for plan in plans):
            raise UsageError("test-time flips need a model trained with flips; this one's labels have sides")
        return plans

    @cached_property
    def members(self) -> list[Member]:
        return [
            Member(plan, self._predictor(bundle, plan)) for bundle, plan in zip(self.bundles, self.plans, strict=True)
        ]

    @cached_property
    def identity(self) -> str:
        """Differs between any two models that may give different masks."""
        networks = [bundle.network_digest for bundle in self.bundles]
        # A field that a plan's file lacks does not count, so that results on a server keep their UIDs.
        plans = [plan.model_dump(exclude={"widest_mm"}, exclude_unset=True) for plan in self.plans]
        return digest(networks, plans, self.precision, self.flips)

    def _predictor(self, bundle: Bundle, plan: Plan) -> Predictor:
        may_use_gpu = (
            _has_cuda_driver() and bundle.weights_file.is_file() if self.device == "auto" else self.device != "cpu"
        )
        if may_use_gpu:
            import torch

            from slicewise.inference.torch_runtime import TorchPredictor, choose_device, load_network

            if (device := choose_device(self.device)).type == "cuda":
                return TorchPredictor(
                    load_network(bundle), plan, device, torch.float32 if self.precision == "float32" else None
                )

        from slicewise.inference.openvino_runtime import OpenVinoPredictor, network_graph

        return OpenVinoPredictor(network_graph(bundle, plan), plan, self.precision)


def load(
    model: str | Path | Sequence[str | Path],
    device: str = "auto",
    precision: str = "auto",
    flips: bool = False,
    any_size: bool = False,
    min_confidence: float = MIN_CONFIDENCE,
    trust_config: bool = False,
) -> Model:
    """Open a trained bundle's folder or a shipped bundle's name. Several of them make an ensemble."""
    return Model(model, device, precision, flips, any_size, min_confidence, trust_config).load()


def as_volume(scan: str | Path | Volume) -> Volume:
    if isinstance(scan, Volume):
        return scan

    from slicewise_data.datasets.inputs import read_one

    return read_one(Path(scan))


def _has_cuda_driver() -> bool:
    """Asking torch would cost seconds of start-up on the machines that have no GPU."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
