"""`slicewise label`: the real MONAI Label server with our app, for this machine only."""

import contextlib
import importlib.util
import json
import logging
import os
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slicewise.label.models import ServedModel
from slicewise_data.core.errors import SlicewiseError, UsageError, describe
from slicewise_data.core.files import write_text
from slicewise_data.core.names import structure_key
from slicewise_data.core.text import is_url

_log = logging.getLogger(__name__)
_HOST = "127.0.0.1"
# These relay requests to the PACS, or make a browser load scripts from the internet.
_CLOSED_PATHS = ("/proxy", "/ohif", "/docs")
# In a training process's output: a message of ours in MONAI Label's log format, or a one-line error.
_OUR_LINE = re.compile(r"\(slicewise[\w.]*:\d+\) - (.*)|^(error: .*)")


def serve(
    models: list[str], studies: str, output: Path, labels: list[str], port: int, store: bool, trust_config: bool = False
) -> None:
    """Serve these models and the scans in `studies`, a folder or a DICOMweb URL, until interrupted."""
    if not importlib.util.find_spec("monailabel"):
        raise UsageError("MONAI Label is not installed; run: python -m slicewise.label.install")
    output = output.resolve()
    roots = _checked_models(models, output, labels, trust_config)
    _check_studies(studies, store)
    try:
        listener = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on port {port}; choose another with --port") from error

    app_folder = output / "app"
    write_text(app_folder / "main.py", "from slicewise.label.app import SlicewiseApp\n")
    options = {"models": [str(root) for root in roots], "labels": labels, "store": store, "trust_config": trust_config}
    # Through the environment, the settings also reach the processes that MONAI Label trains in.
    os.environ.update(
        MONAI_LABEL_APP_DIR=str(app_folder),
        MONAI_LABEL_STUDIES=studies if is_url(studies) else str(Path(studies).expanduser().resolve()),
        MONAI_LABEL_APP_CONF=json.dumps({"slicewise": json.dumps(options)}),
        MONAI_LABEL_SESSION_PATH=str(app_folder / "sessions"),
        MONAI_LABEL_AUTO_UPDATE_SCORING="false",
        MONAI_LABEL_TRACKING_ENABLED="false",
    )
    # Without it, MONAI Label never starts a training process and reports nothing.
    os.environ.setdefault("PYTHONPATH", str(app_folder))
    (app_folder / "logs").mkdir(exist_ok=True)
    logging.basicConfig(filename=app_folder / "logs" / "app.log", encoding="utf-8", level=logging.INFO, force=True)
    logging.getLogger("task_train").addFilter(_shown_on_console)

    import uvicorn

    _log.info("Starting MONAI Label. In 3D Slicer, set the server to http://%s:%d", _HOST, port)
    uvicorn.Server(uvicorn.Config(_guarded_app(), log_level="warning")).run([listener])


def _checked_models(models: list[str], output: Path, labels: list[str], trust_config: bool) -> list[Path]:
    """The models' folders. One that could not run is refused now, rather than at the first request."""
    if len({structure_key(name) for name in labels}) < len(labels):
        raise UsageError("two labels have the same name")
    served = [ServedModel.of(name, output, labels, trust_config) for name in models]
    if len({model.source.root.name.casefold() for model in served}) < len(served):
        raise UsageError("two models have the same name")
    for model in served:
        if model.current.is_trained:
            model.model()
    return [model.source.root for model in served]


def _check_studies(studies: str, store: bool) -> None:
    if is_url(studies):
        from slicewise_data.dicom.pacs import Pacs

        Pacs(studies).series()
    elif store:
        raise UsageError("--store goes with a DICOMweb URL")
    elif not Path(studies).expanduser().is_dir():
        raise UsageError(f"the studies folder {studies} does not exist")


def _shown_on_console(record: logging.LogRecord) -> bool:
    """Slicer shows nothing of what a training process prints, so our own lines are repeated here."""
    ours = _OUR_LINE.search(record.getMessage())
    if ours:
        _log.info("%s", ours[1] or ours[2])
    return True


def _guarded_app() -> Any:
    from fastapi import Request
    from fastapi.responses import JSONResponse

    # It announces that it allows any origin, which is undone below.
    with contextlib.redirect_stdout(None):
        from monailabel.app import app

    async def guard(request: Request, respond: Callable) -> Any:
        # A web page in the user's browser can reach loopback too. It shows by its Origin, or by a foreign Host.
        host = request.headers.get("host", "")
        is_foreign = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if host.partition(":")[0] not in (_HOST, "localhost") or "origin" in request.headers or is_foreign:
            return JSONResponse({"detail": "This server answers programs on this machine only."}, 403)
        if request.url.path == "/" or request.url.path.startswith(_CLOSED_PATHS):
            return JSONResponse({"detail": "This is slicewise's MONAI Label server; connect from 3D Slicer."}, 404)
        return await respond(request)

    app.user_middleware.clear()
    app.middleware("http")(guard)
    app.add_exception_handler(SlicewiseError, lambda _, error: JSONResponse({"detail": describe(error)}, 400))
    return app
