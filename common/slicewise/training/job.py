"""One training run from start to finish: check, plan, prepare, fit, validate, write the bundle."""

import logging
import math
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from slicewise import __version__
from slicewise.inference.sliding import count_tiles
from slicewise.inference.torch_runtime import choose_device, network_with
from slicewise.networks import build_network, is_own, with_channels
from slicewise.plan.overrides import check_plan_overrides
from slicewise.plan.plan import Plan
from slicewise.plan.rules import Budget, Planner
from slicewise.store.bundle import Bundle
from slicewise.store.seen import Seen
from slicewise.training import finetune, unlabelled, verdict
from slicewise.training.assembly import assemble, attach_handlers, initial_network
from slicewise.training.cache import CachedCase, cache_cases, release_arrays
from slicewise.training.calibration import calibrated, with_experience
from slicewise.training.course import Course, Outcome
from slicewise.training.evaluator import named_metrics
from slicewise.training.failures import memory_advice
from slicewise.training.int8_copy import Int8Copy, int8_copy, seconds_for_int8, trial_cases
from slicewise.training.monitor import Monitor
from slicewise.training.processes import Processes, joined
from slicewise.training.publish import TrainedModel, check_destination, publish, work_folder
from slicewise.training.resume import Checkpoints
from slicewise.training.selection import WeightSelection
from slicewise.training.settings import Settings
from slicewise.training.slots import Slots
from slicewise.training.teacher import Teacher
from slicewise.training.validation import Validator
from slicewise_data.core.errors import InputError, SlicewiseError, UsageError
from slicewise_data.core.files import digest, exclusive, remove_partial_files, stamp
from slicewise_data.core.text import is_url
from slicewise_data.datasets import Case, Dataset
from slicewise_data.datasets.splits import split
from slicewise_data.datasets.survey import Survey, survey

_log = logging.getLogger(__name__)
# For writing the bundle and for Python to exit.
_CLOSING_SECONDS = 4.0
# On a CPU, many small steps learn more than few large ones.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 16
# Up to this many patients, and from this many steps, the validation cases are worth more learnt from than held out.
_FEW_PATIENTS, _STEPS_TO_LEARN_FROM_ALL = 30, 300


@dataclass
class TrainingJob:
    """Trains the network of `definition` on `dataset`, and writes `template` with its weights to `output`."""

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
    # Entries for the trained bundle's train.json.
    choices: dict[str, Any] = field(default_factory=dict)
    slots: Slots = field(default_factory=Slots)
    # Attached to the trainer besides those that `slots` names.
    handlers: Sequence[Any] = ()
    # The check of `dataset`, where the caller has run it already.
    surveyed: Survey | None = None
    began: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        """Do the whole run, or carry on with it if it was killed."""
        self._check_call()
        with joined(choose_device(self.device)) as processes, memory_advice():
            self._check_parts(processes)
            work = work_folder(self.output)
            work.mkdir(parents=True, exist_ok=True, mode=0o700)
            try:
                with exclusive(work) if processes.leads else nullcontext():
                    self._train(processes, work)
            finally:
                release_arrays()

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
        source_of_scans = self.settings.unlabelled
        if source_of_scans and not is_url(source_of_scans) and not Path(source_of_scans).expanduser().exists():
            raise UsageError(f"the unlabelled input {source_of_scans} does not exist")
        if self.settings.checkpointing and not is_own(self.definition):
            raise UsageError(f"checkpointing has no effect on {self.definition['_target_']}; leave it out")

    def _check_parts(self, processes: Processes) -> None:
        """Build what needs no data, so that a slip in the config does not wait for the scans to be read."""
        with self._opened_slots(self._stand_in(), processes):
            for slot in ("loss", "train#inferer", "train#preprocessing"):
                self.slots.build(slot)
            named_metrics(self.slots.build("validate#key_metric"))
        if processes.count > 1 and not self.slots.is_shipped("validate#key_metric"):
            raise UsageError("validate#key_metric cannot be changed under torchrun, where one process validates")

    def _stand_in(self) -> Any:
        """The network before the plan has sized it. Building it also checks its options."""
        with torch.device("meta"):
            return build_network(with_channels(self.definition, 1, 2))

    def _opened_slots(self, network: torch.nn.Module, processes: Processes) -> AbstractContextManager[None]:
        size = self.settings.batch_size or (_CPU_BATCH_SIZE if processes.device.type == "cpu" else _GPU_BATCH_SIZE)
        return self.slots.opened(
            network_def=network,
            chosen=self.settings.model_copy(update={"batch_size": size}),
            device=processes.device,
            bundle_root=str(self.template.root),
            output_dir=str(self.output),
        )

    def _train(self, processes: Processes, work: Path) -> None:
        settings = self.settings
        surveyed = self.surveyed or survey(self.dataset, settings.structures)
        surveyed.raise_problems()
        if settings.missing != "unknown":
            surveyed = replace(surveyed, uncontoured={})
        training, validation = self.split(surveyed)
        plan = self._plan(surveyed, training, processes)
        self.definition = with_channels(self.definition, plan.in_channels, plan.out_channels)
        network = initial_network(self.definition, plan, settings, processes.device)
        if processes.leads:
            for note in surveyed.notes(settings.missing):
                _log.info(note)
            _log.info("Training on %d cases, validating on %d.", len(training), len(validation))
        teacher = self._teacher(surveyed, training, plan, work)
        joining, for_int8 = validation if self._learns_from_all() else [], seconds_for_int8(network, self.minutes)
        also_needed = joining or (trial_cases(validation, plan) if for_int8 else [])
        cached = self._cache([*training, *also_needed], plan, surveyed, processes, work)
        cached, validating = cached[: len(training)], cached[len(training) :]
        reserve = validating if joining else []
        plan = with_experience(plan, [*cached, *reserve])
        deadline = math.inf if self.minutes is None else self.began + 60 * self.minutes - _CLOSING_SECONDS
        if processes.from_leader(time.monotonic() > deadline):
            raise InputError(f"reading the data took all of the {self.minutes:g} minutes; allow more")

        files = [(case.name, stamp(case.files)) for case in (*training, *validation)]
        files += [(scan.name, stamp(scan.files)) for scan in (teacher.scans if teacher else ())]
        chosen = plan.model_dump(), settings.model_dump(), self.definition, self.slots.identity()
        identity = digest(__version__, files, *chosen, self.minutes, processes.count)
        tiles = max(count_tiles(case.array("classes").shape[:3], plan) for case in cached[:20])
        with self._opened_slots(network, processes):
            trainer = assemble(self.slots, network, cached, plan, settings, processes)
            validator = Validator(validation, surveyed.uncontoured, settings.missing == "unknown")
            evaluator = attach_handlers(self.slots, trainer, validator, plan, self.handlers)
            selection = WeightSelection(trainer, evaluator, tiles, deadline - for_int8)
            course = Course(selection, cached, reserve, teacher, surveyed.one_piece())
            checkpoints = Checkpoints(course, work / "checkpoint.pt", identity)
            with closing(Monitor(selection, work)) if processes.leads else nullcontext():
                trainer.fit(selection.deadline)
                if not processes.leads:
                    return
                outcome = course.final()
        if plan.locating and not selection.plan.locating:
            _log.info("The coarse pass was not learnt well enough, so this model looks at all of each scan.")
        if outcome:
            int8 = None
            if for_int8:
                int8 = int8_copy(network_with(self.definition, outcome.weights), trainer, validating, deadline)
            self._publish(selection, outcome, int8, surveyed, training)
        checkpoints.discard()
        if trainer.diverged:
            kept = "the best weights before that were kept" if outcome else "no model was written"
            raise SlicewiseError(
                f"the loss diverged at step {trainer.steps}, and {kept}; "
                f"try a learning_rate of {trainer.peak_rates[0] / 5:g}, or precision float32"
            )

    def _cache(
        self, cases: Sequence[Case], plan: Plan, surveyed: Survey, processes: Processes, work: Path
    ) -> list[CachedCase]:
        """Prepare the cases, and clear away what earlier runs left in a cache that is this run's alone."""
        if processes.count == 1:
            remove_partial_files(work)
        root, find_gaps = self.settings.cache_dir or work / "cache", self.settings.missing == "unknown"
        cached = cache_cases(cases, plan, root, surveyed.uncontoured, find_gaps)
        if processes.count == 1 and not self.settings.cache_dir:
            for stale in set((work / "cache").iterdir()) - {case.folder for case in cached}:
                shutil.rmtree(stale, ignore_errors=True)
        return cached

    def _teacher(self, surveyed: Survey, training: Sequence[Case], plan: Plan, work: Path) -> Teacher | None:
        scans = list(self.dataset.unlabelled)
        if self.settings.unlabelled:
            scans += unlabelled.scans_in(self.settings.unlabelled, plan, work)
        # The survey may cover more cases than this run has, as it does for one fold of several.
        labelled, learnt = [*surveyed.dataset.cases, *surveyed.dataset.test_cases], {case.name for case in training}
        held_back = [case for case in surveyed.dataset.cases if case.name not in learnt] + surveyed.dataset.test_cases
        scans = unlabelled.usable(scans, labelled, held_back)
        known = {print_.digest for print_ in surveyed.prints.values()}
        return Teacher(scans, known, work / "unlabelled") if scans else None

    def _learns_from_all(self) -> bool:
        """Whether the validation cases join the training once they are scored. Those that were chosen never do."""
        settings = self.settings
        is_chosen = self.held_out or self.to_beat or self.dataset.validation_names or settings.fold is not None
        if is_chosen or settings.all_cases is not None:
            return bool(settings.all_cases and not is_chosen)
        epoch_steps = settings.epoch_steps if isinstance(settings.epoch_steps, int) else 1
        steps = settings.steps or (settings.epochs or math.inf) * epoch_steps
        # These rely on validating to the end.
        is_watched = settings.patience or not all(
            map(self.slots.is_shipped, ("validate#key_metric", "validate#handlers"))
        )
        patients = len({case.patient for case in self.dataset.cases})
        return patients <= _FEW_PATIENTS and steps >= _STEPS_TO_LEARN_FROM_ALL and not is_watched

    def _publish(
        self,
        selection: WeightSelection,
        outcome: Outcome,
        int8: Int8Copy | None,
        surveyed: Survey,
        training: Sequence[Case],
    ) -> None:
        trainer, scores, validation = selection.trainer, outcome.scores, selection.validator.cases
        cleanup = scores.helpful_cleanup(surveyed.one_piece())
        chosen = {key: cleanup[key] for key in cleanup.keys() - self.plan_overrides.keys()}
        plan = calibrated(selection.plan.model_copy(update=chosen), scores.samples)
        learnt = [*training, *validation] if outcome.joined_at else training
        facts = verdict.facts(trainer, plan, outcome, len(learnt), self.began, self.dataset.credit)
        if int8:
            facts["int8_dice_lost"] = round(int8.dice_lost, 4)
        digests = {name: print_.digest for name, print_ in surveyed.prints.items()}
        seen = Seen.of_scans(
            [*(digests[case.name] for case in learnt), *outcome.guessed], [digests[case.name] for case in validation]
        )
        if self.settings.finetune:
            seen |= Seen.of_bundles([Bundle.find(self.settings.finetune)]) or Seen()
        if not self.to_beat or verdict.beats(self.to_beat, plan, scores, selection.validator, trainer.device):
            model = TrainedModel(self.template, self.definition, plan, outcome.weights, facts, self.choices, seen)
            publish(replace(model, int8=int8.graph if int8 else None), self.output)
            verdict.report(facts, self.output)

    def split(self, surveyed: Survey) -> tuple[list[Case], list[Case]]:
        """The training and the validation cases."""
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
        stride = getattr(self._stand_in(), "feature_stride", 1)
        planner = Planner(surveyed, prints, budget, stride, self.plan_overrides)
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
