"""Run: a scan's mask, in the form that 3D Slicer shows under the right names."""

import contextlib
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType

from slicewise.inference.mask import Mask
from slicewise.label.models import ServedModel
from slicewise_data import formats
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.structures import Structures, Traits

_MASK_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".seg.nrrd", ".mha")
# The model's own limit, which is lower for a weak model. Slicer sends an option that we show as text back as text.
_AUTO = "auto"


class Inference(InferTask):
    """Segments a scan. The structures are numbered from 1 in the order of their names, whatever the model's values."""

    def __init__(self, served: ServedModel) -> None:
        labels = {served.labels[value]: place for value, place in served.places.items()}
        super().__init__(InferType.SEGMENTATION, labels, 3, f"slicewise: {', '.join(labels)}")
        self.served = served
        self._shown_as_seg_nrrd = False

    def info(self) -> dict[str, Any]:
        """What `/info` says of the model."""
        return super().info() | {"label_colors": self.served.colours}

    def config(self) -> dict[str, Any]:
        """The options that 3D Slicer shows, and sends with each request."""
        return {"min_confidence": _AUTO, "as_seg_nrrd": self._shown_as_seg_nrrd}

    def is_valid(self) -> bool:
        """Whether there are weights to run."""
        return self.served.current.is_trained

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The mask's file, which MONAI Label deletes once it is sent, and what the reply says of it."""
        image, began = Path(request["image"]), time.monotonic()
        if not image.is_file():
            raise InputError("there is no such image")
        suffix = self._suffix(request, image)
        mask = self._mask(image, _limit(request.get("min_confidence")))
        # Only a name is made here: Windows cannot replace a file that is open.
        path = Path(tempfile.gettempdir()) / f"slicewise-{uuid.uuid4().hex}{suffix}"
        formats.write_labels(self._by_place(mask), path)
        return str(path), {
            "label_names": self.labels,
            "confidence": mask.confidence,
            "confidences": dict(mask.confidences),
            "latencies": {"total": round(time.monotonic() - began, 3)},
        }

    def _suffix(self, request: dict[str, Any], image: Path) -> str:
        # Slicer always asks for .nrrd, and does not tell whether it is set to read layers.
        if "as_seg_nrrd" in request:
            # It also resets its options to ours after each Submit, so the choice is shown again.
            self._shown_as_seg_nrrd = bool(request["as_seg_nrrd"])
        if request.get("as_seg_nrrd"):
            return ".seg.nrrd"
        suffix = request.get("result_extension") or formats.suffix_of(image)
        if suffix not in _MASK_SUFFIXES:
            raise InputError(f"the mask's format is none of {', '.join(_MASK_SUFFIXES)}")
        return suffix

    def _mask(self, image: Path, min_confidence: float | None) -> Mask:
        try:
            return self.served.segment(image, min_confidence)
        except NotApplicableError as error:
            cure = (
                "" if min_confidence == 0 else ". If it is the right kind of scan, set min_confidence to 0 in Options"
            )
            raise NotApplicableError(f"the model turns this scan down: {error}{cure}") from error

    def _by_place(self, mask: Mask) -> Structures:
        # Ours go by the value, so they are fixed before the values change.
        coloured = {
            value: replace(mask.traits.get(value, Traits()), colour=mask.colour_of(value)) for value in mask.names
        }
        names = {place: name for name, place in self.labels.items()}
        return replace(mask, traits=coloured).renumbered(self.served.places, names)


def _limit(given: Any) -> float | None:
    if given in (None, "", _AUTO):
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(given) <= 1:
            return float(given)
    raise InputError(f"min_confidence is {_AUTO} or a number from 0 to 1, not '{given}'")
