"""`slicewise demo`: train, segment and score on a synthetic CT cohort. Nothing is downloaded."""

import logging
import shutil
from pathlib import Path

from slicewise.batch.runner import run_batch
from slicewise.batch.segmenting import Segmenting, scans_for
from slicewise.commands.train import train
from slicewise.evaluation.predictions import FolderPredictions
from slicewise.evaluation.scoring import evaluate
from slicewise.inference.model import load
from slicewise_data.core.errors import UsageError
from slicewise_data.core.files import write_text
from slicewise_data.datasets import open_dataset, phantom

_log = logging.getLogger(__name__)
_NOTICE = (
    "The data is synthetic: drawn shapes, not patients. "
    "Its scores show that slicewise works here, not how it does on real scans."
)
_TRAINING_CASES, _UNSEEN_CASES = 12, 3
_STEPS, _MINUTES = 250, 1.5


def demo(output: Path) -> None:
    """Train on synthetic CTs, segment unseen ones from DICOM, and write their scores into `output`."""
    marker = output / "SYNTHETIC.txt"
    if output.exists() and not marker.exists() and any(output.iterdir()):
        raise UsageError(f"{output} is not empty; choose another output_dir")
    write_text(marker, _NOTICE + "\n")
    _log.info(_NOTICE)
    dataset, studies, model, results = (output / name for name in ("dataset", "dicom", "model", "results"))
    for folder in (dataset, studies):
        shutil.rmtree(folder, ignore_errors=True)

    _log.info("\n1. Making %d labelled CTs and %d unseen DICOM studies", _TRAINING_CASES, _UNSEEN_CASES)
    phantom.write_dataset(dataset, range(_TRAINING_CASES))
    for seed in range(_TRAINING_CASES, _TRAINING_CASES + _UNSEEN_CASES):
        image, labels = phantom.abdomen(seed)
        series_uid = phantom.write_series(image, studies / f"study_{seed}", seed)
        phantom.write_case(dataset, "Ts", series_uid, image, labels)

    _log.info("\n2. Training S-MLP")
    train("s_mlp", dataset, model, minutes=_MINUTES, steps=_STEPS, overwrite=True)

    _log.info("\n3. Segmenting the DICOM studies")
    trained = load(model)
    run_batch(Segmenting(results, trained), scans_for(trained, studies, results))

    _log.info("\n4. Scoring the masks")
    evaluate(FolderPredictions(results), open_dataset(dataset), output, notice=_NOTICE).raise_failures()
