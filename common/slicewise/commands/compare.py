"""`slicewise compare`: every template and a U-Net on one split and budget, and which of them to use."""

import io
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from slicewise.commands.train import configured_trainer
from slicewise.inference.model import Model, load
from slicewise.inference.segmenter import Member
from slicewise.metrics.pairs import pair_of
from slicewise.metrics.scores import bootstrap, dice
from slicewise.networks import build_network
from slicewise.reports.pages import render
from slicewise.store.bundle import Bundle
from slicewise.training.job import TrainingJob
from slicewise.training.publish import check_destination
from slicewise_data.core.errors import InputError, SlicewiseError, describe
from slicewise_data.core.files import atomic_path, write_csv, write_text
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets.splits import split
from slicewise_data.datasets.survey import read_as, survey

_log = logging.getLogger(__name__)
BASELINE = "baseline_unet"
# Networks this close to the best Dice count as equal, and the quickest of them is advised.
_AS_GOOD = 0.005
# Below this a network has learnt nothing of use, and below the next it is not to be relied on.
_USELESS_DICE, _POOR_DICE = 0.2, 0.5
# The rest of the time converts the networks and scores them.
_TRAINING_SHARE = 0.75
_CLOSING_SECONDS = 10
_COLUMNS = (
    "network",
    "dice",
    "dice_low",
    "dice_high",
    "parameters",
    "gflops_per_volume",
    "seconds_per_volume",
    "advised",
    "error",
)
_COSTS = {
    "parameters": "Parameters",
    "gflops_per_volume": "GFLOPs per volume",
    "seconds_per_volume": "Seconds per volume",
}


def compare(
    dataset_dir: Path,
    output: Path,
    minutes: float,
    device: str,
    overwrite: bool,
    settings: Mapping[str, Any],
    began: float,
) -> None:
    """`minutes` bounds the whole comparison; each network gets the same share."""
    jobs = {
        name: _job(name, dataset_dir, output, device, overwrite, settings) for name in (*Bundle.templates(), BASELINE)
    }
    for job in jobs.values():
        check_destination(job.output, overwrite)
    dataset, chosen = jobs[BASELINE].dataset, jobs[BASELINE].settings
    surveyed = survey(dataset, chosen.structures)
    surveyed.raise_problems()
    pictures = next(iter(surveyed.prints.values())).space == "picture"
    _, validation = split(dataset.cases, chosen.split_seed, chosen.fold, chosen.folds, pictures)
    deadline = began + 60 * minutes
    share = _TRAINING_SHARE * (deadline - time.monotonic()) / 60 / len(jobs)
    entrants, rows = [], list[dict[str, Any]]()
    for name, job in jobs.items():
        _log.info("\n%s, for %.1f minutes", name, share)
        try:
            replace(job, minutes=share, began=time.monotonic(), surveyed=surveyed).run()
            entrants.append(_Entrant(name, load(job.output, job.device)))
        except SlicewiseError as error:
            _log.warning("%s failed: %s", name, error)
            rows.append({"network": name, "error": describe(error)})
    if not entrants:
        raise InputError(f"no network could be trained: {rows[0]['error']}")
    scored, slowest = 0, 0.0
    # Case by case, so that all networks have been scored on the same ones when time runs out.
    while scored < len(validation) and (not scored or time.monotonic() + slowest + _CLOSING_SECONDS < deadline):
        start, case = time.monotonic(), validation[scored]
        volume, truth = read_as(case, surveyed.labels, surveyed.traits)
        undrawn = surveyed.uncontoured.get(case.name, ()) if chosen.missing == "unknown" else ()
        for entrant in entrants:
            entrant.score(volume, truth, surveyed.labels.keys() - undrawn)
        scored, slowest = scored + 1, max(slowest, time.monotonic() - start)
    rows += (trained := [entrant.row() for entrant in entrants])
    advised, advice = advise(trained)
    for row in trained:
        row["advised"] = "yes" if row["network"] == advised else ""
    rows.sort(key=lambda row: -row.get("dice", -1))
    write_csv(output / "comparison.csv", _COLUMNS, rows)
    with atomic_path(output / "comparison.png") as partial:
        partial.write_bytes(plot := _plot(trained))
    page = render("comparison.html", rows=rows, advice=advice, minutes=round(share, 1), cases=scored, plot=plot)
    write_text(output / "report.html", page)
    _log.info("\n%-14s %6s %12s %8s %8s", "network", "Dice", "parameters", "GFLOPs", "seconds")
    for row in (row for row in rows if not row["error"]):
        _log.info("%(network)-14s %(dice)6.3f %(parameters)12d %(gflops_per_volume)8.1f %(seconds_per_volume)8.2f", row)
    where = f" It is in {output / advised}." if advised else ""
    _log.info("%s%s See %s", advice, where, output / "report.html")
    if len(trained) < len(rows):
        raise InputError(f"{len(rows) - len(trained)} network(s) could not be trained; see {output / 'comparison.csv'}")


def advise(rows: Sequence[Mapping[str, Any]]) -> tuple[str | None, str]:
    """The network to use, if any is of use, and a sentence that says why."""
    best = max(row["dice"] for row in rows)
    as_good = [row for row in rows if row["dice"] >= max(best - _AS_GOOD, _USELESS_DICE)]
    if not as_good:
        return None, (
            f"No network is advised: the best Dice is only {best:.3f}. "
            "Allow more minutes, and look over the labels with slicewise check."
        )
    row = min(as_good, key=lambda row: row["seconds_per_volume"])
    advice = f"Use {row['network']}: Dice {row['dice']:.3f}, and the quickest within {_AS_GOOD} of the best."
    if row["dice"] < _POOR_DICE:
        advice += " Do not rely on it yet: train it for longer or on more cases."
    return row["network"], advice


def _job(
    name: str, dataset_dir: Path, output: Path, device: str, overwrite: bool, settings: Mapping[str, Any]
) -> TrainingJob:
    # The baseline, which also starts from random weights, borrows S-MLP's settings.
    trainer = configured_trainer("s_mlp" if name == BASELINE else name, dataset_dir, output / name, device=device)
    trainer.overwrite, trainer.settings = overwrite, {"cache_dir": output / "cache.work", **settings}
    if name == BASELINE:
        trainer.network = trainer.network | {"_target_": "slicewise.networks.BaselineUNet"}
        trainer.recipes = {"default": {"settings": trainer.recipes["default"]["settings"]}}
    job = trainer.job()
    if name == BASELINE:
        job.choices["recipes"] = trainer.recipes
    return job


class _Entrant:
    """A trained network, and what it has scored and cost so far."""

    def __init__(self, name: str, model: Model) -> None:
        self.name, self.model, self.predict = name, model, model.members[0].predict
        self.dice: list[float] = []
        self.volumes, self.tiles, self.seconds = 0, 0, 0.0
        # A scan that it would turn down must count against it.
        model.min_confidence = 0
        model.members = [Member(model.plan, self._counting)]

    def score(self, volume: Volume, truth: Structures, values: Collection[int]) -> None:
        """Segment a case, and add its time and its mean Dice over these labels."""
        began = time.perf_counter()
        mask = self.model.segment(volume)
        self.volumes, self.seconds = self.volumes + 1, self.seconds + time.perf_counter() - began
        own_values, scores = {value: value for value in values}, []
        for value in values:
            box, drawn, found = pair_of(truth, mask, value, own_values, is_flat=len(mask.layers) == 1)
            score = dice(drawn, found if truth.ignored is None else found & ~truth.ignored[box])
            if score is not None:
                scores.append(score)
        self.dice += [float(np.mean(scores))] if scores else []

    def row(self) -> dict[str, Any]:
        """Its row of comparison.csv."""
        plan = self.model.plan
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            network = build_network(self.model.bundles[0].network_definition()).eval()
            network(torch.zeros(1, plan.in_channels, *plan.patch_size))
        figures = dict(zip(("dice", "dice_low", "dice_high"), bootstrap(self.dice or [0.0]), strict=True))
        figures["gflops_per_volume"] = counter.get_total_flops() * self.tiles / self.volumes / 1e9
        figures["seconds_per_volume"] = self.seconds / self.volumes
        parameters = sum(parameter.numel() for parameter in network.parameters())
        rounded = {key: round(value, 4) for key, value in figures.items()}
        return {"network": self.name, "error": "", "parameters": parameters, **rounded}

    def _counting(self, tiles: np.ndarray) -> np.ndarray:
        self.tiles += len(tiles)
        return self.predict(tiles)


def _plot(rows: Sequence[Mapping[str, Any]]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(_COSTS), sharey=True)
    for panel, (cost, title) in zip(panels, _COSTS.items(), strict=True):
        for row in rows:
            spread = [[max(row["dice"] - row["dice_low"], 0)], [max(row["dice_high"] - row["dice"], 0)]]
            panel.errorbar(row[cost], row["dice"], spread, fmt="o", capsize=3, label=row["network"])
        panel.set(xscale="log", xlabel=title)
        panel.tick_params(axis="x", which="minor", labelbottom=False)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Validation Dice")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(rows), frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()
