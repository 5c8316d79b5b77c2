"""Cross-entropy plus Dice, in float32, for labels that may be partial."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from slicewise.training.settings import Settings
from slicewise.transforms.grid import IGNORED


def segmentation_loss(
    outputs: Sequence[Tensor], classes: Tensor, unknown: Tensor, settings: Settings, layers: Sequence[slice]
) -> Tensor:
    """Of the logits and any side outputs, against (N, layers, H, W) classes. `layers` gives each one's channels."""
    logits, *sides = outputs
    loss = _layered_loss(logits, classes, unknown, layers, settings.dice_weight, settings.boundary_weight)
    for side in sides if settings.side_weight else ():
        coarse = functional.interpolate(classes, side.shape[-2:], mode="nearest-exact")
        loss = loss + settings.side_weight * _layered_loss(side, coarse, unknown, layers, settings.dice_weight, 0.0)
    return loss


def _layered_loss(logits: Tensor, classes: Tensor, unknown: Tensor, layers: Sequence[slice], *weights: float) -> Tensor:
    """A layer counts by its share of the structures, so that a lone outline does not outweigh all the organs."""
    counts = [channels.stop - channels.start - 1 for channels in layers]
    total = logits.new_zeros((), dtype=torch.float32)
    for layer, (channels, count) in enumerate(zip(layers, counts, strict=True)):
        total = total + count / sum(counts) * _loss(
            logits[:, channels], classes[:, layer], unknown[:, channels], *weights
        )
    return total


def _loss(logits: Tensor, classes: Tensor, unknown: Tensor, dice_weight: float, boundary_weight: float) -> Tensor:
    logits = logits.float().contiguous()
    if unknown.any():
        logits = _merge_into_background(logits, unknown)
    log_probabilities = logits.log_softmax(dim=1)
    counted = classes != IGNORED
    loss = functional.nll_loss(log_probabilities, classes.long(), ignore_index=IGNORED, reduction="sum")
    loss = loss / counted.sum().clamp_min(1)
    probabilities = log_probabilities[:, 1:].exp() * counted[:, None]
    numbers = torch.arange(1, logits.shape[1], device=classes.device, dtype=classes.dtype)
    truth = (classes[:, None] == numbers[:, None, None]).float()
    # Dice is taken over the batch: most single slices lack most structures.
    overlap, predicted, drawn = (part.sum(dim=(0, 2, 3)) for part in (probabilities * truth, probabilities, truth))
    present = drawn > 0
    dice_loss = ((1 - 2 * overlap / (predicted + drawn + 1e-5)) * present).sum() / present.sum().clamp_min(1)
    loss = loss + dice_weight * dice_loss
    if boundary_weight:
        loss = loss + boundary_weight * (probabilities * _signed_distances(truth)).mean()
    return loss


def _merge_into_background(logits: Tensor, unknown: Tensor) -> Tensor:
    """Where a structure was not drawn, calling a voxel that structure is as right as calling it background."""
    unknown = unknown[..., None, None]
    either = unknown.clone()
    either[:, 0] = True
    background = logits.masked_fill(~either, -torch.inf).logsumexp(dim=1, keepdim=True)
    return torch.cat([background, logits.masked_fill(unknown, -1e4)[:, 1:]], dim=1)


def _signed_distances(truth: Tensor) -> Tensor:
    """Pixels to each structure's outline, negative inside (Kervadec et al., 2019)."""
    from scipy.ndimage import distance_transform_edt

    masks = truth.flatten(0, 1).bool().cpu().numpy()
    distances = np.zeros(masks.shape, np.float32)
    for index, mask in enumerate(masks):
        if mask.any() and not mask.all():
            distances[index] = distance_transform_edt(~mask) - distance_transform_edt(mask)
    return torch.from_numpy(distances).view(truth.shape).to(truth.device)
