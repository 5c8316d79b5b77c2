"""A model as the server offers it: where it came from, where it learns, and its newest weights."""

import copy
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from slicewise.inference.mask import Mask
from slicewise.inference.model import Model, load
from slicewise.plan.plan import Plan
from slicewise.store.bundle import Bundle
from slicewise_data.core.anatomy import Colour, colour_of
from slicewise_data.core.errors import UsageError
from slicewise_data.core.files import read_json, stamp
from slicewise_data.core.names import match_names
from slicewise_data.core.structures import Traits
from slicewise_data.core.volume import Volume


@dataclass
class ServedModel:
    """A trained bundle, or a template with the names of the structures that it is to learn."""

    source: Bundle
    # A user's own trained bundle learns in place. A template or a shipped bundle learns in a new folder.
    home: Bundle
    labels: dict[int, str]
    # From the file of a series that is shown to one with all the channels that a plan takes.
    find_channels: Callable[[Path, Plan], Path] | None = None
    _loaded: tuple[str, Model] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def of(cls, name: str, output: Path, label_names: list[str], trust_config: bool = False) -> ServedModel:
        """The model of this name or folder, as far as earlier sessions in `output` have trained it."""
        source = Bundle.find(name, trust_config)
        learns_in_place = source.is_trained and not source.is_shipped
        home = source if learns_in_place else Bundle(output / source.root.name, trust_config)
        served = cls(source, home, dict(enumerate(label_names, start=1)))
        # Run follows the one config, and Train the other.
        for config in ("inference", "train"):
            served.current.check_trusted(config)
        if served.current.is_trained:
            served.labels = dict(sorted(served.current.plan().labels.items()))
            are_the_same = len(served.values_of(label_names)) == len(label_names) == len(served.labels)
            if not source.is_trained and label_names and not are_the_same:
                raise UsageError(f"{home.root} was trained for other labels; choose another --output_dir")
        elif not label_names:
            raise UsageError(f"{source.root.name} is a template; name the structures with --labels")
        return served

    @property
    def current(self) -> Bundle:
        """The bundle with the newest weights, or the template while there are none."""
        return self.home if self.home.is_trained else self.source

    @property
    def traits(self) -> dict[int, Traits]:
        """The aliases, colours and types of the structures, by label value."""
        return self.current.plan().traits if self.current.is_trained else {}

    @property
    def colours(self) -> dict[str, Colour]:
        """Each structure's colour, by name."""
        colour = self.current.plan().colour_of if self.current.is_trained else colour_of
        return {name: colour(value) for value, name in self.labels.items()}

    @property
    def places(self) -> dict[int, int]:
        """For each label value, its place among the names. 3D Slicer takes value n for the nth name."""
        return {value: place for place, value in enumerate(self.labels, start=1)}

    @property
    def validation_dice(self) -> dict[str, float]:
        """What each structure scored when the model was trained, by name. Imported weights have no scores."""
        scores = self.current.scores_file
        return read_json(scores).get("dice", {}) if scores.is_file() else {}

    def values_of(self, names: Iterable[str]) -> dict[str, int]:
        """The label value of each of one file's names that is a structure of this model, in any spelling."""
        aliases = {value: traits.aliases for value, traits in self.traits.items()}
        return match_names(names, self.labels, aliases)

    def scan_for(self, image: Path) -> Path:
        """The file that the model takes for a scan that is shown."""
        return self.find_channels(image, self.current.plan()) if self.find_channels else image

    def segment(self, scan: Path | Volume, min_confidence: float | None = None) -> Mask:
        """The newest weights' mask, in the model's own values. By default, the model's own limit applies."""
        # Requests run side by side, each with a threshold of its own. The copy shares the compiled network.
        model = copy.copy(self.model())
        if min_confidence is not None:
            model.min_confidence = min_confidence
        return model.segment(self.scan_for(scan) if isinstance(scan, Path) else scan)

    def model(self) -> Model:
        """The loaded model. Training runs in another process, so its new weights are noticed by their file."""
        with self._lock:
            bundle = self.current
            if self._loaded and self._loaded[1].bundles[0].root == self.home.root and not self.home.is_trained:
                # Training is moving its new bundle in at this very moment.
                return self._loaded[1]
            weights = bundle.trained().weights_file.parent
            version = stamp([*(bundle.root / "configs").iterdir(), *weights.iterdir()])
            if self._loaded is None or self._loaded[0] != version:
                self._loaded = version, load(bundle.root, trust_config=bundle.trusted)
            return self._loaded[1]
