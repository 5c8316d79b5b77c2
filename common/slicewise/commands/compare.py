"""`slicewise compare`: every template and a U-Net on one split and budget, and which of them to use."""

import io
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slicewise.commands.entrants import Entrant, Judges
from slicewise.commands.train import configured_trainer
from slicewise.reports.pages import render
from slicewise.store.bundle import Bundle
from slicewise.training.job import TrainingJob
from slicewise.training.publish import check_destination
from slicewise_data.core.errors import InputError, SlicewiseError, describe
from slicewise_data.core.files import atomic_path, write_csv, write_text
from slicewise_data.datasets.survey import survey

_log = logging.getLogger(__name__)
BASELINE = "baseline_unet"
# Networks this close to the best Dice count as equal, and the quickest of them is advised.
_AS_GOOD = 0.005
# Below this a network has learnt nothing of use, and below the next it is not to be relied on.
_USELESS_DICE, _POOR_DICE = 0.2, 0.5
# The rest of the time converts the networks and scores them.
_TRAINING_SHARE = 0.75
_CLOSING_SECONDS, _SECONDS_TO_LOAD = 10, 2
# Other cases may be larger than the one that was timed.
_SAFETY = 1.5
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
    validation = jobs[BASELINE].split(surveyed)[1]
    judges = Judges(validation, surveyed, chosen.missing == "unknown", output / "cache.work")
    shortened = {case.name: case for case in judges.cases}
    dataset = replace(dataset, cases=[shortened.get(case.name, case) for case in dataset.cases])
    jobs = {
        name: replace(job, dataset=dataset, surveyed=surveyed, held_out=list(shortened)) for name, job in jobs.items()
    }
    deadline = began + 60 * minutes - _CLOSING_SECONDS
    share = _TRAINING_SHARE * (deadline - time.monotonic()) / len(jobs)
    entrants, rows, overheads = [], list[dict[str, Any]](), list[float]()
    for place, (name, job) in enumerate(jobs.items()):
        start = time.monotonic()
        # Where converting and scoring take longer than was allowed for, the later networks train for less.
        seconds = min(share, (deadline - start) / (len(jobs) - place) - float(np.mean(overheads or [0])))
        try:
            if seconds <= 0:
                raise InputError(f"no time was left of the {minutes:g} minutes; allow more")
            _log.info("\n%s, for %.1f minutes", name, seconds / 60)
            replace(job, minutes=seconds / 60, began=start).run()
            trained_until = min(time.monotonic(), start + seconds)
            entrant = Entrant(name, job.output, job.device, seconds / 60)
            entrant.score(judges, range(1))
            entrants.append(entrant)
            overheads.append(time.monotonic() - trained_until)
        except SlicewiseError as error:
            _log.warning("%s failed: %s", name, error)
            rows.append({"network": name, "error": describe(error)})
    if not entrants:
        raise InputError(f"no network could be trained: {rows[0]['error']}")
    # All networks are scored on the same cases: as many as there is time for.
    per_case = _SAFETY * sum(entrant.slowest for entrant in entrants)
    spare = deadline - time.monotonic() - _SECONDS_TO_LOAD * len(entrants)
    scored = min(1 + max(int(spare / per_case), 0), len(validation))
    for entrant in entrants if scored > 1 else ():
        entrant.score(judges, range(1, scored))
    rows += (trained := [entrant.row() for entrant in entrants])
    advised, advice = advise(trained, judges.measure)
    for row in trained:
        row["advised"] = "yes" if row["network"] == advised else ""
    rows.sort(key=lambda row: -row.get("dice", -1))
    renamed = {
        column: column.replace("dice", "dice" if judges.measure == "Dice" else "agreement") for column in _COLUMNS
    }
    table = [{renamed[column]: value for column, value in row.items()} for row in rows]
    write_csv(output / "comparison.csv", list(renamed.values()), table)
    with atomic_path(output / "comparison.png") as partial:
        partial.write_bytes(plot := _plot(trained, judges.measure))
    shortest = round(min(entrant.minutes for entrant in entrants), 1)
    page = render(
        "comparison.html", rows=rows, advice=advice, minutes=shortest, cases=scored, plot=plot, measure=judges.measure
    )
    write_text(output / "report.html", page)
    _log.info(
        "\n%-14s %6s %12s %8s %8s",
        "network",
        "Dice" if judges.measure == "Dice" else "agrees",
        "parameters",
        "GFLOPs",
        "seconds",
    )
    for row in (row for row in rows if not row["error"]):
        _log.info("%(network)-14s %(dice)6.3f %(parameters)12d %(gflops_per_volume)8.1f %(seconds_per_volume)8.2f", row)
    where = f" It is in {output / advised}." if advised else ""
    _log.info("%s%s See %s", advice, where, output / "report.html")
    if len(trained) < len(rows):
        raise InputError(f"{len(rows) - len(trained)} network(s) could not be trained; see {output / 'comparison.csv'}")


def advise(rows: Sequence[Mapping[str, Any]], measure: str = "Dice") -> tuple[str | None, str]:
    """The network to use, if any is of use, and a sentence that says why."""
    best = max(row["dice"] for row in rows)
    as_good = [row for row in rows if row["dice"] >= max(best - _AS_GOOD, _USELESS_DICE)]
    if not as_good:
        return None, (
            f"No network is advised: the best {measure} is only {best:.3f}. "
            "Allow more minutes, and look over the labels with slicewise check."
        )
    row = min(as_good, key=lambda row: row["seconds_per_volume"])
    advice = f"Use {row['network']}: {measure} {row['dice']:.3f}, and the quickest within {_AS_GOOD} of the best."
    if row["dice"] < _POOR_DICE:
        advice += " Do not rely on it yet: train it for longer or on more cases."
    if measure != "Dice":
        advice += " The labels are partial, so the scores tell only how well the masks agree with what was drawn."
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


def _plot(rows: Sequence[Mapping[str, Any]], measure: str) -> bytes:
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
    panels[0].set_ylabel(f"Validation {measure}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(rows), frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()
