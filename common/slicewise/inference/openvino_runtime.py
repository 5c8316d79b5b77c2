"""The default on the CPU. A network is converted once; after that, segmenting does not even import torch."""

import contextlib
import logging
import os
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import openvino as ov
from platformdirs import user_cache_path

from slicewise import __version__
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise.system.processor import has_int8_kernels
from slicewise_data.core.files import atomic_path, digest

if TYPE_CHECKING:
    from torch import nn

_log = logging.getLogger(__name__)
# Small batches keep activations in the processor's cache, and still share each pass over the weights.
_PIXELS_PER_REQUEST = 2**14
_CACHED_NETWORKS = 8


class OpenVinoPredictor:
    """Maps tiles to probabilities, with a request running on each core."""

    def __init__(self, graph: ov.Model, plan: Plan, precision: str = "auto") -> None:
        if graph.is_dynamic():
            graph.reshape(_request_shape(plan))
        self._batch, self._classes = graph.input().shape[0], plan.out_channels
        core = ov.Core()
        has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.precision = "bf16" if precision == "bfloat16" or (precision == "auto" and has_bfloat16) else "f32"
        options = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "INFERENCE_PRECISION_HINT": self.precision,
            "ENABLE_CPU_PINNING": False,
        }
        self._queue = ov.AsyncInferQueue(core.compile_model(graph, "CPU", options))
        self._lock = threading.Lock()

    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        starts = range(0, len(tiles), self._batch)
        outputs = np.empty((len(starts), self._batch, self._classes, *tiles.shape[2:]), np.float32)
        with self._lock:
            for start, output in zip(starts, outputs, strict=True):
                batch = tiles[start : start + self._batch]
                if len(batch) < self._batch:
                    batch = np.resize(batch, (self._batch, *tiles.shape[1:]))
                # Writing in place needs no callback, which would hold a core while it waits for the interpreter.
                self._queue[self._queue.get_idle_request_id()].set_output_tensor(ov.Tensor(output, shared_memory=True))
                self._queue.start_async(batch)
            self._queue.wait_all()
        return outputs.reshape(-1, *outputs.shape[2:])[: len(tiles)]


def predictor_for(bundle: Bundle, plan: Plan, precision: str) -> OpenVinoPredictor:
    """Runs the bundle's 8-bit copy if training kept one, unless `precision` or the processor rules it out."""
    if precision == "auto" and has_int8_kernels() and (file := bundle.int8_file(plan)).is_file():
        try:
            # Its other layers stay in float32, as they were when training tried it.
            return OpenVinoPredictor(ov.Core().read_model(file), plan, "float32")
        except RuntimeError:
            _log.info("%s cannot be read, so the slower, exact network runs in its place.", file)
    return OpenVinoPredictor(network_graph(bundle, plan), plan, precision)


def save_graph(graph: ov.Model, target: Path) -> None:
    """Write `target` and the weights beside it."""
    # The weights land first, so that a graph file always has its weights.
    with atomic_path(target) as xml, atomic_path(target.with_suffix(".bin")) as weights:
        ov.serialize(graph, xml, weights)


def cache_folder() -> Path:
    """Where converted networks are kept."""
    return Path(os.environ.get("SLICEWISE_CACHE") or user_cache_path("slicewise")) / "networks"


def network_graph(bundle: Bundle, plan: Plan) -> ov.Model:
    """The bundle's network with its softmax, from the cache if it was converted before."""
    if not bundle.weights_file.is_file():
        return ov.Core().read_model(bundle.onnx_file)
    name = digest(bundle.network_digest, plan.patch_size, plan.layers, __version__, ov.__version__)
    cached = cache_folder() / f"{name}.xml"
    with contextlib.suppress(RuntimeError, OSError):
        if cached.exists():
            graph = ov.Core().read_model(cached)
            cached.touch()
            return graph
    _log.info("Converting %s for this processor; this happens once", bundle.root.name)
    from slicewise.inference.torch_runtime import load_network

    graph = converted(load_network(bundle), plan)
    # A read-only or full home folder only costs the conversion again.
    with contextlib.suppress(RuntimeError, OSError):
        _store(graph, cached)
    return graph


def converted(network: nn.Module, plan: Plan) -> ov.Model:
    """The network with its softmax, for the plan's tiles."""
    import torch

    from slicewise.inference.torch_runtime import Probabilities
    from slicewise.networks.base import SliceNetwork

    if isinstance(network, SliceNetwork):
        network.fix_shapes()
    module = Probabilities(network, plan).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return ov.convert_model(torch.export.export(module, (torch.zeros(_request_shape(plan)),)))


def _request_shape(plan: Plan) -> list[int]:
    height, width = plan.patch_size
    batch = next((count for count in (4, 2) if count * height * width <= _PIXELS_PER_REQUEST), 1)
    return [batch, plan.in_channels, height, width]


def _store(graph: ov.Model, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    save_graph(graph, target)
    for stale in sorted(target.parent.glob("[!.]*.xml"), key=lambda path: path.stat().st_mtime)[:-_CACHED_NETWORKS]:
        stale.unlink()
        stale.with_suffix(".bin").unlink()
