"""The Ignite engine that takes optimiser steps on batches of slices."""

import copy
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from slicewise.inference.torch_runtime import autocast, fast_dtype
from slicewise.networks.base import SliceNetwork
from slicewise.training.allocator import keep_freed_memory
from slicewise.training.losses import segmentation_loss
from slicewise.training.optimizers import Optimizers, learning_rate
from slicewise.training.processes import Processes
from slicewise.training.sampling import Batch, PatchBatches
from slicewise.training.settings import Settings
from slicewise.training.small_maps import use_small_map_convs

_AVERAGE_EVERY = 4
# The moving average spans about this share of the steps so far.
_AVERAGE_SPAN = 0.04
_DIVERGED_RATIO = 10.0


class _AllOutputs(nn.Module):
    def __init__(self, network: SliceNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.network.outputs(images)


class SliceTrainer(Engine):
    """Runs until `total_steps` or the deadline, whichever comes first; the schedule follows the nearer one."""

    def __init__(
        self,
        network: SliceNetwork,
        batches: PatchBatches,
        settings: Settings,
        processes: Processes,
        inferer: Callable[..., Any],
        total_steps: int,
        epoch_steps: int,
    ) -> None:
        super().__init__(lambda _, batches: self._step(batches))
        # Ignite's lines on epochs would crowd out ours, of which MONAI Label shows the last few.
        self.logger.setLevel(logging.WARNING)
        self.batches, self.settings, self.processes, self.inferer = batches, settings, processes, inferer
        self.total_steps, self.epoch_steps = total_steps, epoch_steps
        self.device = processes.device
        self.dtype = fast_dtype(self.device) if settings.precision == "auto" else getattr(torch, settings.precision)
        self.network = network.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        if self.device.type == "cpu":
            keep_freed_memory()
            use_small_map_convs(self.network)
        self.network.recompute_activations = settings.checkpointing
        self.averaged = copy.deepcopy(self.network).requires_grad_(False) if settings.averaging else self.network
        self._forward: nn.Module = _AllOutputs(self.network)
        if processes.count > 1:
            self._forward = DistributedDataParallel(self._forward, find_unused_parameters=True)
        self.optimizers = Optimizers(self.network, settings, self.dtype)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.steps, self.progress = 0, 0.0
        self.first_loss = self.smooth_loss = math.nan
        self.diverged = False
        self.seconds_for_data = self.seconds_for_steps = 0.0
        # Handlers may move the deadline as they learn how long the final validation will take.
        self.deadline = math.inf
        self._began, self._progress_before = time.monotonic(), 0.0
        self.add_event_handler(Events.ITERATION_COMPLETED, self._advance)

    def fit(self, deadline: float = math.inf) -> None:
        self.deadline, self._began, self._progress_before = deadline, time.monotonic(), self.progress
        if self.progress < 1:
            epochs = math.ceil(self.total_steps / self.epoch_steps)
            self.load_state_dict({"iteration": self.steps, "epoch_length": self.epoch_steps, "max_epochs": epochs + 1})
            self.run(self._step_batches())

    def snapshot(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "averaged": self.averaged.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers.members],
            "scaler": self.scaler.state_dict(),
            "counters": [self.steps, self.progress, self.first_loss, self.smooth_loss],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.network.load_state_dict(snapshot["network"])
        self.averaged.load_state_dict(snapshot["averaged"])
        for optimizer, state in zip(self.optimizers.members, snapshot["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.scaler.load_state_dict(snapshot["scaler"])
        self.steps, self.progress, self.first_loss, self.smooth_loss = snapshot["counters"]

    def _step_batches(self) -> Iterator[list[Batch]]:
        count = self.settings.accumulation
        # On a CPU the cores are all busy with the network, and a batch takes a few percent of a step.
        workers = min(8, (os.cpu_count() or 1) // self.processes.count) if self.device.type == "cuda" else 0
        numbers = itertools.count(self.steps * count)
        loader = iter(DataLoader(self.batches, None, sampler=numbers, num_workers=workers, generator=torch.Generator()))
        while True:
            began = time.monotonic()
            batches = [next(loader) for _ in range(count)]
            self.seconds_for_data += time.monotonic() - began
            yield batches

    def _step(self, batches: list[Batch]) -> float:
        began = time.monotonic()
        # Seeding each step makes dropout repeat after a resume.
        seed = hash((self.settings.seed, self.processes.rank, self.steps)) % 2**63
        (torch.cuda.manual_seed if self.device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        if not self.network.training:
            self.network.train()
        total = torch.zeros((), device=self.device)
        for batch in batches:
            images, classes, unknown = (tensor.to(self.device) for tensor in batch)
            with autocast(self.device, self.dtype):
                outputs = self.inferer(images, self._forward)
            loss = segmentation_loss(outputs, classes, unknown, self.settings, self.batches.plan.layer_channels) / len(
                batches
            )
            self.scaler.scale(loss).backward()
            total += loss.detach()
        self.optimizers.step(learning_rate(self.settings, max(self.progress, 0.5 / self.total_steps)), self.scaler)
        self.steps += 1
        self.seconds_for_steps += time.monotonic() - began
        return total.item()

    def _advance(self) -> None:
        loss = float(self.state.output)  # type: ignore[arg-type]
        if self.steps == 1:
            self.first_loss = self.smooth_loss = loss
        self.smooth_loss += (loss - self.smooth_loss) / min(self.steps, 20)
        # The floor keeps a fine-tuned model's very low first loss from making ordinary noise look like divergence.
        diverged = not self.smooth_loss < _DIVERGED_RATIO * max(self.first_loss, 1.0)
        by_clock = self._progress_before + (time.monotonic() - self._began) / max(self.deadline - self._began, 1e-9)
        progress = min(max(self.steps / self.total_steps, by_clock), 1.0)
        self.progress, self.diverged = self.processes.from_leader((progress, diverged))
        if self.diverged or self.progress >= 1:
            self.terminate()
        if self.settings.averaging and not self.diverged and (self.steps % _AVERAGE_EVERY == 0 or self.progress >= 1):
            share = min(1.0, _AVERAGE_EVERY / (_AVERAGE_SPAN * self.steps))
            for mean, current in zip(
                self.averaged.state_dict().values(), self.network.state_dict().values(), strict=True
            ):
                mean.lerp_(current, share) if mean.is_floating_point() else mean.copy_(current)
