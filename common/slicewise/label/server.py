"""`slicewise label`: the real MONAI Label server with our app, for this machine only."""

import contextlib
import importlib.util
import json
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slicewise.label.models import ServedModel
from slicewise_data.core.errors import SlicewiseError, UsageError, describe
from slicewise_data.core.files import write_text
from slicewise_data.core.text import is_url, name_key

_log = logging.getLogger(__name__)
_HOST = "127.0.0.1"
# These relay requests to the PACS, or make a browser load scripts from the internet.
_CLOSED_PATHS = ("/proxy", "/ohif", "/docs")


def serve(
    models: list[str], studies: str, output: Path, labels: list[str], port: int, store: bool, trust_config: bool = False
) -> None:
    """Serve these models and the scans in `studies`, a folder or a DICOMweb URL, until interrupted."""
    if not importlib.util.find_spec("monailabel"):
        raise UsageError("MONAI Label is not installed; run: python -m slicewise.label.install")
    output = output.resolve()
    roots = [ServedModel.of(name, output, labels).source.root for name in models]
    if len({root.name for root in roots}) < len(roots) or len({*map(name_key, labels)}) < len(labels):
        raise UsageError("two models, or two labels, have the same name")
    if is_url(studies):
        from slicewise_data.dicom.pacs import Pacs

        Pacs(studies).series()
    elif store or not Path(studies).expanduser().is_dir():
        raise UsageError(
            "--store goes with a DICOMweb URL" if store else f"the studies folder {studies} does not exist"
        )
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
    logging.basicConfig(filename=app_folder / "logs" / "app.log", level=logging.INFO, force=True)

    import uvicorn

    _log.info("Starting MONAI Label. In 3D Slicer, set the server to http://%s:%d", _HOST, port)
    uvicorn.Server(uvicorn.Config(_guarded_app(), log_level="warning")).run([listener])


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
