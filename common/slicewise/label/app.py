"""The app. MONAI Label builds it from its settings, in the server and again in each training process."""

import json
from pathlib import Path
from typing import Any

from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.random import Random

from slicewise import __version__
from slicewise.label.channel_scans import ChannelScans, is_shown_for
from slicewise.label.datastores import FolderStore
from slicewise.label.inference import Inference
from slicewise.label.models import ServedModel
from slicewise.label.next_scan import LeastConfident
from slicewise.label.series_stores import DicomFolderStore, PacsStore, SeriesStore
from slicewise.label.training import Training
from slicewise.system.console import one_line_errors
from slicewise.system.process import quiet_readers
from slicewise_data.core.text import is_url
from slicewise_data.datasets.inputs import find_inputs
from slicewise_data.dicom.headers import SeriesInfo
from slicewise_data.formats import format_of


class SlicewiseApp(MONAILabelApp):
    """`conf["slicewise"]` holds the options of `serve` as JSON, and the output folder is the one above `app_dir`."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        # A training process starts here, not at the command line.
        quiet_readers()
        self.options, self.output = json.loads(conf["slicewise"]), Path(app_dir).parent
        self.models: dict[str, ServedModel] = {}
        for name in self.options["models"]:
            served = ServedModel.of(name, self.output, self.options["labels"], self.options["trust_config"])
            self.models[served.source.root.name] = served
        names = dict.fromkeys(name for served in self.models.values() for name in served.labels.values())
        super().__init__(app_dir, studies, conf, "slicewise", "Segment, correct and retrain", __version__, list(names))

    def init_datastore(self) -> FolderStore:
        """The store for what `studies` is: a DICOMweb server, a folder of image files, or a DICOM export."""
        models, copies = list(self.models.values()), self.output / "studies"
        plans = [served.current.plan() for served in models if served.current.is_trained]

        def is_shown(info: SeriesInfo) -> bool:
            is_for_template = len(plans) < len(models) and info.modality in ("CT", "MR")
            return is_for_template or any(is_shown_for(plan, info) for plan in plans)

        store: SeriesStore
        if is_url(self.studies):
            found, store = [], PacsStore(self.studies, is_shown, self.options["store"], copies, models)
        else:
            folder = Path(self.studies)
            has_image_files = any(format_of(path) not in (None, "pictures") for path in folder.iterdir())
            found = [] if has_image_files else find_inputs(folder)
            items = [item for item in found if item.series and is_shown(item.series.info)]
            if not items:
                return FolderStore(folder, models)
            store = DicomFolderStore(folder, items, copies, models)
        channel_scans = ChannelScans(store, found)
        for served in models:
            if served.current.is_trained and served.current.plan().series:
                served.find_channels = channel_scans
        return store

    def init_infers(self) -> dict[str, Inference]:
        """Run, for each model."""
        return {name: Inference(served) for name, served in self.models.items()}

    def init_trainers(self) -> dict[str, Training]:
        """Train, for each model."""
        return {name: Training(served) for name, served in self.models.items()}

    def init_strategies(self) -> dict[str, Any]:
        """The choices for Next Sample."""
        return {"uncertainty": LeastConfident(self.models), "random": Random()}

    def train(self, request: dict[str, Any]) -> Any:
        """Train a model. In a training process, the last lines printed are what the user is shown."""
        if self._server_mode:
            return super().train(request)
        with one_line_errors():
            return super().train(request)
