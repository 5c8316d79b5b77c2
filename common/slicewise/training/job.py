"""One training run from start to finish: check, plan, prepare, fit, validate, write the bundle."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slicewise import __version__
from slicewise.inference.sliding import count_tiles
from slicewise.inference.torch_runtime import choose_device
from slicewise.networks import build_network
from slicewise.networks.base import SliceNetwork
from slicewise.networks.imagenet import initialise_from_imagenet
from slicewise.plan.overrides import check_plan_overrides
from slicewise.plan.plan import Plan
from slicewise.plan.rules import Budget, Planner
from slicewise.store.bundle import Bundle
from slicewise.training import finetune, verdict
from slicewise.training.cache import CachedCase, cache_cases
from slicewise.training.calibration import calibrated, with_experience
from slicewise.training.engine import SliceTrainer
from slicewise.training.monitor import Monitor
from slicewise.training.processes import Processes, joined
from slicewise.training.publish import TrainedModel, check_destination, publish, work_folder
from slicewise.training.resume import Checkpoints
from slicewise.training.sampling import PatchBatches
from slicewise.training.selection import WeightSelection
from slicewise.training.settings import Settings
from slicewise.training.validation import Validator
from slicewise_data.core.errors import InputError, SlicewiseError, UsageError
from slicewise_data.core.files import digest, exclusive, remove_partial_files, stamp
from slicewise_data.datasets import Case, Dataset
from slicewise_data.datasets.splits import split
from slicewise_data.datasets.survey import Survey, survey

_log = logging.getLogger(__name__)
# For writing the bundle and for Python to exit.
_CLOSING_SECONDS = 4.0
# On a CPU, many small steps learn more than few large ones.
_BATCH_SIZES = {"cpu": 8, "cuda": 16}
# With no limit given, a run lasts this many passes over the slices, within these numbers of steps.
_PASSES, _FEWEST_STEPS, _MOST_STEPS = 100, 4000, 40_000


@dataclass
class TrainingJob:
    template: Bundle
    definition: dict[str, Any]
    dataset: Dataset
    output: Path
    settings: Settings
    plan_overrides: dict[str, Any] = field(default_factory=dict)
    minutes: float | None = None
    device: str = "auto"
    overwrite: bool = False
    # The names of the validation cases, where the caller has split the data.
    held_out: Sequence[str] = ()
    # The model in use. The new one is written, even over it, only if it validates at least as well.
    to_beat: Bundle | None = None
    choices: dict[str, Any] = field(default_factory=dict)
    inferer: Callable[..., Any] = lambda images, network: network(images)
    handlers: Sequence[Any] = ()
    # The check of `dataset`, where the caller has run it already.
    surveyed: Survey | None = None
    began: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        self._check_call()
        with joined(choose_device(self.device)) as processes:
            work = work_folder(self.output)
            work.mkdir(parents=True, exist_ok=True, mode=0o700)
            with exclusive(work) if processes.leads else nullcontext():
                self._train(processes, work)

    def _check_call(self) -> None:
        check_destination(self.output, self.overwrite or self.to_beat is not None)
        check_plan_overrides(self.plan_overrides)
        if self.settings.finetune:
            source = Bundle.find(self.settings.finetune).trained().network_definition()
            if source["_target_"] != self.definition["_target_"]:
                raise UsageError(
                    f"{self.settings.finetune} is a {source['_target_']}; train that network to fine-tune it"
                )
            self.definition = source
        if isinstance(self.settings.pretrained, Path) and not self.settings.pretrained.is_file():
            raise UsageError(f"the pretrained weights {self.settings.pretrained} do not exist")
        self._feature_stride()

    def _feature_stride(self) -> int:
        """Building the network also checks its options."""
        with torch.device("meta"):
            return build_network(self.definition).feature_stride

    def _train(self, processes: Processes, work: Path) -> None:
        settings = self.settings
        surveyed = self.surveyed or survey(self.dataset, settings.structures)
        surveyed.raise_problems()
        uncontoured = surveyed.uncontoured if settings.missing == "unknown" else {}
        training, validation = self._split(surveyed)
        plan = self._plan(surveyed, training, processes)
        definition = self.definition | {"in_channels": plan.in_channels, "out_channels": plan.out_channels}
        network = self._initial_network(definition, plan)
        if processes.leads:
            for note in surveyed.notes():
                _log.info(note)
            _log.info("Training on %d cases, validating on %d.", len(training), len(validation))
            if processes.count == 1:
                remove_partial_files(work)
        cached = cache_cases(training, plan, settings.cache_dir or work / "cache", uncontoured)
        if processes.count == 1 and not settings.cache_dir:
            for stale in set((work / "cache").iterdir()) - {case.folder for case in cached}:
                shutil.rmtree(stale)

        plan = with_experience(plan, cached)
        trainer = self._trainer(network, cached, plan, processes)
        deadline = math.inf if self.minutes is None else self.began + 60 * self.minutes - _CLOSING_SECONDS
        if processes.from_leader(time.monotonic() > deadline):
            raise InputError(f"reading the data took all of the {self.minutes:g} minutes; allow more")
        validator = Validator(validation, uncontoured)
        tiles = max(count_tiles(case.array("classes").shape[:3], plan) for case in cached[:20])
        selection = WeightSelection(trainer, plan, validator, tiles, deadline)
        files = [(case.name, stamp(case.files)) for case in (*training, *validation)]
        chosen = plan.model_dump(), settings.model_dump(), definition
        identity = digest(__version__, files, *chosen, self.minutes, processes.count)
        checkpoints = Checkpoints(selection, work / "checkpoint.pt", identity)
        for handler in self.handlers:
            handler.attach(trainer)
        with closing(Monitor(selection, work)) if processes.leads else nullcontext():
            trainer.fit(deadline)
            if not processes.leads:
                return
            outcome = selection.final()
        if outcome:
            weights, scores = outcome
            cleanup = scores.helpful_cleanup(surveyed.one_piece())
            plan = plan.model_copy(update={key: cleanup[key] for key in cleanup.keys() - self.plan_overrides.keys()})
            plan = calibrated(plan, scores.samples)
            facts = verdict.facts(trainer, plan, scores, len(training), self.began, self.dataset.credit)
            if not self.to_beat or verdict.beats(self.to_beat, plan, scores, validator, processes.device):
                publish(TrainedModel(self.template, definition, plan, weights, facts, self.choices), self.output)
                verdict.report(facts, self.output)
        checkpoints.discard()
        if trainer.diverged:
            kept = "the best weights before that were kept" if outcome else "no model was written"
            raise SlicewiseError(
                f"the loss diverged at step {trainer.steps}, and {kept}; "
                f"try a learning_rate of {settings.learning_rate / 5:g}, or precision float32"
            )

    def _split(self, surveyed: Survey) -> tuple[list[Case], list[Case]]:
        cases, settings = self.dataset.cases, self.settings
        # A fold is the user's own choice of validation cases, so it goes before the data set's.
        held_out = set(self.held_out or (self.dataset.validation_names if settings.fold is None else ()))
        validation = [case for case in cases if case.name in held_out]
        if 0 < len(validation) < len(cases):
            return [case for case in cases if case.name not in held_out], validation
        pictures = surveyed.prints[cases[0].name].space == "picture"
        return split(cases, settings.split_seed, settings.fold, settings.folds, pictures)

    def _plan(self, surveyed: Survey, training: Sequence[Case], processes: Processes) -> Plan:
        prints = [surveyed.prints[case.name] for case in training]
        if not any(print_.structures for print_ in prints):
            raise InputError("only the validation cases have labels; label more cases")
        budget = Budget.of(self.minutes, processes.device.type == "cuda")
        planner = Planner(surveyed, prints, budget, self._feature_stride(), self.plan_overrides)
        plan = planner.derive()
        if self.settings.finetune:
            inherited = finetune.inherited_fields(Bundle.find(self.settings.finetune).plan(), plan)
            if "window" in self.plan_overrides:
                inherited.pop("channels", None)
            planner = replace(planner, overrides=inherited | self.plan_overrides, reasons=[])
            plan = planner.derive()
        for reason in planner.reasons if processes.leads else ():
            _log.info(reason)
        for value, name in plan.labels.items():
            if not any(value in print_.structures for print_ in prints):
                _log.warning("No training case holds %s, so the model will not find it.", name)
        return plan

    def _initial_network(self, definition: Mapping[str, Any], plan: Plan) -> SliceNetwork:
        torch.manual_seed(self.settings.seed)
        network, pretrained = build_network(definition), self.settings.pretrained
        if self.settings.finetune:
            finetune.transfer_weights(Bundle.find(self.settings.finetune), network, plan)
        elif pretrained:
            initialise_from_imagenet(network, pretrained if isinstance(pretrained, Path) else None)
        return network

    def _trainer(
        self, network: SliceNetwork, cases: list[CachedCase], plan: Plan, processes: Processes
    ) -> SliceTrainer:
        settings = self.settings
        size = settings.batch_size or _BATCH_SIZES[processes.device.type]
        per_step = size * settings.accumulation * processes.count
        shapes = [case.array("classes").shape[:3] for case in cases]
        epoch_steps = settings.epoch_steps
        if epoch_steps == "slices":
            epoch_steps = math.ceil(sum(shape[0] for shape in shapes) / per_step)
        steps_per_pass = sum(count_tiles(shape, plan) for shape in shapes) / per_step
        by_data = int(np.clip(_PASSES * steps_per_pass, _FEWEST_STEPS, _MOST_STEPS))
        total = settings.steps or (settings.epochs * epoch_steps if settings.epochs else by_data)
        batches = PatchBatches(cases, plan, settings, size, processes.rank)
        if not settings.finetune:
            network.set_priors(batches.log_shares())
        return SliceTrainer(network, batches, settings, processes, self.inferer, total, epoch_steps)
