"""A model as the server offers it: where it came from, where it learns, and its newest weights."""

import threading
from dataclasses import dataclass, field
from pathlib import Path

from slicewise.inference.model import Model, load
from slicewise.store.bundle import Bundle
from slicewise_data.core.errors import UsageError
from slicewise_data.core.files import stamp


@dataclass
class ServedModel:
    source: Bundle
    # A user's own trained bundle learns in place. A template or a shipped bundle learns in a new folder.
    home: Bundle
    labels: dict[int, str]
    trust_config: bool = False
    _loaded: tuple[str, Model] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def of(cls, name: str, output: Path, label_names: list[str], trust_config: bool = False) -> ServedModel:
        source = Bundle.find(name)
        home = source if source.is_trained and not source.is_shipped else Bundle(output / source.root.name)
        served = cls(source, home, dict(enumerate(label_names, start=1)), trust_config)
        if served.current.is_trained:
            served.labels = served.current.plan().labels
            if not source.is_trained and label_names and label_names != list(served.labels.values()):
                raise UsageError(f"{home.root} was trained for other labels; choose another --output_dir")
        elif not label_names:
            raise UsageError(f"{source.root.name} is a template; name the structures with --labels")
        return served

    @property
    def current(self) -> Bundle:
        return self.home if self.home.is_trained else self.source

    def model(self) -> Model:
        """Training runs in another process, so its new weights are noticed by their file."""
        with self._lock:
            bundle = self.current
            if not bundle.is_trained and self._loaded:
                # Training is moving its new bundle in at this very moment.
                return self._loaded[1]
            version = stamp([bundle.trained().config_file("plan"), *bundle.weights_file.parent.iterdir()])
            if self._loaded is None or self._loaded[0] != version:
                self._loaded = version, load(bundle.root, trust_config=self.trust_config)
            return self._loaded[1]
