"""The components that inference.json names. Nothing is read until they run, so a template can be inspected."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ignite.engine import Engine

from slicewise.batch.runner import Batch
from slicewise.batch.segmenting import Segmenting, parse_formats, scans_for
from slicewise.batch.task import Work
from slicewise.inference.configured import ConfiguredSteps
from slicewise.inference.finishing import ChannelNumbersd, finishing_steps
from slicewise.inference.inferers import VolumeInferer
from slicewise.inference.model import Model
from slicewise.store.bundle import Bundle
from slicewise.workflow import as_path, described, written
from slicewise_data.core.errors import UsageError
from slicewise_data.core.files import digest
from slicewise_data.core.text import as_list
from slicewise_data.datasets.inputs import Input, Selection

__all__ = ["BundleModel", "Scans", "VolumeEvaluator", "VolumeInferer", "for_monai_label", "lazy_model"]


class BundleModel(Model):
    """The plan and the network of the bundle whose config is running. Its steps are for that config to name."""

    steps = None

    def __init__(self, root: str | Path, network: dict[str, Any] | None, **options: Any) -> None:
        super().__init__(root, **options, trust_config=True)
        self._network = network

    @cached_property
    def bundles(self) -> list[Bundle]:
        """The one bundle, with the running config's `network_def`."""
        return [replace(Bundle.find(self._names[0], trusted=True), network=self._network).trained()]

    def with_steps(self, steps: ConfiguredSteps | None = None) -> Model:
        """This model as it segments: with these steps, or else with those in its bundle's inference.json."""
        model = Model(self._names, **self._given, trust_config=True)
        model.bundles = self.bundles
        if steps:
            model.steps = steps
        return model


def lazy_model(
    bundle_root: str,
    device: Any,
    precision: str | None,
    flips: Any,
    any_size: Any = None,
    min_confidence: float | None = None,
) -> BundleModel:
    """The running config's model. An option that is null comes from the bundle's inference.json."""
    # The configs of formats 1 and 2 do not pass these on, but may be given them.
    any_size = written("any_size") if any_size is None else any_size
    min_confidence = written("min_confidence") if min_confidence is None else min_confidence
    options = {"precision": precision, "flips": flips, "any_size": any_size, "min_confidence": min_confidence}
    return BundleModel(bundle_root, described("network_def"), device=device, **options)


def for_monai_label(model: Model, postprocessing: Any) -> list[Callable]:
    """The postprocessing for MONAI Label's stock app, which takes `channel_def` for the values in a mask."""
    before, finishing, after = finishing_steps(postprocessing, model)
    return [*before, finishing, *after, ChannelNumbersd("pred", model)]


@dataclass
class Scans:
    """What to segment: all scans in `dataset_dir`, or `data`, a list of paths or of dictionaries with an `image`."""

    dataset_dir: Any = None
    series_description: Any = None
    series_uid: Any = None
    data: Sequence[Any] | None = None

    def inputs(self, model: Model, output: Path) -> list[tuple[Input, Mapping[str, Any]]]:
        """Each scan with the other keys of its entry in `data`."""
        selection = Selection(
            _texts("series_description", self.series_description), _texts("series_uid", self.series_uid)
        )
        if self.data is None:
            source = as_path("dataset_dir", self.dataset_dir)
            return [(item, {}) for item in scans_for(model, source, output, selection)]
        if self.dataset_dir is not None:
            raise UsageError("--dataset_dir would have no effect beside dataset#data; give only one of them")
        if not isinstance(self.data, list | tuple) or not self.data:
            raise UsageError('dataset#data is a list such as [{"image": "scan.nii.gz"}]')
        entries = [entry if isinstance(entry, Mapping) else {"image": entry} for entry in self.data]
        paths = [as_path(f"dataset#data#{index}#image", entry.get("image")) for index, entry in enumerate(entries)]
        found: dict[str, tuple[Input, Mapping[str, Any]]] = {}
        for path, folder, entry in zip(paths, _folders_apart(paths), entries, strict=True):
            for item in scans_for(model, path, output, selection):
                named = item if item.info else replace(item, name=folder + item.name, key=folder + item.key)
                other, _ = found.setdefault(named.key.casefold(), (named, entry))
                if other.location != named.location:
                    raise UsageError(f"{other.location} and {named.location} in dataset#data would share one result")
        return list(found.values())


@dataclass
class _ListedSegmenting(Segmenting):
    """The command line's task, which also gives the transforms each scan's entry in `dataset#data`."""

    entries: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def signature(self, item: Input) -> str:
        others = {key: value for key, value in self.entries.get(item.location, {}).items() if key != "image"}
        return digest(super().signature(item), others) if others else super().signature(item)

    def load(self, item: Input) -> Work:
        # Scans are loaded one at a time.
        if self.model.steps:
            self.model.steps.entry = {"name": f"{item.key}.nii.gz", **self.entries.get(item.location, {})}
        return super().load(item)


@dataclass(eq=False)
class VolumeEvaluator(Engine):
    """An Ignite engine with one iteration for each scan that gets a mask.

    As in MONAI's evaluators, `state.output` and `state.batch` are lists with the scan's dictionary: `image`, `pred`
    on the scan's own grid, `pred_mask`, and any other key of its entry in `dataset#data`.
    """

    model: BundleModel
    dataset: Any
    preprocessing: Any
    inferer: Callable
    postprocessing: Any
    output_dir: Any
    formats: Any
    handlers: Sequence[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__(lambda _, scans: scans)
        self._config = written("") or {}

    def run(self) -> None:  # type: ignore[override]
        """Segment every scan, and write what `slicewise segment` writes."""
        scans, output = self._scans(), as_path("output_dir", self.output_dir)
        parts = self.preprocessing, self.inferer, self.postprocessing, self.handlers
        steps = ConfiguredSteps(self.model, *parts, self._config)
        model = self.model.with_steps(steps)
        listed = scans.inputs(model, output)
        entries = {item.location: entry for item, entry in listed}
        task = _ListedSegmenting(output, model, parse_formats(self.formats), entries=entries)
        for handler in self.handlers:
            handler.attach(self)
        with Batch(task, len(listed)) as batch:
            super().run(self._results(batch, [item for item, _ in listed], steps), max_epochs=1)
            batch.finish()

    def _scans(self) -> Scans:
        if isinstance(self.dataset, Scans):
            return self.dataset
        transform = getattr(self.dataset, "transform", None)
        has_other_steps = transform is not self.preprocessing and getattr(transform, "transforms", transform)
        if not hasattr(self.dataset, "data") or has_other_steps:
            raise UsageError("'dataset' must hold a list of scans as its data, and no transform but @preprocessing")
        return Scans(self._config.get("dataset_dir"), data=list(self.dataset.data))

    def _results(self, batch: Batch, inputs: Sequence[Input], steps: ConfiguredSteps) -> Iterator[list[Any]]:
        finished: list[Any] = []
        # With no handler to wait for it, a scan is finished beside the next one's network.
        steps.witness = finished.append if self.handlers else None
        for work in batch.loaded(inputs):
            batch.process(work)
            if finished:
                yield [finished.pop()]


def _texts(name: str, value: Any) -> list[str]:
    """Fire reads `1.50` as 1.5, and what was typed is lost."""
    values = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, float) for item in values):
        raise UsageError(f"MONAI read --{name} as a number; put it in two kinds of quotes, as in \"'1.50'\"")
    return as_list(value if value is None or isinstance(value, str) else values)


def _folders_apart(paths: Sequence[Path]) -> list[str]:
    """For each path, the folders that set it apart from the others, so that its result keeps them."""
    folders = [path if path.is_dir() else path.parent for path in paths]
    names = [folder.parts[1:] for folder in folders]
    while all(names) and len({parts[0] for parts in names}) == 1:
        names = [parts[1:] for parts in names]
    return ["".join(f"{part}/" for part in parts) for parts in names]
