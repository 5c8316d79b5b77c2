"""The training cases at the scale at which a model locates its structures, and how well it does."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from filelock import FileLock

from slicewise.inference.locating import Located
from slicewise.inference.sliding import Predictor
from slicewise.plan.plan import Plan
from slicewise.training.cache import CachedCase
from slicewise.transforms.grid import resampled_classes
from slicewise.transforms.overview import overview_of
from slicewise.transforms.slicing import cut_tiles
from slicewise_data.core.files import atomic_path, digest

# A coarse voxel belongs to a structure that fills a fifth of it, so that thin ones stay whole and can be learnt.
_BACKGROUND = 0.25
# The share of a structure that the coarse pass may cost, and how many of the points that it hides are tried.
_MOST_HIDDEN, _POINTS_TRIED = 0.06, 12
# A few cases are quick to try, but one odd scan among them must not cost a model its coarse pass.
_CASES_AT_ONCE, _MOST_CASES = 6, 18

# A structure in one case: the image, the points that the coarse pass hides, and their share of all.
type _Hidden = tuple[np.ndarray, np.ndarray, float]


def overview_case(case: CachedCase, plan: Plan) -> CachedCase:
    """The case's coarse twin, which is kept in its folder."""
    folder = case.folder / digest(plan.locating, plan.spacing, plan.patch_size)
    if not (folder / "points.npy").exists():
        folder.mkdir(exist_ok=True)
        with FileLock(folder / ".lock"):
            if not (folder / "points.npy").exists():
                for name, array in _arrays(case, plan).items():
                    with atomic_path(folder / f"{name}.npy") as partial:
                        np.save(partial, array)
    return replace(case, folder=folder)


def locates_well(cases: Sequence[CachedCase], plan: Plan, predict: Predictor) -> bool:
    """Whether the coarse pass hides next to nothing, of any structure in these cases, that the fine pass would find."""
    hidden: dict[int, list[_Hidden]] = defaultdict(list)
    for group in itertools.batched(cases[:_MOST_CASES], _CASES_AT_ONCE, strict=False):
        for case in group:
            image, points = case.array("image"), case.array("points")
            located = Located(image, case.array("spacing").tolist(), plan, predict)
            for channel in set(points[:, 0].tolist()) & set(plan.class_of.values()):
                own = points[points[:, 0] == channel, 1:]
                is_hidden = ~located.keeps(channel, own)
                hidden[channel].append((image, own[is_hidden], is_hidden.mean()))
        if _hides_little(hidden, plan, predict):
            return True
    return False


def _hides_little(hidden: Mapping[int, Sequence[_Hidden]], plan: Plan, predict: Predictor) -> bool:
    for channel, rows in hidden.items():
        # Asking the fine pass takes time, and can only lower the loss.
        if np.mean([share for *_, share in rows]) <= _MOST_HIDDEN:
            continue
        losses = [
            share and share * np.mean(_scores_at(points[:_POINTS_TRIED], image, plan, predict)[:, channel] > 0.5)
            for image, points, share in rows
        ]
        if np.mean(losses) > _MOST_HIDDEN:
            return False
    return True


def _scores_at(points: np.ndarray, image: np.ndarray, plan: Plan, predict: Predictor) -> np.ndarray:
    """The fine pass's probabilities at each (z, y, x) point, from a tile around it."""
    middle = np.array(plan.patch_size) // 2
    tiles = [cut_tiles(image, range(z, z + 1), (np.array(place) - middle).tolist(), plan) for z, *place in points]
    return predict(np.concatenate(tiles))[:, :, middle[0], middle[1]]


def _arrays(case: CachedCase, plan: Plan) -> dict[str, np.ndarray]:
    drawn, points = case.array("classes"), case.array("points").copy()
    image = overview_of(case.array("image"), case.array("spacing"), plan)
    layers = [resampled_classes(layer, image.shape[:3], _BACKGROUND) for layer in np.moveaxis(drawn, -1, 0)]
    points[:, 1:] = (points[:, 1:] + 0.5) * np.divide(image.shape[:3], drawn.shape[:3])
    return {"image": image, "classes": np.stack(layers, axis=-1), "points": points}
