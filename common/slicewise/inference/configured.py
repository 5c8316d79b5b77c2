"""Segmenting with the transforms and the inferer that an inference config names."""

import json
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import torch
from ignite.engine import Engine
from monai.bundle import ConfigParser
from monai.bundle.utils import merge_kv
from monai.data import MetaTensor
from monai.handlers import CheckpointLoader
from monai.transforms import Compose, Invertd, LoadImaged, SaveImaged

from slicewise.inference import segmenter
from slicewise.inference.finishing import (
    PREDICTION,
    finishing_steps,
    label_tensor,
    listed,
    placed,
    restored,
    values_on_grid,
)
from slicewise.inference.inferers import VolumeInferer, as_stack, own_channels, standing_for, stock_logits
from slicewise.inference.mask import Mask
from slicewise.inference.model import Model
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.inference.segmenter import Member
from slicewise.inference.torch_runtime import choose_device, load_network
from slicewise.store.bundle import Bundle
from slicewise.store.written import COMMAND_OPTIONS, Config, edited_ids, is_plain, is_referred_to
from slicewise.transforms.tensors import VOLUME, Carried, tensor_of
from slicewise_data.core.errors import SlicewiseError, UsageError, describe
from slicewise_data.core.files import digest
from slicewise_data.core.volume import Volume

type Data = dict[Any, Any]

# The ids that say how a whole batch is run, which only `monai.bundle run` can follow.
_BATCH_IDS = {"dataset", "evaluator", "inference", "run", "finalize", *COMMAND_OPTIONS}
_STEP_IDS = ("preprocessing", "inferer", "postprocessing", "handlers")
# MONAI's transforms that move voxels and leave the affine as it was.
_UNTRACKED = {"Transposed", "GridDistortiond", "RandGridDistortiond", "Rand2DElasticd", "Rand3DElasticd"}


class ConfiguredSteps:
    """`Model`'s three steps, by a config. `model` is the config's own, which gives the plan and the network.

    Each scan is a dictionary, as in MONAI: `image`, then `pred`, and at the end `pred_mask`.
    """

    def __init__(
        self,
        model: Model,
        preprocessing: Any,
        inferer: Callable,
        postprocessing: Any,
        handlers: Sequence[Any],
        config: Config,
    ) -> None:
        self.model, self.inferer, self.handlers = model, inferer, handlers
        self.preprocessing = preprocessing if callable(preprocessing) else Compose(preprocessing)
        self._before, self._finishing, self._after = finishing_steps(postprocessing, model)
        self._edits = _edited_steps(config)
        # More keys for the dictionary of the next scan to be prepared.
        self.entry: Mapping[str, Any] = {}
        # Is given each finished dictionary. Where it is set, a scan is finished in the thread that predicts.
        self.witness: Callable[[Data], Any] | None = None
        # Invertd changes the state of the transforms that it inverts, while the next scan is being prepared.
        inverts = any(isinstance(step, Invertd) for step in (*self._before, *self._after))
        self._turn: Any = threading.Lock() if inverts else nullcontext()
        self._check()

    @classmethod
    def of(cls, bundle: Bundle, options: Mapping[str, Any]) -> Self:
        """The steps in a trusted bundle's inference.json. Its handlers see each scan as a run of one iteration."""
        bundle.check_trusted("inference")
        _check_edits(bundle)
        with bundle.in_use(), _unwrapped(f"{bundle.config_file('inference')} cannot be run"):
            parser = ConfigParser()
            # MONAI would read the files in the system's encoding.
            for key, value in bundle.config("inference").items():
                merge_kv(parser, key, value)
            if bundle.config_file("metadata").is_file():
                parser.read_meta(bundle.config("metadata"))
            # As a Path, a folder's name is never taken for config syntax.
            parser.update({"bundle_root": bundle.root, **options})
            parser.get_parsed_content("initialize", default=None)
            model, *parts = (parser.get_parsed_content(name) for name in ("model", *_STEP_IDS))
            preprocessing, inferer, postprocessing, handlers = parts
            steps = cls(model, preprocessing, inferer, postprocessing, handlers, bundle.config("inference"))
            if handlers:
                engine = Engine(lambda _, data: [data])
                for handler in handlers:
                    handler.attach(engine)
                steps.witness = lambda data: engine.run([data], max_epochs=1)
        return steps

    @property
    def identity(self) -> str:
        """The model's own, unless steps were edited."""
        if not self._edits:
            return self.model.identity
        return digest(self.model.identity, self._edits, self.model.bundles[0].code_digests())

    @cached_property
    def members(self) -> list[Member]:
        """The compiled network, which only our own inferer uses."""
        if isinstance(self.inferer, VolumeInferer):
            return self.model.members
        _ = self._network
        return []

    def prepare(self, volume: Volume) -> Data:
        """Run `preprocessing`."""
        if self._edits:
            # The transforms may no longer include ours, which turns down a scan that is not for the model.
            segmenter.check_applicable(volume, self.model.plan)
        entry = dict(self.entry)
        with self._turn, self._as_expected(volume) as image, _unwrapped("preprocessing failed"):
            data = self.preprocessing(entry | {"image": image, VOLUME: volume})
        if not isinstance(data, dict) or not isinstance(data.get("image"), MetaTensor):
            raise UsageError("preprocessing must give one dictionary with a MetaTensor 'image', to place its mask by")
        data["image"].meta["filename_or_obj"] = entry.get("name", volume.source)
        return data

    def predict(self, prepared: Data, maps: ProbabilityMaps | None) -> Data:
        """Run `inferer`."""
        image, plan = as_stack(prepared["image"]), self.model.plan
        if isinstance(self.inferer, VolumeInferer) and not self._before:
            data = prepared | {"pred": standing_for(self.inferer.predict(image, self.members, maps), image)}
        else:
            logits = self._logits(image)
            prediction = restored(logits, own_channels(image, plan), plan, maps)
            pred = logits if self._before else standing_for(prediction, image)
            data = prepared | {"pred": pred, PREDICTION: Carried(prediction)}
        if self.witness:
            data = self._postprocess(data)
            self.witness(data)
        return data

    def finish(self, inferred: Data, volume: Volume) -> Mask:
        """Run `postprocessing`, unless `predict` has."""
        return (inferred if "pred_mask" in inferred else self._postprocess(inferred))["pred_mask"]

    def _postprocess(self, data: Data) -> Data:
        with self._turn, _unwrapped("postprocessing failed"):
            data = Compose([*self._before, self._finishing])(data)
            data.pop(PREDICTION, None)
            for step in self._after:
                data = self._on_layers(step, data)
        return data

    def _on_layers(self, step: Callable, data: Data) -> Data:
        """A stock transform knows one label map, so it is given each layer of the mask in turn."""
        if isinstance(step, SaveImaged) or "pred" not in getattr(step, "keys", ["pred"]):
            return step(data)
        mask, volume, layers = data["pred_mask"], data[VOLUME], []
        for layer in mask.layers:
            changed = step(data | {"pred": label_tensor(data["pred"], layer, volume.affine)})
            layers.append(
                values_on_grid(placed(changed["pred"], data["pred"]), volume.affine, volume.shape, mask.names)
            )
        result = Mask(layers, mask.affine, mask.names, header=mask.header, traits=mask.traits, notes=mask.notes)
        result.confidence, result.confidences = mask.confidence, mask.confidences
        return changed | {"pred": label_tensor(data["pred"], result.voxels, volume.affine), "pred_mask": result}

    def _logits(self, image: MetaTensor) -> MetaTensor:
        if isinstance(self.inferer, VolumeInferer):
            return self.inferer.logits(image, self.members)
        return stock_logits(self.inferer, image, self._network, self.model.plan)

    @cached_property
    def _network(self) -> torch.nn.Module:
        (bundle,) = self.model.bundles
        with bundle.in_use():
            return load_network(bundle).to(choose_device(self.model.device))

    @contextmanager
    def _as_expected(self, volume: Volume) -> Iterator[Any]:
        """MONAI's readers misplace some DICOM series, so LoadImaged is given a NIfTI file of what ours has read."""
        steps = listed(self.preprocessing)
        if not any(isinstance(step, LoadImaged) and "image" in step.keys for step in steps):
            image = tensor_of(volume)
            # A stock transform may work in place, and the volume is measured afterwards.
            yield image.clone() if self._edits else image
            return
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            voxels = volume.voxels[0] if len(volume.voxels) == 1 else np.moveaxis(volume.voxels, 0, -1)
            path = Path(folder) / "scan.nii"
            nib.save(nib.Nifti1Image(voxels.astype(np.float32), volume.affine), path)
            yield str(path)

    def _check(self) -> None:
        for step in (*listed(self.preprocessing), *self._before, *self._after):
            if type(step).__name__ in _UNTRACKED and {"image", "pred"} & set(step.keys):
                raise UsageError(f"{type(step).__name__} does not update the affine, so the mask could not be placed")
        if self.model.flips and not isinstance(self.inferer, VolumeInferer):
            raise UsageError(f"'flips' has no effect with {type(self.inferer).__name__}; it needs VolumeInferer")
        if any(isinstance(handler, CheckpointLoader) for handler in self.handlers):
            raise UsageError("CheckpointLoader would have no effect: the weights are always those in models/model.pt")


def _edited_steps(config: Config) -> dict[str, Any]:
    """What a config changes about a mask, as it is written."""
    ids = set(edited_ids("inference", config)) - _BATCH_IDS - {"_meta_", "bundle_root", "device"} if config else set()
    return {key: config.get(key) for key in ids}


def _check_edits(bundle: Bundle) -> None:
    config, path = bundle.config("inference"), bundle.config_file("inference")
    text = json.dumps(config)
    for key in bundle.edits("inference"):
        top = key.removeprefix("+").replace("::", "#").partition("#")[0]
        if top in _BATCH_IDS or top == "post_transforms":
            raise UsageError(f"the edit of '{key}' in {path} has no effect here; use python -m monai.bundle run")
        is_step = top in (*_STEP_IDS, "model", "network_def", "imports", "initialize", "bundle_root")
        if not is_step and is_plain(config.get(key)) and not is_referred_to(top, text):
            raise UsageError(f"'{key}' in {path} has no effect: it is no option, and nothing refers to it")


@contextmanager
def _unwrapped(what: str) -> Iterator[None]:
    """MONAI wraps an error in several of its own, which would hide the reason for skipping a scan."""
    try:
        yield
    except Exception as error:  # A config can raise anything.
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, SlicewiseError):
            cause = cause.__cause__
        if isinstance(cause, SlicewiseError | OSError | MemoryError):
            raise cause from None
        raise UsageError(f"{what}: {describe(cause)}") from error
