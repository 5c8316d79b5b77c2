"""Optimisers and learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from slicewise.inference.torch_runtime import fast_dtype
from slicewise.training.settings import Settings

# Larger matrices cost more to orthogonalise, on a CPU, than the step gains.
_LARGEST_ORTHOGONALISED = 160_000
_NEWTON_SCHULZ_STEPS = 4


def learning_rate(settings: Settings, progress: float, peak: float) -> float:
    """The rate after `progress`, from 0 to 1, of a run whose highest rate is `peak`."""
    if progress < settings.warmup:
        factor = progress / settings.warmup
    else:
        decay = min((progress - settings.warmup) / (1 - settings.warmup), 1.0)
        factor = {
            "poly": (1 - decay) ** 0.9,
            "cosine": (1 + math.cos(math.pi * decay)) / 2,
            "acsnet": 1 - decay**0.9,
        }[settings.schedule]
    return settings.lowest_rate + factor * (peak - settings.lowest_rate)


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The type of the forward pass for a `precision` setting."""
    return fast_dtype(device) if precision == "auto" else getattr(torch, precision)


class RecipeOptimizer(torch.optim.Optimizer):
    """The `method` of a recipe: `sgd` with momentum 0.9, `adamw`, or `muon` for matrices with AdamW for the rest.

    It holds each weight as a view in memory order: given channels-last tensors, torch's fused steps copy every
    weight, gradient and moment there and back, which takes longer than the network's forward pass.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        method: str = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 1e-2,
        beta2: float = 0.99,
        precision: str = "auto",
    ) -> None:
        if method not in ("sgd", "adamw", "muon"):
            raise ValueError(f"method is sgd, adamw or muon, not '{method}'")
        weights = list(params)
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self._views = {weight: _channels_last(weight.detach()) for weight in weights}
        matrices, others = list[Tensor](), list[Tensor]()
        for weight, view in self._views.items():
            (matrices if method == "muon" and _is_matrix(weight) else others).append(view)
        self._members: list[torch.optim.Optimizer] = []
        if method == "sgd":
            self._members.append(torch.optim.SGD(others, momentum=0.9, fused=True))
        elif others:
            self._members.append(torch.optim.AdamW(others, betas=(0.9, beta2), fused=True))
        if matrices:
            is_bfloat16 = training_dtype(precision, matrices[0].device) == torch.bfloat16
            self._members.append(Muon(matrices, weight_decay, torch.bfloat16 if is_bfloat16 else torch.float32))

    def step(self) -> None:  # type: ignore[override]
        """Update the weights. This uses their gradients up."""
        for weight, view in self._views.items():
            view.grad = None if weight.grad is None else _channels_last(weight.grad).contiguous()
            weight.grad = None
        for member in self._members:
            member.param_groups[0].update({key: self.param_groups[0][key] for key in ("lr", "weight_decay")})
            member.step()
            member.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """The rate, and the state of each optimiser within."""
        return super().state_dict() | {"members": [member.state_dict() for member in self._members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back a `state_dict`."""
        super().load_state_dict(state_dict)
        for member, state in zip(self._members, state_dict["members"], strict=True):
            member.load_state_dict(state)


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
        """Update the weights, those of one shape together."""
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            directions = weights[0].new_empty((len(weights), *weights[0].shape), dtype=self.dtype)
            for weight, direction in zip(weights, directions, strict=True):
                state = self.state[weight]
                if "momentum" not in state:
                    state["momentum"] = torch.zeros_like(weight)
                direction.copy_(weight.grad.lerp_(state["momentum"].lerp_(weight.grad, 0.1), 0.9))
            updates = _orthogonalised(directions.flatten(2))
            size = 0.3 * math.sqrt(max(updates.shape[1:]))
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view_as(weight), alpha=group["lr"] * size)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Moves the singular values of each matrix in a stack towards 1."""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return _orthogonalised(matrices.mT).mT
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    # For a wide matrix it is quicker to multiply the small factors together first. bfloat16 is too inexact for that.
    is_deferred = columns >= 2 * rows and matrices.dtype == torch.float32
    product = torch.eye(rows, device=matrices.device).expand(len(matrices), -1, -1) if is_deferred else matrices
    gram = matrices @ matrices.mT
    square = gram @ gram
    # The square bounds the largest singular value far more tightly than the matrix's norm, which saves steps.
    # The floor is for a layer whose gradient has died away: there the bound underflows.
    bound = (torch.linalg.vector_norm(square, dim=(1, 2), keepdim=True) ** 0.25).clamp_min(0.01)
    product, gram, square = product / bound, gram / bound**2, square / bound**4
    for steps_left in reversed(range(_NEWTON_SCHULZ_STEPS)):
        factor = square.mul_(2.0315).sub_(gram, alpha=4.775)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        product = factor @ product
        if steps_left:
            gram = factor @ gram @ factor if is_deferred else product @ product.mT
            square = gram @ gram
    return product @ matrices if is_deferred else product
