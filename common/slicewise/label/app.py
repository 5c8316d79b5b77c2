"""The app. MONAI Label builds it from its settings, in the server and again in each training process."""

import json
from pathlib import Path
from typing import Any

from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.random import Random

from slicewise import __version__
from slicewise.label.datastores import FolderStore
from slicewise.label.models import ServedModel
from slicewise.label.series_stores import DicomFolderStore, PacsStore
from slicewise.label.tasks import Inference, MostUncertain, Training
from slicewise.system.console import one_line_errors
from slicewise_data.core.text import is_url
from slicewise_data.datasets.inputs import find_inputs
from slicewise_data.formats import format_of


class SlicewiseApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.options = json.loads(conf["slicewise"])
        given = Path(app_dir).parent, self.options["labels"], self.options["trust_config"]
        served = (ServedModel.of(name, *given) for name in self.options["models"])
        self.models = {model.source.root.name: model for model in served}
        names = dict.fromkeys(name for model in self.models.values() for _, name in sorted(model.labels.items()))
        super().__init__(app_dir, studies, conf, "slicewise", "Segment, correct and retrain", __version__, list(names))

    def init_datastore(self) -> FolderStore:
        models, converted = list(self.models.values()), Path(self.app_dir).parent / "studies"
        modalities = {model.current.plan().modality for model in models if model.current.is_trained} or {"CT", "MR"}
        if is_url(self.studies):
            return PacsStore(self.studies, converted, modalities, self.options["store"], models[0].labels)
        folder = Path(self.studies)
        inputs = (
            [] if any(format_of(path) not in (None, "pictures") for path in folder.iterdir()) else find_inputs(folder)
        )
        found = {item.key: item.series for item in inputs if item.series and item.series.info.modality in modalities}
        names = [name for model in models for name in model.labels.values()]
        return DicomFolderStore(found, converted, names) if found else FolderStore(folder)

    def init_infers(self) -> dict[str, Inference]:
        return {name: Inference(model) for name, model in self.models.items()}

    def init_trainers(self) -> dict[str, Training]:
        return {name: Training(model) for name, model in self.models.items()}

    def init_strategies(self) -> dict[str, Any]:
        return {"uncertainty": MostUncertain(self.models), "random": Random()}

    def train(self, request: dict[str, Any]) -> Any:
        if self._server_mode:
            return super().train(request)
        # In a training process, the last lines printed are what the user is shown.
        with one_line_errors():
            return super().train(request)
