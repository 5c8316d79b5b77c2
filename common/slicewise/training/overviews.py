"""The training cases at the scale at which a model locates its structures, and how well it does."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from filelock import FileLock

from slicewise.inference.locating import Located
from slicewise.inference.sliding import Predictor
from slicewise.plan.plan import Plan
from slicewise.training.cache import CachedCase
from slicewise.transforms.grid import resampled_classes
from slicewise.transforms.overview import overview_of
from slicewise_data.core.files import atomic_path, digest

# A coarse voxel belongs to a structure that fills a fifth of it, so that thin ones stay whole and can be learnt.
_BACKGROUND = 0.25
_LEAST_SHARE_KEPT = 0.8


def overview_case(case: CachedCase, plan: Plan) -> CachedCase:
    """The case's coarse twin, which is kept in its folder."""
    folder = case.folder / digest(plan.locating, plan.spacing)
    if not (folder / "points.npy").exists():
        folder.mkdir(exist_ok=True)
        with FileLock(folder / ".lock"):
            if not (folder / "points.npy").exists():
                for name, array in _arrays(case, plan).items():
                    with atomic_path(folder / f"{name}.npy") as partial:
                        np.save(partial, array)
    return replace(case, folder=folder)


def locates_well(cases: Sequence[CachedCase], plan: Plan, predict: Predictor) -> bool:
    """Whether the coarse pass has been learnt well enough to cut no structure short in a typical one of these cases."""
    kept = defaultdict(list)
    for case in cases:
        located, points = (
            Located(case.array("image"), case.array("spacing").tolist(), plan, predict),
            case.array("points"),
        )
        for channel in set(points[:, 0].tolist()) & set(plan.class_of.values()):
            kept[channel].append(located.share_kept(channel, points[points[:, 0] == channel, 1:]))
    return all(np.median(shares) >= _LEAST_SHARE_KEPT for shares in kept.values())


def _arrays(case: CachedCase, plan: Plan) -> dict[str, np.ndarray]:
    drawn, points = case.array("classes"), case.array("points").copy()
    image = overview_of(case.array("image"), case.array("spacing"), plan)
    layers = [resampled_classes(layer, image.shape[:3], _BACKGROUND) for layer in np.moveaxis(drawn, -1, 0)]
    points[:, 1:] = (points[:, 1:] + 0.5) * np.divide(image.shape[:3], drawn.shape[:3])
    return {"image": image, "classes": np.stack(layers, axis=-1), "points": points}
