"""Scoring the networks of `slicewise compare`, one in memory at a time, by the path that `segment` takes."""

import gc
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from slicewise.inference.model import load
from slicewise.inference.segmenter import Member
from slicewise.metrics.pairs import pair_of
from slicewise.metrics.scores import bootstrap, dice
from slicewise.networks import build_network
from slicewise.store.bundle import Bundle
from slicewise.system.allocator import release_freed_memory
from slicewise.training import slabs
from slicewise_data.core.drawing import drawing_of
from slicewise_data.core.structures import Structures
from slicewise_data.datasets import Case
from slicewise_data.datasets.case import listed
from slicewise_data.datasets.survey import Survey, read_as

_log = logging.getLogger(__name__)


class Judges:
    """The validation cases. A very long one is cut to a slab, which is kept in `folder`."""

    def __init__(self, cases: Sequence[Case], surveyed: Survey, allows_unknown: bool, folder: Path) -> None:
        self.surveyed, self._allows_unknown = surveyed, allows_unknown
        prints = [surveyed.prints[case.name] for case in cases]
        self.measure = "Dice" if all(print_.coverage == "whole" for print_ in prints) else "agreement"
        # How many times larger than what is scored each scan is.
        self.scales = [max(math.prod(print_.shape) / slabs.MOST_VOXELS, 1) for print_ in prints]
        long = [case for case, scale in zip(cases, self.scales, strict=True) if scale > 1]
        if long:
            names = listed([case.name for case in long])
            _log.info("To save time, the networks are scored on a slab of %s, around the labels.", names)
        self.cases = [slabs.slab_of(case, surveyed, folder) if case in long else case for case in cases]

    def score(self, case: Case, truth: Structures, mask: Structures) -> float | None:
        """The mean over the structures that are drawn in the case."""
        undrawn = self.surveyed.uncontoured.get(case.name, ()) if self._allows_unknown else ()
        values = {value: value for value in self.surveyed.labels.keys() - undrawn}
        drawing, scores = drawing_of(truth, self._allows_unknown), []
        for value in values:
            box, drawn, found = pair_of(truth, mask, value, values, is_flat=len(mask.layers) == 1)
            unknown = drawing.unknown(truth, value)
            if (score := dice(drawn, found if unknown is None else found & ~unknown[box])) is not None:
                scores.append(score)
        return float(np.mean(scores)) if scores else None


class Entrant:
    """A network that was trained for `minutes`, and what it has scored and cost so far."""

    def __init__(self, name: str, folder: Path, device: str, minutes: float) -> None:
        self.name, self.bundle, self.device, self.minutes = name, Bundle(folder), device, minutes
        self.dice: list[float] = []
        self.volumes, self.tiles, self.seconds = 0, 0.0, 0.0
        # The most seconds that a case has taken, with reading and scoring.
        self.slowest = 0.0

    def score(self, judges: Judges, numbers: range) -> None:
        """Segment these cases, and add their times and scores."""
        _tidy_memory()
        self._segment(judges, numbers)
        _tidy_memory()

    def row(self) -> dict[str, Any]:
        """Its row of comparison.csv."""
        plan = self.bundle.plan()
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            network = build_network(self.bundle.network_definition()).eval()
            network(torch.zeros(1, plan.in_channels, *plan.patch_size))
        figures = dict(zip(("dice", "dice_low", "dice_high"), bootstrap(self.dice or [0.0]), strict=True))
        figures["gflops_per_volume"] = counter.get_total_flops() * self.tiles / self.volumes / 1e9
        figures["seconds_per_volume"] = self.seconds / self.volumes
        parameters = sum(parameter.numel() for parameter in network.parameters())
        rounded = {key: round(value, 4) for key, value in figures.items()}
        return {"network": self.name, "error": "", "parameters": parameters, **rounded}

    def _segment(self, judges: Judges, numbers: range) -> None:
        # A scan that it would turn down must count against it.
        model = load(self.bundle.root, self.device, min_confidence=0)
        predict, counts = model.members[0].predict, list[int]()

        def counting(tiles: np.ndarray) -> np.ndarray:
            counts.append(len(tiles))
            return predict(tiles)

        model.members = [Member(model.plan, counting)]
        for number in numbers:
            began, case, scale = time.perf_counter(), judges.cases[number], judges.scales[number]
            volume, truth = read_as(case, judges.surveyed.labels, judges.surveyed.traits)
            counts.clear()
            read = time.perf_counter()
            mask = model.segment(volume)
            self.seconds += scale * (time.perf_counter() - read)
            self.volumes, self.tiles = self.volumes + 1, self.tiles + scale * sum(counts)
            if (score := judges.score(case, truth, mask)) is not None:
                self.dice.append(score)
            self.slowest = max(self.slowest, time.perf_counter() - began)


def _tidy_memory() -> None:
    """A trainer and a converted network hold cycles, and would otherwise pile up from one network to the next."""
    gc.collect()
    release_freed_memory()
