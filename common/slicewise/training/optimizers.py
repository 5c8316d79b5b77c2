"""Optimisers and learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from slicewise.training.settings import Settings

# Larger matrices cost more to orthogonalise, on a CPU, than the step gains.
_LARGEST_ORTHOGONALISED = 160_000
_NEWTON_SCHULZ_STEPS = 4


def learning_rate(settings: Settings, progress: float) -> float:
    """The rate after `progress`, from 0 to 1, of the run."""
    if progress < settings.warmup:
        factor = progress / settings.warmup
    else:
        decay = min((progress - settings.warmup) / (1 - settings.warmup), 1.0)
        factor = {
            "poly": (1 - decay) ** 0.9,
            "cosine": (1 + math.cos(math.pi * decay)) / 2,
            "acsnet": 1 - decay**0.9,
        }[settings.schedule]
    return settings.lowest_rate + factor * (settings.learning_rate - settings.lowest_rate)


class Optimizers:
    """The one or two optimisers of a run.

    They hold each weight as a view in memory order: given channels-last tensors, torch's fused steps copy every
    weight, gradient and moment there and back, which takes longer than the network's forward pass.
    """

    def __init__(self, network: nn.Module, settings: Settings, dtype: torch.dtype) -> None:
        self._views = {weight: _channels_last(weight.detach()) for weight in network.parameters()}
        matrices, others = list[Tensor](), list[Tensor]()
        for weight, view in self._views.items():
            (matrices if settings.optimizer == "muon" and _is_matrix(weight) else others).append(view)
        decay = settings.weight_decay
        self.members: list[torch.optim.Optimizer] = [
            torch.optim.SGD(others, momentum=0.9, weight_decay=decay, fused=True)
            if settings.optimizer == "sgd"
            else torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=decay, fused=True)
        ]
        if matrices:
            self.members.append(Muon(matrices, decay, dtype if dtype == torch.bfloat16 else torch.float32))

    def step(self, rate: float, scaler: torch.amp.GradScaler) -> None:
        for weight, view in self._views.items():
            view.grad = None if weight.grad is None else _channels_last(weight.grad).contiguous()
            weight.grad = None
        for optimizer in self.members:
            optimizer.param_groups[0]["lr"] = rate
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor


def _is_matrix(weight: Tensor) -> bool:
    limit = math.inf if weight.is_cuda else _LARGEST_ORTHOGONALISED
    return weight.ndim > 1 and min(weight.shape[:2]) > 2 and weight.numel() <= limit


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised by Newton-Schulz steps (Jordan et al., 2024), at the step size of AdamW.

    torch's own Muon takes no convolutions, goes matrix by matrix, and always works in bfloat16, which many
    processors only emulate.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            directions = weights[0].new_empty((len(weights), *weights[0].shape), dtype=self.dtype)
            for weight, direction in zip(weights, directions, strict=True):
                if "momentum" not in (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                direction.copy_(weight.grad.lerp_(state["momentum"].lerp_(weight.grad, 0.1), 0.9))
            updates = _orthogonalised(directions.flatten(2))
            size = 0.3 * math.sqrt(max(updates.shape[1:]))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view_as(weight), alpha=group["lr"] * size)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Moves the singular values of each matrix in a stack towards 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    for number in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
        square = gram @ gram
        if number == 0:
            # The square bounds the largest singular value far more tightly than the matrix's norm, which saves steps.
            # The floor is for a layer whose gradient has died away: there the bound underflows.
            bound = (torch.linalg.vector_norm(square, dim=(1, 2), keepdim=True) ** 0.25).clamp_min(0.01)
            matrices, gram, square = matrices / bound, gram / bound**2, square / bound**4
        factor = square.mul_(2.0315).sub_(gram, alpha=4.775)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        matrices = matrices @ factor if is_tall else factor @ matrices
    return matrices
