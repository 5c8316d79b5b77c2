"""The Ignite engine that takes optimiser steps on batches of slices."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, Trainer
from monai.handlers import LrScheduleHandler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from slicewise.inference.torch_runtime import autocast, exact_float32
from slicewise.networks.base import SIZE_MULTIPLE, SliceNetwork
from slicewise.training.failures import blamed
from slicewise.training.losses import LayeredLoss
from slicewise.training.optimizers import learning_rate, training_dtype
from slicewise.training.processes import Processes
from slicewise.training.sampling import Item, endless
from slicewise.training.settings import Settings
from slicewise.training.streams import Streams

_AVERAGE_EVERY = 4
# The moving average spans about this share of the steps so far.
_AVERAGE_SPAN = 0.04
_DIVERGED_RATIO = 10.0


@dataclass
class Parts:
    """What train.json names, built. The network is on its device already."""

    network: nn.Module
    loss: LayeredLoss
    optimizer: torch.optim.Optimizer
    loader: Any
    inferer: Callable[..., Any]
    # The batches that are computed at once.
    streams: int = 1


class _Outputs(nn.Module):
    """The logits, or where there are side outputs, a list of the logits and those."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        needs_padding = any(side % SIZE_MULTIPLE for side in images.shape[-2:])
        if isinstance(self.network, SliceNetwork) and not needs_padding:
            outputs = self.network.outputs(images)
            return outputs if len(outputs) > 1 else outputs[0]
        outputs = self.network(images)
        # MONAI's DynUNet stacks its side outputs.
        return list(outputs.unbind(1)) if isinstance(outputs, Tensor) and outputs.ndim == 5 else outputs


class SliceTrainer(Trainer):
    """Runs until `total_steps` or the deadline, whichever comes first; the schedule follows the nearer one.

    As in MONAI's own trainer, `state.output` lists the step's patches, each with `image`, `label`, `pred` and `loss`.
    """

    def __init__(
        self, parts: Parts, settings: Settings, processes: Processes, total_steps: int, epoch_steps: int
    ) -> None:
        epochs = math.ceil(total_steps / epoch_steps)
        super().__init__(processes.device, epochs, self._step_batches(), epoch_steps, decollate=False)
        # Ignite's lines on epochs would crowd out ours, and it would repeat each error.
        self.logger.setLevel(logging.CRITICAL)
        self.network, self.optimizer, self.inferer = parts.network, parts.optimizer, parts.inferer
        self.loss_function, self.loader, self.batch_size = parts.loss, parts.loader, parts.loader.batch_size
        self.settings, self.processes, self.device = settings, processes, processes.device
        self.total_steps, self.epoch_steps = total_steps, epoch_steps
        self.dtype = training_dtype(settings.precision, self.device)
        self._average = None
        if settings.averaging:
            self._average = AveragedModel(self.network, multi_avg_fn=self._blend, use_buffers=True)
        self._forward: nn.Module = _Outputs(self.network)
        if processes.count > 1:
            self._forward = DistributedDataParallel(self._forward, find_unused_parameters=True)
        self._streams = Streams(self._forward, parts.streams)
        self.batches_per_step = settings.accumulation * parts.streams
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self._schedulers: list[Any] = []
        self.steps, self.progress = 0, 0.0
        self.first_loss = self.smooth_loss = math.nan
        self.diverged = False
        self.seconds_for_data = self.seconds_for_steps = 0.0
        # Handlers may move the deadline as they learn how long the final validation will take.
        self.deadline = math.inf
        self._began, self._progress_before = time.monotonic(), 0.0
        self.add_event_handler(Events.ITERATION_COMPLETED, self._advance)
        self.add_event_handler(Events.TERMINATE, self._finish)

    @property
    def averaged(self) -> nn.Module:
        """The network that is validated and kept: the moving average, if there is one."""
        return self.network if self._average is None else self._average.module

    def hand_over_schedule(self, handlers: Sequence[Any]) -> None:
        """If any of `handlers` sets the learning rate, our schedule does not."""
        self._schedulers = [handler.lr_scheduler for handler in handlers if isinstance(handler, LrScheduleHandler)]

    def fit(self, deadline: float = math.inf) -> None:
        """Train from the current step. `deadline` is on the monotonic clock."""
        self.deadline, self._began, self._progress_before = deadline, time.monotonic(), self.progress
        self.state.iteration, self.state.epoch = self.steps, self.steps // self.epoch_steps
        with exact_float32(self.device, self.dtype), self._streams.running(), closing(self.data_loader):  # type: ignore[type-var]
            if self.progress < 1:
                self.run()

    def restart_batches(self) -> None:
        """Drop the batches that were cut ahead, once the data set has changed."""
        self._are_batches_stale = True

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs to carry on."""
        return {
            "parts": [part.state_dict() for part in self._stateful()],
            "counters": [self.steps, self.progress, self.first_loss, self.smooth_loss],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to a `snapshot` of a trainer with the same parts."""
        for part, state in zip(self._stateful(), snapshot["parts"], strict=True):
            part.load_state_dict(state)
        self.steps, self.progress, self.first_loss, self.smooth_loss = snapshot["counters"]

    def _stateful(self) -> list[Any]:
        average = [] if self._average is None else [self._average]
        return [self.network, *average, self.optimizer, self._scaler, *self._schedulers]

    def _step_batches(self) -> Iterator[list[Item]]:
        count = self.batches_per_step
        while True:
            self._are_batches_stale = False
            with closing(endless(self.loader, self.steps * count)) as batches:  # type: ignore[type-var]
                while not self._are_batches_stale:
                    began = time.monotonic()
                    with blamed("train#dataloader"):
                        step = [next(batches) for _ in range(count)]
                    self.seconds_for_data += time.monotonic() - began
                    yield step

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        began = time.monotonic()
        # Seeding each step makes dropout repeat after a resume.
        seed = hash((self.settings.seed, self.processes.rank, self.steps)) % 2**63
        (torch.cuda.manual_seed if self.device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        if not self.network.training:
            self.network.train()
        passes = self._streams.map(self._backward, batchdata, seed)
        for self.state.output in passes:
            self.fire_event(IterationEvents.FORWARD_COMPLETED)
            self.fire_event(IterationEvents.LOSS_COMPLETED)
        loss = torch.stack([outcome["loss"] for outcome in passes]).sum().item()
        patches = []
        for outcome in passes:
            for image, label, logits in zip(outcome["image"], outcome["label"], outcome["pred"], strict=True):
                patches.append({"image": image, "label": label, "pred": logits, "loss": loss})
        self.state.batch = self.state.output = patches
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self._update_weights()
        self.steps += 1
        self.seconds_for_steps += time.monotonic() - began
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return patches

    def _backward(self, network: nn.Module, batch: Item) -> Item:
        images, label, unknown = (batch[key].to(self.device) for key in ("image", "label", "unknown"))
        with autocast(self.device, self.dtype), blamed("the network or train#inferer"):
            outputs = self.inferer(images, network)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        with blamed("loss"):
            loss = self.loss_function.by_scale(outputs, label, unknown, batch["is_coarse"]) / self.batches_per_step
            self._scaler.scale(loss).backward()
        return {"image": images, "label": label, "pred": outputs[0].detach(), "loss": loss.detach()}

    def _update_weights(self) -> None:
        if not self._schedulers:
            progress = max(self.progress, 0.5 / self.total_steps)
            for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
                group["lr"] = learning_rate(self.settings, progress, peak)
        with blamed("optimizer"):
            self._scaler.unscale_(self.optimizer)
            # The scaler leaves the skipping to a fused optimiser, and fused SGD then never initialises its momentum.
            if not (self._scaler.is_enabled() and self._has_overflowed()):
                self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()

    def _has_overflowed(self) -> bool:
        gradients = [weight.grad for weight in self.network.parameters() if weight.grad is not None]
        return not nn.utils.get_total_norm(gradients, math.inf).isfinite()

    def _advance(self) -> None:
        loss = self.state.output[0]["loss"]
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
        if self._average is not None and not self.diverged and self.steps % _AVERAGE_EVERY == 0:
            self._average.update_parameters(self.network)

    def _finish(self) -> None:
        if self._average is not None and not self.diverged and self.steps % _AVERAGE_EVERY:
            self._average.update_parameters(self.network)
        if self.progress >= 1 and not self.diverged:
            # Ignite leaves the last epoch open when a run is terminated, and handlers wait for its end.
            self.fire_event(Events.EPOCH_COMPLETED)

    def _blend(self, means: Any, currents: Any, _: Any) -> None:
        share = min(1.0, _AVERAGE_EVERY / (_AVERAGE_SPAN * self.steps))
        for mean, current in zip(means, currents, strict=True):
            if mean.is_floating_point():
                mean.lerp_(current, share)
            else:
                mean.copy_(current)
