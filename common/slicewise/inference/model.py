"""A trained model, ready to segment: the Python API."""

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from slicewise.inference import segmenter
from slicewise.inference.images import Scan, volume_from
from slicewise.inference.mask import Mask
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.inference.segmenter import Member
from slicewise.inference.sliding import Predictor
from slicewise.plan.plan import Plan
from slicewise.plan.records import Record
from slicewise.store.bundle import Bundle
from slicewise.store.written import MODEL_OPTIONS
from slicewise.system.privacy import without_telemetry
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import UsageError, unknown_name
from slicewise_data.core.files import digest
from slicewise_data.core.volume import Volume

if TYPE_CHECKING:
    from slicewise.inference.configured import ConfiguredSteps

PRECISIONS = ("auto", "float32")


class Options(Record):
    """How a model runs. Each value comes from the caller, or else from the bundle's config, or else from here."""

    device: str = "auto"
    precision: str = "auto"
    flips: bool = False
    any_size: bool = False
    # None leaves the limit to the model, by how well it validated.
    min_confidence: float | None = Field(default=None, ge=0, le=1)


class Model:
    """One trained bundle or an ensemble of several. Nothing is read until it is needed; see `load`."""

    def __init__(
        self,
        bundles: str | Path | Sequence[str | Path],
        device: str | None = None,
        precision: str | None = None,
        flips: bool | None = None,
        any_size: bool | None = None,
        min_confidence: float | None = None,
        trust_config: bool = False,
    ) -> None:
        self._names = [bundles] if isinstance(bundles, str | Path) else list(bundles)
        values = (None if device is None else str(device), precision, flips, any_size, min_confidence)
        self._given: dict[str, Any] = {
            name: value for name, value in zip(MODEL_OPTIONS, values, strict=True) if value is not None
        }
        self.trust_config = trust_config

    def segment(self, scan: Scan) -> Mask:
        """The mask of a scan, on the scan's own grid.

        The scan is an image file, a folder with one DICOM series or study, a `Volume`, a nibabel, SimpleITK or ITK
        image, or a MetaTensor.
        """
        volume = as_volume(scan, self.plan.series)
        return self.finish(self.predict(self.prepare(volume)), volume).ready_to_show(volume)

    def segment_with_probabilities(self, scan: Scan) -> tuple[Mask, ProbabilityMaps]:
        """The mask, and each label value with its probability map. Each map is made when it is asked for."""
        volume = as_volume(scan, self.plan.series)
        maps = ProbabilityMaps(self.plan)
        return self.finish(self.predict(self.prepare(volume), maps), volume), maps

    def load(self) -> Model:
        """Read and compile now, so that a fault in the model is not blamed on the first scan."""
        _ = self.members, self.identity
        return self

    def prepare(self, volume: Volume) -> Any:
        """The first of `segment`'s three steps: the scan as the network takes it, unless it is not for this model."""
        if self.steps:
            return self.steps.prepare(volume)
        return segmenter.prepare(volume, self.plans, self.any_size)

    def predict(self, prepared: Any, maps: ProbabilityMaps | None = None) -> Any:
        """The second step: the network, and the way back to the scan's grid."""
        if self.steps:
            return self.steps.predict(prepared | {"min_confidence": self.min_confidence}, maps)
        return segmenter.predict(prepared, self.members, self.flips, maps)

    def finish(self, prediction: Any, volume: Volume) -> Mask:
        """The last step: the mask with its confidence. A scan below `min_confidence` is turned down."""
        if self.steps:
            return self.steps.finish(prediction, volume)
        return segmenter.finish(prediction, volume, self.plan, self.min_confidence)

    def stored_option(self, name: str, config: str = "inference") -> Any:
        """The plain value that the bundles' configs give an option; failing that its default, or None."""
        default = getattr(Options(), name, None)
        values = [bundle.options(config).get(name, default) for bundle in self.bundles]
        if any(value != values[0] for value in values):
            raise UsageError(f"the configs of the ensemble differ in '{name}'; choose with --{name}")
        return values[0]

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `load` that give this model again."""
        return {name: getattr(self, name) for name in (*MODEL_OPTIONS, "trust_config")}

    @property
    def labels(self) -> dict[int, str]:
        """The name of each value in a mask."""
        return self.plan.labels

    @property
    def plan(self) -> Plan:
        """The plan of the first bundle."""
        return self.plans[0]

    @cached_property
    def device(self) -> str:
        """auto, cpu, cuda or cuda:N."""
        return self._options.device

    @cached_property
    def precision(self) -> str:
        """auto, or float32 for the reference result."""
        return self._options.precision

    @cached_property
    def flips(self) -> bool:
        """Whether to average over the flips that the plan allows."""
        return self._options.flips

    @cached_property
    def any_size(self) -> bool:
        """Whether to take scans far wider than the training scans."""
        return self._options.any_size or self.min_confidence == 0

    @cached_property
    def min_confidence(self) -> float | None:
        """A scan whose mask is expected to have a lower Dice is turned down. None is the model's own limit."""
        return self._options.min_confidence

    @cached_property
    def bundles(self) -> list[Bundle]:
        """The trained bundles. One with an edited config is refused here, unless it is trusted."""
        bundles = [Bundle.find(name, self.trust_config).trained() for name in self._names]
        for bundle in bundles:
            bundle.check_trusted("inference")
        return bundles

    @cached_property
    def steps(self) -> ConfiguredSteps | None:
        """An edited config's transforms and inferer. None for those that training wrote, which need no torch."""
        edited = [bundle for bundle in self.bundles if bundle.edits("inference")]
        if not edited:
            return None
        if len(self.bundles) > 1:
            raise UsageError(f"{edited[0].root.name} has edited steps, so it cannot be part of an ensemble")
        with without_telemetry():
            from slicewise.inference.configured import ConfiguredSteps

        return ConfiguredSteps.of(edited[0], self._given)

    @cached_property
    def plans(self) -> list[Plan]:
        """The plan of each bundle, once they are known to fit each other and the options."""
        if self.precision not in PRECISIONS:
            raise unknown_name("precision", str(self.precision), PRECISIONS)
        first, *others = plans = [bundle.plan() for bundle in self.bundles]
        for name in ("labels", "layers", "modality", "space", "acquired_slices"):
            if any(getattr(other, name) != getattr(first, name) for other in others):
                raise UsageError(f"the models of an ensemble must agree in their {name}")
        if len({plan.series and plan.series.names for plan in plans}) > 1:
            raise UsageError("the models of an ensemble must agree in their channels")
        if self.flips and not any(plan.flips for plan in plans):
            raise UsageError("test-time flips need a model trained with flips; this one's labels have sides")
        return plans

    @cached_property
    def members(self) -> list[Member]:
        """Each network with its plan, compiled for the device."""
        if self.steps:
            return self.steps.members
        members = []
        for bundle, plan in zip(self.bundles, self.plans, strict=True):
            with bundle.in_use():
                members.append(Member(plan, self._predictor(bundle, plan)))
        return members

    @cached_property
    def identity(self) -> str:
        """Differs between any two models that may give different masks."""
        if self.steps:
            return self.steps.identity
        networks = [bundle.network_digest for bundle in self.bundles]
        # A field that a plan's file lacks does not count, so that results on a server keep their UIDs.
        plans = [plan.model_dump(exclude={"widest_mm"}, exclude_unset=True) for plan in self.plans]
        return digest(networks, plans, self.precision, self.flips)

    @cached_property
    def _options(self) -> Options:
        if self.steps:
            return self.steps.model._options
        stored = {name: self.stored_option(name) for name in MODEL_OPTIONS if name not in self._given}
        return Options.parse(stored | self._given, "option")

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

        with without_telemetry():
            from slicewise.inference.openvino_runtime import predictor_for

        return predictor_for(bundle, plan, self.precision)


def load(
    model: str | Path | Sequence[str | Path],
    device: str | None = None,
    precision: str | None = None,
    flips: bool | None = None,
    any_size: bool | None = None,
    min_confidence: float | None = None,
    trust_config: bool = False,
) -> Model:
    """Open a trained bundle's folder or a shipped bundle's name. Several of them make an ensemble.

    An option that is not given comes from the bundle's inference.json. A bundle whose steps were edited, or whose
    network is neither slicewise's nor MONAI's, could run any code, and opens only with `trust_config`.
    """
    return Model(model, device, precision, flips, any_size, min_confidence, trust_config).load()


def as_volume(scan: Scan, series: ChannelChoice | None = None) -> Volume:
    """The volume in an image file, or in a folder with one DICOM series or with one study of these `series`."""
    if isinstance(scan, Volume):
        return scan
    if not isinstance(scan, str | os.PathLike):
        return volume_from(scan)

    from slicewise_data.datasets.inputs import read_one

    return read_one(Path(scan), series)


def _has_cuda_driver() -> bool:
    """Asking torch would cost seconds of start-up on the machines that have no GPU."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
