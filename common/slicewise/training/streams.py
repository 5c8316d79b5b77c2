"""Several batches at once on a CPU, each in a thread of its own.

A small network's operations are too short to share out among cores, but whole batches are not. torch lets go of the
interpreter within each operation, so threads do what processes would, with no weights to copy between them.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from timm.layers import DropPath
from torch import nn

# Beyond this, threads mostly wait for the interpreter, and a larger batch teaches little more.
_MOST_STREAMS = 8
# A network this large makes good use of a second core, and learns more from quicker steps than from larger ones.
_LARGE_NETWORK = 5_000_000


def suitable_streams(network: nn.Module) -> int:
    """How many batches of this network to compute at once on the cores that torch uses."""
    is_large = sum(weight.numel() for weight in network.parameters()) > _LARGE_NETWORK
    return min(max(torch.get_num_threads() // (2 if is_large else 1), 1), _MOST_STREAMS)


class Streams:
    """`count` twins of `module`, itself among them, that share its weights and keep their own gradients."""

    def __init__(self, module: nn.Module, count: int) -> None:
        self.count, self._twins = count, [module]
        for _ in range(count - 1):
            shared = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in module.parameters()}
            self._twins.append(copy.deepcopy(module, shared))
        self._pool: ThreadPoolExecutor | None = None
        self._turn = threading.Lock()
        self._own = threading.local()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The threads exist within this block."""
        if self.count == 1:
            yield
            return
        cores = torch.get_num_threads()
        hooks = [hook for twin in self._twins for hook in self._seed_dropout(twin)]
        try:
            with ThreadPoolExecutor(self.count, initializer=_use_cores, initargs=(cores // self.count,)) as self._pool:
                yield
        finally:
            self._pool = None
            torch.set_num_threads(cores)
            for hook in hooks:
                hook.remove()

    def map[Batch, Outcome](
        self, backward: Callable[[nn.Module, Batch], Outcome], batches: Sequence[Batch], seed: int
    ) -> list[Outcome]:
        """Call `backward` with a twin and each batch, and add all the gradients to the first twin's."""
        if self._pool is None:
            return [backward(self._twins[0], batch) for batch in batches]

        def stream(number: int) -> list[Outcome]:
            self._own.seed = hash((seed, number))
            return [backward(self._twins[number], batch) for batch in batches[number :: self.count]]

        outcomes = list(self._pool.map(stream, range(self.count)))
        for weight, *others in zip(*(twin.parameters() for twin in self._twins), strict=True):
            for other in others:
                if other.grad is not None:
                    weight.grad = other.grad if weight.grad is None else weight.grad.add_(other.grad)
                    other.grad = None
        return [outcome for own in outcomes for outcome in own]

    def _seed_dropout(self, twin: nn.Module) -> Iterator[Any]:
        """Threads share torch's random numbers. So that a run repeats, they take turns, each from its own seed."""

        def take_turn(*_: Any) -> None:
            self._turn.acquire()
            self._own.seed = hash((getattr(self._own, "seed", 0), 1))
            torch.default_generator.manual_seed(self._own.seed % 2**63)

        for layer in twin.modules():
            if isinstance(layer, nn.Dropout | nn.Dropout2d | DropPath) and getattr(layer, "p", True):
                yield layer.register_forward_pre_hook(take_turn)
                yield layer.register_forward_hook(lambda *_: self._turn.release(), always_call=True)


def _use_cores(count: int) -> None:
    # A thread's first question to torch sets its count to the process's, so that has to come first.
    torch.get_num_threads()
    torch.set_num_threads(max(count, 1))
