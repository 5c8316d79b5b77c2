"""`slicewise crossvalidate`: a model for each fold of patients, and every case scored by the one that never saw it."""

import logging
import math
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slicewise import __version__
from slicewise.commands.train import trainer_for
from slicewise.evaluation import scoring
from slicewise.evaluation.predictions import ModelPredictions, Prediction
from slicewise.inference.model import load
from slicewise.plan.plan import Plan
from slicewise.reports.results import Table
from slicewise.store.bundle import Bundle
from slicewise.store.seen import Seen
from slicewise.training.job import TrainingJob
from slicewise.training.publish import check_destination, work_folder
from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.files import digest, read_json, stamp, write_csv, write_json
from slicewise_data.core.structures import Traits
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case
from slicewise_data.datasets.splits import split
from slicewise_data.datasets.survey import Survey, survey

_log = logging.getLogger(__name__)
DEFAULT_MINUTES = 50.0
# The time kept for scoring, until the first fold has shown how long that takes.
_SCORING_SHARE = 0.12
# Scoring a case takes about this many times as long as segmenting it.
_SCORING_COST = 2.0
_CLOSING_SECONDS = 8


class CrossValidation(scoring.Evaluation):
    """The pooled scores, a row for each structure, with each case's own in `scores`.

    `folds` says who is in which fold, and `models` lists the folds' bundles, which `slicewise.load` takes together.
    """

    def __init__(self, pooled: scoring.Evaluation, folds: Table, models: Sequence[Path]) -> None:
        super().__init__(pooled.cases, pooled.summary, pooled.notes)
        self.folds, self.models = folds, list(models)


def crossvalidate(
    template: str | Path,
    dataset_dir: str | Path,
    output_dir: str | Path,
    *,
    minutes: float | None = None,
    overwrite: bool = False,
    began: float | None = None,
    **options: Any,
) -> CrossValidation:
    """Train `folds` models within `minutes` in all, and write the pooled scores. The keywords are those of `train`."""
    began, output = began or time.monotonic(), Path(output_dir)
    if minutes is None and not options.keys() & {"steps", "epochs"}:
        minutes = DEFAULT_MINUTES
    if options.get("fold") is not None:
        raise UsageError("crossvalidate trains every fold, so leave out fold; slicewise train takes it")
    settings = {"cache_dir": output / "cache.work", **options, "fold": None}
    whole = trainer_for(template, dataset_dir, output, minutes=minutes, **settings).job(began)
    surveyed = survey(whole.dataset, whole.settings.structures)
    surveyed.raise_problems()
    folds = _folds(whole)
    models = [output / f"fold_{number}" for number in range(len(folds))]
    progress = _Progress(whole, output)
    finished = [] if overwrite else progress.finished()
    for model in models[len(finished) :]:
        check_destination(model, overwrite)
    rows = [
        {"case": case.name, "patient": case.patient, "fold": number}
        for number, cases in enumerate(folds)
        for case in cases
    ]
    write_csv(output / "folds.csv", ("case", "patient", "fold"), rows)

    predictions = _HeldOutPredictions(models, folds, whole.device)
    deadline = began + 60 * (minutes or 0) - _CLOSING_SECONDS
    reserve = _SCORING_SHARE * (deadline - began)
    for number in range(len(finished), len(folds)):
        share = None if minutes is None else (deadline - reserve - time.monotonic()) / 60 / (len(folds) - number)
        if share is not None and share <= 0:
            raise InputError(f"{minutes:g} minutes are too few for {len(folds)} folds; allow more")
        _log.info("\nFold %d of 0 to %d", number, len(folds) - 1)
        _job_without(folds[number], whole, surveyed, models, number, share, overwrite).run()
        progress.record(finished := [*finished, models[number].name])
        if number == 0 and minutes is not None:
            reserve = predictions.seconds_for_all()

    _log.info("")
    pooled_cases = replace(whole.dataset, cases=[case for cases in folds for case in cases], test_cases=[], notes=[])
    notice = f"Cross-validation in {len(folds)} folds by patient: each case is scored by the model that never saw it."
    pooled = scoring.evaluate(predictions, pooled_cases, output, notice=notice)
    progress.record([])
    pooled.raise_failures()
    together = shlex.join(map(str, models))
    _log.info("The folds work as an ensemble: slicewise segment %s INPUT --output_dir OUTPUT", together)
    return CrossValidation(pooled, Table(rows), models)


def _folds(whole: TrainingJob) -> list[list[Case]]:
    """The same folds as those of `slicewise train --fold`."""
    cases, settings = whole.dataset.cases, whole.settings
    patients = len({case.patient for case in cases})
    if settings.folds > patients or patients - math.ceil(patients / settings.folds) < 2:
        raise UsageError(
            f"{patients} labelled patient(s) are too few for {settings.folds} folds: "
            "each fold needs one to score and two others to train on"
        )
    return [split(cases, settings.split_seed, number, settings.folds)[1] for number in range(settings.folds)]


def _job_without(
    fold: Sequence[Case],
    whole: TrainingJob,
    surveyed: Survey,
    models: Sequence[Path],
    number: int,
    minutes: float | None,
    overwrite: bool,
) -> TrainingJob:
    """The fold's cases choose neither weights nor clean-up: the job validates on some of the others."""
    others = [case for case in whole.dataset.cases if case not in fold]
    # The members of an ensemble must slice alike.
    shared = {"acquired_slices": Bundle(models[0]).plan().acquired_slices} if number else {}
    return replace(
        whole,
        dataset=replace(whole.dataset, cases=others, validation_names=[]),
        surveyed=surveyed,
        output=models[number],
        plan_overrides=shared | whole.plan_overrides,
        minutes=minutes,
        overwrite=overwrite,
        began=time.monotonic(),
    )


class _Progress:
    """Lets the same command carry on after a kill, with the folds that were finished."""

    def __init__(self, whole: TrainingJob, output: Path) -> None:
        self._path, self._output = work_folder(output / "folds") / "finished.json", output
        files = [(case.name, case.patient, stamp(case.files)) for case in whole.dataset.cases]
        chosen = whole.settings.model_dump(), whole.definition, whole.plan_overrides, whole.slots.identity()
        self._identity = digest(__version__, files, *chosen, whole.minutes)

    def finished(self) -> list[str]:
        names = read_json(self._path).get(self._identity, []) if self._path.is_file() else []
        return names if all(Bundle(self._output / name).is_trained for name in names) else []

    def record(self, finished: Sequence[str]) -> None:
        write_json(self._path, {self._identity: finished})


class _HeldOutPredictions(ModelPredictions):
    """Each case's mask by its own fold's model. One model is in memory at a time."""

    def __init__(self, models: Sequence[Path], folds: Sequence[Sequence[Case]], device: str) -> None:
        self.subject = f"{len(folds)} folds"
        self._models, self._folds, self._device = models, folds, device
        self._model_of = {case.name: model for model, cases in zip(models, folds, strict=True) for case in cases}
        self._loaded: Path | None = None

    def seconds_for_all(self) -> float:
        """How long scoring will take, from a trial with the first fold."""
        began = time.monotonic()
        self._load(self._models[0])
        loaded = time.monotonic()
        self.model.segment(self._folds[0][0].read(None)[0])
        per_case = _SCORING_COST * (time.monotonic() - loaded)
        return (loaded - began) * (len(self._models) - 1) + per_case * len(self._model_of)

    @property
    def plan(self) -> Plan:
        """The folds agree in their structures."""
        return Bundle(self._models[0]).plan()

    def of(self, case: Case, image: Volume, labels: Mapping[int, str], traits: Mapping[int, Traits]) -> Prediction:
        """Segment the image with the model that was trained without it."""
        self._load(self._model_of[case.name])
        return super().of(case, image, labels, traits)

    def _load(self, path: Path) -> None:
        if path != self._loaded:
            # The bundle was written a moment ago from a template that the user trusts.
            self.model, self._loaded = load(path, self._device, min_confidence=0, trust_config=True), path
            self.seen = Seen.of_bundles(self.model.bundles)
