"""The default loss, and the way that any loss is applied to labels that may overlap or be partial."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from slicewise.transforms.grid import IGNORED

# A logit so far below the others that its class has no probability.
_NEVER = -1e4


class SegmentationLoss(nn.Module):
    """Cross-entropy, plus Dice over the batch, plus the boundary loss. Voxels of the class `IGNORED` do not count."""

    def __init__(self, dice_weight: float = 1.0, boundary_weight: float = 0.0) -> None:
        super().__init__()
        self.dice_weight, self.boundary_weight = dice_weight, boundary_weight

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        """Of (N, K, H, W) logits against (N, 1, H, W) class numbers."""
        log_probabilities = logits.log_softmax(dim=1)
        counted = label != IGNORED
        loss = functional.nll_loss(log_probabilities, label[:, 0].long(), ignore_index=IGNORED, reduction="sum")
        loss = loss / counted.sum().clamp_min(1)
        probabilities = log_probabilities[:, 1:].exp() * counted
        truth = _one_hot(label, logits.shape[1], first=1)
        # Dice is taken over the batch: most single slices lack most structures.
        overlap, predicted, drawn = (part.sum(dim=(0, 2, 3)) for part in (probabilities * truth, probabilities, truth))
        present = drawn > 0
        dice_loss = ((1 - 2 * overlap / (predicted + drawn + 1e-5)) * present).sum() / present.sum().clamp_min(1)
        loss = loss + self.dice_weight * dice_loss
        if self.boundary_weight:
            loss = loss + self.boundary_weight * (probabilities * _signed_distances(truth)).mean()
        return loss


class LayeredLoss:
    """Applies `loss`, in float32, to each layer's channels, so that it only ever sees a plain label map.

    Whatever the loss, an undrawn structure and an ignored voxel are not punished.
    """

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], layers: Sequence[slice], side_weight: float) -> None:
        self.loss, self.layers, self.side_weight = loss, layers, side_weight
        # A side output is too coarse for distances to an outline.
        self._side_loss = SegmentationLoss(loss.dice_weight) if type(loss) is SegmentationLoss else loss
        parts = loss.modules() if isinstance(loss, nn.Module) else ()
        converts = [part.to_onehot_y for part in parts if hasattr(part, "to_onehot_y")]
        self._takes_one_hot = bool(converts) and not any(converts)

    def __call__(self, outputs: Sequence[Tensor], label: Tensor, unknown: Tensor) -> Tensor:
        """Of the logits and any side outputs, against (N, layers, H, W) classes and (N, K) undrawn ones."""
        logits, *sides = outputs
        total = self._over_layers(self.loss, logits, label, unknown)
        for side in sides if self.side_weight else ():
            coarse = functional.interpolate(label, side.shape[-2:], mode="nearest-exact")
            total = total + self.side_weight * self._over_layers(self._side_loss, side, coarse, unknown)
        return total

    def by_scale(self, outputs: Sequence[Tensor], label: Tensor, unknown: Tensor, is_coarse: Tensor) -> Tensor:
        """Takes the coarse patches apart: in one Dice with the fine ones, a thin structure's few pixels are lost."""
        if is_coarse.all() or not is_coarse.any():
            return self(outputs, label, unknown)
        losses = [
            chosen.float().mean() * self([output[chosen] for output in outputs], label[chosen], unknown[chosen])
            for chosen in (is_coarse, ~is_coarse)
        ]
        return losses[0] + losses[1]

    def _over_layers(self, loss: Callable[..., Tensor], logits: Tensor, label: Tensor, unknown: Tensor) -> Tensor:
        """A layer counts by its share of the structures, so that a lone outline does not outweigh all the organs."""
        counts = [channels.stop - channels.start - 1 for channels in self.layers]
        total = logits.new_zeros((), dtype=torch.float32)
        for layer, (channels, count) in enumerate(zip(self.layers, counts, strict=True)):
            scores, classes = logits[:, channels].float().contiguous(), label[:, layer : layer + 1]
            if unknown[:, channels].any():
                scores = _merge_into_background(scores, unknown[:, channels])
            if not isinstance(loss, SegmentationLoss):
                scores, classes = self._for_stock_loss(scores, classes)
            total = total + count / sum(counts) * loss(scores, classes).mean()
        return total

    def _for_stock_loss(self, logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        """Ignored voxels become background that is predicted perfectly, so they give no gradient."""
        ignored = label == IGNORED
        if ignored.any():
            background = logits.new_full((logits.shape[1], 1, 1), _NEVER)
            background[0] = -_NEVER
            logits, label = torch.where(ignored, background, logits), label.masked_fill(ignored, 0)
        if self._takes_one_hot:
            return logits, _one_hot(label, logits.shape[1])
        return logits, label[:, 0].long() if isinstance(self.loss, nn.CrossEntropyLoss) else label.long()


def _one_hot(label: Tensor, classes: int, first: int = 0) -> Tensor:
    numbers = torch.arange(first, classes, device=label.device, dtype=label.dtype)
    return (label == numbers[:, None, None]).float()


def _merge_into_background(logits: Tensor, unknown: Tensor) -> Tensor:
    """Where a structure was not drawn, calling a voxel that structure is as right as calling it background."""
    unknown = unknown[..., None, None]
    either = unknown.clone()
    either[:, 0] = True
    background = logits.masked_fill(~either, -torch.inf).logsumexp(dim=1, keepdim=True)
    return torch.cat([background, logits.masked_fill(unknown, _NEVER)[:, 1:]], dim=1)


def _signed_distances(truth: Tensor) -> Tensor:
    """Pixels to each structure's outline, negative inside (Kervadec et al., 2019)."""
    from scipy.ndimage import distance_transform_edt

    masks = truth.flatten(0, 1).bool().cpu().numpy()
    distances = np.zeros(masks.shape, np.float32)
    for index, mask in enumerate(masks):
        if mask.any() and not mask.all():
            distances[index] = distance_transform_edt(~mask) - distance_transform_edt(mask)
    return torch.from_numpy(distances).view(truth.shape).to(truth.device)
