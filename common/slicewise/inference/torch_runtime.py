"""Running a network in torch: on a GPU, during training, and as the float32 reference."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from slicewise.networks import build_network
from slicewise.networks.base import SliceNetwork
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise_data.core.errors import InputError, UsageError, describe

_log = logging.getLogger(__name__)
_PIXELS_PER_BATCH = {"cpu": 2**17, "cuda": 2**22}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The named device. `auto` is the first NVIDIA card that this torch can compute on, and else the CPU."""
    if name == "auto":
        for index in range(torch.cuda.device_count()):
            card = torch.device("cuda", index)
            if (fault := _fault_of(card)) is None:
                return card
            _log.info("%s is not used: %s", card, fault)
        return torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError, TypeError:
        device = None
    if device is not None and device.type == "mps":
        raise UsageError("Apple's GPU (mps) is not used; on a Mac, slicewise computes on the CPU")
    if device is None or device.type not in _PIXELS_PER_BATCH:
        raise UsageError(f"unknown device '{name}': choose from auto, cpu, cuda, cuda:N")
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise UsageError(f"the device '{name}' is not available here")
        if fault := _fault_of(device):
            raise UsageError(f"the device '{name}' cannot be used, so choose cpu: {fault}")
    return device


def _fault_of(card: torch.device) -> str | None:
    """torch lists cards that it has no kernels for, and fails only when one is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pixels = torch.ones(1, 1, 4, 4, device=card)
            functional.conv2d(pixels, pixels).sum().item()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


@contextmanager
def exact_float32(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Within it, float32 on a GPU is really that. By default, convolutions there keep only 10 bits (TF32)."""
    backends = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    before = {
        backend: backend.fp32_precision for backend in backends if (device.type, dtype) == ("cuda", torch.float32)
    }
    for backend in before:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in before.items():
            backend.fp32_precision = precision


def fast_dtype(device: torch.device) -> torch.dtype:
    """The quickest precision that the device has in hardware. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """Runs what it encloses in `dtype`, where that is safe."""
    return torch.autocast(device.type, dtype if dtype != torch.float32 else None, enabled=dtype != torch.float32)


class Probabilities(nn.Module):
    """A network followed by a softmax for each layer of the plan, which is what every runtime executes."""

    def __init__(self, network: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.network, self.layers = network, plan.layer_channels

    def forward(self, images: Tensor) -> Tensor:
        logits = self.network(images).float()
        if len(self.layers) == 1:
            return logits.softmax(dim=1)
        return torch.cat([logits[:, channels].softmax(dim=1) for channels in self.layers], dim=1)


class TorchPredictor:
    """Maps tiles to probabilities, in batches that shrink when memory runs short."""

    def __init__(self, network: nn.Module, plan: Plan, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.network = Probabilities(network, plan).to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self.device, self.dtype = device, dtype or fast_dtype(device)
        self.pixels_per_batch = _PIXELS_PER_BATCH[device.type]

    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        while True:
            size = max(1, self.pixels_per_batch // tiles[0, 0].size)
            try:
                with torch.inference_mode(), autocast(self.device, self.dtype), exact_float32(self.device, self.dtype):
                    batches = torch.from_numpy(tiles).split(size)
                    outputs = [
                        self.network(batch.to(self.device, memory_format=torch.channels_last)) for batch in batches
                    ]
                    return torch.cat(outputs).contiguous().cpu().numpy()
            except torch.OutOfMemoryError:
                if size == 1:
                    raise UsageError("the GPU has no memory left for one tile; free some, or use the cpu") from None
                self.pixels_per_batch //= 2


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict. Nothing in the file is run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling a damaged file can raise almost anything.
        raise InputError(f"{path} is damaged, or holds more than tensors: {describe(error)[:120]}") from error


def load_network(bundle: Bundle) -> SliceNetwork:
    """A trained bundle's network, on the CPU."""
    if not bundle.trained().weights_file.is_file():
        raise UsageError(f"{bundle.root} is an exported model, which only segments on the CPU; use the trained bundle")
    try:
        return network_with(bundle.network_definition(), read_weights(bundle.weights_file))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{bundle.weights_file} does not fit its network: {describe(error)[:200]}") from error


def network_with(definition: Mapping[str, Any], weights: Mapping[str, Tensor]) -> SliceNetwork:
    """The network of a `network_def`, with these weights and ready to predict."""
    # On the meta device no time goes into random weights that are then replaced.
    with torch.device("meta"):
        network = build_network(definition)
    network.load_state_dict(weights, assign=True)
    return network.eval()
