"""Patches, and batches of them. A batch depends only on the seed and its number, so runs repeat and resume."""

import itertools
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose
from monai.utils import convert_to_tensor
from torch import Tensor

from slicewise.plan.plan import Plan
from slicewise.training.augmentation import Place, RandPatchd
from slicewise.training.cache import CachedCase
from slicewise.training.failures import blamed
from slicewise.training.overviews import overview_case
from slicewise.training.processes import Processes
from slicewise.training.settings import Settings
from slicewise_data.core.errors import UsageError
from slicewise_data.core.threads import map_with_progress

# A patch, or a batch of them: `image` (channels, H, W); `label` (layers, H, W), the class within each layer;
# `unknown` (outputs,), which marks the classes that may be present but undrawn; and `is_coarse`.
Item = dict[str, Tensor]

# Patches never run out, but a loader that shuffles needs a length.
_LENGTH = 2**20
_MOST_THREADS = 4
_MARKS = ("unknown", "is_coarse")
# Of the patches placed anywhere, and of those placed on a structure.
_COARSE_SHARES = (0.5, 0.2)
# After this many batches, a network begins to learn a handful of cases by heart.
HANDFUL, _BATCHES_TO_MEMORISE = 8, 500
# MONAI's random transforms keep their state in themselves, so threads take turns.
_TRANSFORMING = threading.Lock()


class Patches(torch.utils.data.Dataset):
    """The training cases as patches, each cut and then changed by `transform`, the config's `train#preprocessing`."""

    def __init__(
        self,
        cases: Sequence[CachedCase],
        plan: Plan,
        settings: Settings,
        processes: Processes,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self.plan, self.settings, self.processes = plan, settings, processes
        self.transform = transform if type(transform) is Compose else Compose(transform)
        steps = self.transform.transforms
        cuts_itself = bool(steps) and isinstance(steps[0], RandPatchd)
        self._cut = steps[0] if cuts_itself else RandPatchd()
        self._strong_cut, self._first_step = self._cut.stronger(), int(cuts_itself)
        defaults = Settings.model_construct()
        is_default = all(value == getattr(defaults, name, value) for name, value in vars(self._cut).items())
        self._strong_from = _BATCHES_TO_MEMORISE if is_default and len(cases) <= HANDFUL else math.inf
        self._overviews: dict[Path, CachedCase] = {}
        self.use(cases)

    def use(self, cases: Sequence[CachedCase]) -> None:
        """Cut the patches from these cases from now on. One that is listed twice is drawn twice as often."""
        plan, self.cases = self.plan, cases
        # By class: the cases that hold it, each with its rows in `points`.
        holders: dict[int, list[tuple[CachedCase, int, int]]] = defaultdict(list)
        for case in cases:
            found = np.unique(case.array("points")[:, 0], return_index=True, return_counts=True)
            for number, start, count in zip(*found, strict=True):
                holders[int(number)].append((case, start, count))
        if plan.locating:
            self._coarse_plan = plan.for_locating()
            new = [case for case in dict.fromkeys(cases) if case.folder not in self._overviews]
            overviews = map_with_progress(partial(overview_case, plan=plan), new, "Preparing overviews")
            self._overviews |= {case.folder: overview for case, overview in zip(new, overviews, strict=True)}
        # A body outline is in every patch anyway.
        outlines = {plan.class_of[value] for value, traits in plan.traits.items() if traits.type == "EXTERNAL"}
        drawn = holders.keys() - {0}
        self._holders, self._structures = holders, sorted(drawn - outlines) or sorted(drawn) or [0]

    def __len__(self) -> int:
        return _LENGTH

    def __getitem__(self, number: int) -> Item:
        return self._items(number, 1)[0]

    def batch(self, number: int, size: int) -> Item:
        """`size` patches, stacked, in which the structures take turns so that the batch holds as many as it can."""
        items = self._items(number, size)
        with blamed("train#preprocessing"):
            batch = {key: torch.stack([item[key] for item in items]) for key in ("label", *_MARKS)}
            channels_last = torch.stack([item["image"].permute(1, 2, 0) for item in items])
        return batch | {"image": channels_last.permute(0, 3, 1, 2)}

    def log_shares(self, batch_size: int) -> Tensor:
        """How common each class is in the patches, relative to the commonest of its layer."""
        classes = torch.cat([self.batch(number, batch_size)["label"] for number in range(8)])
        shares = []
        for layer, values in enumerate(self.plan.layer_values):
            counts = classes[:, layer].flatten().bincount(minlength=len(values) + 1)[: len(values) + 1]
            shares.append(counts / counts.max().clamp_min(1))
        return torch.cat(shares).clamp_min(1e-3).log()

    def _items(self, number: int, size: int) -> list[Item]:
        random = np.random.default_rng([self.settings.seed, self.processes.rank, number])
        turns = random.permutation(self._structures)
        on_structures = int(size * self.settings.foreground + random.random())
        items = []
        for row in range(size):
            holders = self._holders[turns[row % len(turns)] if row < on_structures else 0]
            case, start, count = holders[random.integers(len(holders))]
            plan = self.plan
            # What lies far from every structure matters mostly to the coarse pass.
            if self._overviews and random.random() < _COARSE_SHARES[row < on_structures]:
                case, plan = self._overviews[case.folder], self._coarse_plan
            point = case.array("points")[start + random.integers(count), 1:]
            unknown = np.zeros(self.plan.out_channels, bool)
            unknown[list(case.unknown)] = True
            place = Place(case, point, plan, random)
            marks = {"unknown": torch.from_numpy(unknown), "is_coarse": torch.tensor(plan is not self.plan)}
            cut = self._strong_cut if case.is_guessed or number >= self._strong_from else self._cut
            items.append(cut({"place": place} | marks))
        return self._transformed(items, random) if self.transform.transforms[self._first_step :] else items

    def _transformed(self, items: list[Item], random: np.random.Generator) -> list[Item]:
        changed: list[Item] = []
        with _TRANSFORMING, blamed("train#preprocessing"):
            self.transform.set_random_state(int(random.integers(2**32)))
            for item in items:
                result = self.transform(item, start=self._first_step)
                # A cropping transform gives a list of samples.
                changed += map(_plain, result if isinstance(result, list) else [result])
        return changed


def _plain(item: dict[str, Any]) -> Item:
    """Without MONAI's metadata, which would slow every operation of the network."""
    plain = {key: convert_to_tensor(item[key], track_meta=False) for key in ("image", "label", *_MARKS)}
    image, label = plain["image"], plain["label"]
    if label.is_floating_point() and not torch.equal(label, label.round()):
        raise UsageError("train#preprocessing blends the label's classes; give the label the mode 'nearest'")
    if image.shape[1:] != label.shape[1:]:
        raise UsageError("train#preprocessing gives the image and the label different sizes; list both in its keys")
    return plain | {"image": image.float(), "label": label.to(torch.uint8)}


@dataclass
class PatchLoader:
    """Endless batches. `num_workers` threads cut them ahead; by default there are threads only beside a GPU.

    Worker processes would run a script that has no main guard again, and on a CPU the network needs all the cores.
    """

    dataset: Patches
    batch_size: int
    num_workers: int | None = None

    def __iter__(self) -> Iterator[Item]:
        return self.starting_at(0)

    def starting_at(self, first: int) -> Iterator[Item]:
        """The batches from number `first` on."""
        processes, threads = self.dataset.processes, self.num_workers
        if threads is None and processes.device.type != "cpu":
            threads = min(_MOST_THREADS, (os.process_cpu_count() or 1) // processes.count)
        cut, numbers = partial(self.dataset.batch, size=self.batch_size), itertools.count(first)
        if not threads:
            yield from map(cut, numbers)
            return
        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(cut, numbers, buffersize=2 * threads)


def endless(loader: Any, first: int) -> Iterator[Item]:
    """The batches of any loader. Only ours can start at number `first`; the others start anew."""
    if isinstance(loader, PatchLoader):
        yield from loader.starting_at(first)
    while True:
        yield from loader
