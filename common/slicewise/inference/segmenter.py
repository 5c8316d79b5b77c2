"""From a volume to its mask: the one path that validation and every interface take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from slicewise.inference.channel_checks import check_channels
from slicewise.inference.cleanup import clean
from slicewise.inference.confidence import judge
from slicewise.inference.evidence import Evidence, Witness
from slicewise.inference.locating import refined_slices
from slicewise.inference.mask import Mask
from slicewise.inference.plausibility import implausibility
from slicewise.inference.probability_maps import ProbabilityMaps
from slicewise.inference.sliding import SLAB_SLICES, Predictor, likely_classes
from slicewise.plan.plan import AXES, Plan
from slicewise.transforms.grid import ModelGrid
from slicewise.transforms.resampling import blend, resize, weighted_slices
from slicewise_data.core.boxes import box_shape, relabel
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.threads import made_ahead
from slicewise_data.core.volume import Volume

_MOST_TIMES_WIDER = 3
_SPACES = {"patient": "scans with an orientation", "array": "arrays without an orientation", "picture": "2D images"}


@dataclass(frozen=True)
class Member:
    """One network with its plan. An ensemble has several."""

    plan: Plan
    predict: Predictor


@dataclass(frozen=True)
class Prepared:
    """A volume on the model's grid: one grid and one image per member."""

    grids: list[ModelGrid]
    images: list[np.ndarray]


@dataclass(frozen=True)
class Prediction:
    """Each layer's class map on the scan's own grid, before clean-up, and the grounds for trusting them."""

    classes: list[np.ndarray]
    evidence: Evidence


def check_modality(modality: str | None, plan: Plan) -> None:
    if modality and plan.modality != "unknown" and modality != plan.modality:
        raise NotApplicableError(f"it is {modality}, but the model is for {plan.modality}")


def check_applicable(volume: Volume, plan: Plan) -> None:
    """Refuse what the model would give a plausible but wrong mask for."""
    if (volume.space, plan.space) == ("array", "patient"):
        raise InputError(f"{volume.source} records no orientation, so left cannot be told from right")
    if volume.space != plan.space:
        raise NotApplicableError(f"the model is for {_SPACES[plan.space]}, not {_SPACES[volume.space]}")
    check_modality(volume.modality, plan)
    if len(volume.voxels) != plan.image_channels and volume.space != "picture":
        raise InputError(
            f"{volume.source} has {len(volume.voxels)} channel(s), but the model takes {plan.image_channels}"
        )
    check_channels(volume, plan)


def _check_width(volume: Volume, grid: ModelGrid, plan: Plan) -> None:
    """A model trained on crops has never seen the rest of the body, and finds its structures all over it."""
    width = np.sqrt(np.prod((box_shape(grid.box) * grid.order.spacing(volume.affine))[1:]))
    if plan.widest_mm and width > _MOST_TIMES_WIDER * plan.widest_mm:
        raise NotApplicableError(
            f"it is {width:.0f} mm across, but the model has seen only scans up to {plan.widest_mm:.0f} mm; "
            "crop it like those, or set any_size"
        )


def prepare(volume: Volume, plans: Sequence[Plan], any_size: bool) -> Prepared:
    """The volume as each member's network takes it, unless it is not for them."""
    for plan in plans:
        check_applicable(volume, plan)
    first = ModelGrid.of(volume, plans[0])
    grids = [first, *(ModelGrid.of(volume, plan, first.box) for plan in plans[1:])]
    for grid, plan in () if any_size else zip(grids, plans, strict=True):
        _check_width(volume, grid, plan)
    return Prepared(grids, [grid.image(volume, plan) for grid, plan in zip(grids, plans, strict=True)])


def probabilities(prepared: Prepared, members: Sequence[Member], flips: bool = False) -> Iterator[np.ndarray]:
    """(classes, y, x) for each slice of the first member's grid, averaged over members and test-time flips."""
    streams = []
    for member, image, grid in zip(members, prepared.images, prepared.grids, strict=True):
        axes = [AXES.index(name) for name in member.plan.flips if name != "z"] if flips else []
        views = [chosen for count in range(len(axes) + 1) for chosen in combinations(axes, count)]
        stream = _mean([_mirrored_slices(image, grid, member, view) for view in views])
        streams.append(_resampled(stream, image.shape[:3], prepared.grids[0].shape))
    return _mean(streams)


def predict(
    prepared: Prepared, members: Sequence[Member], flips: bool = False, maps: ProbabilityMaps | None = None
) -> Prediction:
    """Run the networks, and bring what they find to the scan's own grid."""
    slices, grid = probabilities(prepared, members, flips), prepared.grids[0]
    return restored(maps.keeping(slices, grid) if maps else slices, prepared.images[0], grid, members[0].plan)


def restored(slices: Iterable[np.ndarray], image: np.ndarray, grid: ModelGrid, plan: Plan) -> Prediction:
    """From (classes, y, x) probabilities for each slice of a prepared image, however they were made."""
    witness, layers = Witness(plan), plan.layer_channels
    likely = ([likely_classes(scores[channels]) for channels in layers] for scores in slices)
    classes = grid.restore(map(witness.see, made_ahead(likely, 2 * SLAB_SLICES)), len(layers))
    return Prediction(classes, witness.evidence(image, np.array(grid.spacing)))


def finish(prediction: Prediction, volume: Volume, plan: Plan, min_confidence: float | None = None) -> Mask:
    """Judge a prediction, clean it up, and give it the data set's own label values. Its class maps are used up.

    Unless `min_confidence` is 0, a scan is turned down if it is unlike the training scans or its confidence is below
    that limit, which by default follows from how well the model validated.
    """
    judgement = judge(prediction.evidence, plan)
    doubt = implausibility(volume, plan) or (judgement.doubt and f"it is unlike the training scans: {judgement.doubt}")
    least = judgement.acceptable if min_confidence is None else min_confidence
    if min_confidence != 0 and doubt:
        raise NotApplicableError(doubt)
    if judgement.overall is not None and judgement.overall < least:
        raise NotApplicableError(f"its mask would have a confidence of only {judgement.overall:.2f}, below {least:.2f}")
    layers = []
    for classes, values in zip(prediction.classes, plan.layer_values, strict=True):
        clean(classes, values, plan)
        present = {number: value for number, value in enumerate(values, 1) if judgement.by_value[value] is not None}
        layers.append(relabel(classes, present))
    mask = Mask(layers, volume.affine, plan.labels, header=volume.header, traits=plan.traits)

    def shown(confidence: float | None) -> float | None:
        # The calibration holds only for scans like the training scans.
        return confidence and (0.0 if doubt else round(confidence, 3))

    mask.confidence = 0.0 if doubt else shown(judgement.overall)
    mask.confidences = {plan.labels[value]: shown(confidence) for value, confidence in judgement.by_value.items()}
    return mask


def _mirrored_slices(image: np.ndarray, grid: ModelGrid, member: Member, axes: tuple[int, ...]) -> Iterator[np.ndarray]:
    # Axes 1 and 2 are y and x both in the image and in a slice of probabilities.
    slices = refined_slices(np.flip(image, axes), grid.spacing, member.plan, member.predict)
    return (np.flip(scores, axes) for scores in slices)


def _mean(streams: Sequence[Iterator[np.ndarray]]) -> Iterator[np.ndarray]:
    return streams[0] if len(streams) == 1 else (np.mean(group, axis=0) for group in zip(*streams, strict=True))


def _resampled(slices: Iterator[np.ndarray], old: Sequence[int], new: Sequence[int]) -> Iterator[np.ndarray]:
    if tuple(old) == tuple(new):
        return slices
    return (
        np.stack([resize(score, new[1:]) for score in blend(parts)])
        for parts in weighted_slices(slices, old[0], new[0])
    )
