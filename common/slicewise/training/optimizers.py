"""Optimisers and learning-rate schedules."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from slicewise.training.settings import Settings

# Larger matrices cost more to orthogonalise, on a CPU, than the step gains.
_LARGEST_ORTHOGONALISED = 160_000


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


def make_optimizers(network: nn.Module, settings: Settings) -> list[torch.optim.Optimizer]:
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if settings.optimizer == "sgd":
        return [torch.optim.SGD(parameters, momentum=0.9, weight_decay=settings.weight_decay, fused=True)]
    matrices = {p: None for p in parameters if settings.optimizer == "muon" and _is_hidden_matrix(p)}
    others = [parameter for parameter in parameters if parameter not in matrices]
    adamw = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=settings.weight_decay, fused=True)
    return [adamw, Muon(matrices, settings.weight_decay)] if matrices else [adamw]


def _is_hidden_matrix(parameter: Tensor) -> bool:
    limit = math.inf if parameter.is_cuda else _LARGEST_ORTHOGONALISED
    return parameter.ndim > 1 and min(parameter.shape[:2]) > 2 and parameter.numel() <= limit


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised by Newton-Schulz steps (Jordan et al., 2024), at the step size of AdamW.

    torch's own Muon takes no convolutions and always works in bfloat16, which most processors only emulate.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if "momentum" not in (state := self.state[parameter]):
                    state["momentum"] = torch.zeros_like(parameter)
                direction = parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 0.1), 0.9).flatten(1)
                size = 0.3 * math.sqrt(max(direction.shape))
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(_orthogonalised(direction).reshape(parameter.shape), alpha=group["lr"] * size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
