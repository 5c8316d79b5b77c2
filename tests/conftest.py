import os
import sys
from pathlib import Path

# Test processes run side by side, and threads that wait on each other for busy cores are very slow.
os.environ["OMP_NUM_THREADS"] = "1"
# uv installs no bytecode. Where Python may write none beside the sources, each new process would compile torch anew.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(Path(__file__).parents[1] / ".pytest_cache/bytecode")
    sys.dont_write_bytecode = False

import pytest
from filelock import FileLock
from hypothesis import settings
from support import slicewise, unavailable, write_study

from slicewise_data.datasets import phantom

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """One folder for all test processes, so that the model is trained and converted once."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["SLICEWISE_CACHE"] = str(folder / "cache")
    return folder


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("SLICEWISE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        unavailable("SLICEWISE_TEST_DATA does not name the folder of public scans")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("abdomen")
    phantom.write_dataset(root, range(6))
    for seed in (20, 21):
        phantom.write_case(root, "Ts", f"unseen_{seed}", *phantom.abdomen(seed))
    return root


@pytest.fixture(scope="session")
def model(dataset, shared_folder):
    """A CT model that finds the phantom's four organs. Tests that change it work on a copy."""
    folder = shared_folder / "model"
    with FileLock(shared_folder / "model.lock"):
        if not folder.exists():
            slicewise("train", "s_mlp", "--dataset_dir", dataset, "--output_dir", folder, "--steps", 150).succeeded()
    return folder


@pytest.fixture(scope="session")
def exported(model, shared_folder):
    """The model as ONNX."""
    folder = shared_folder / "exported"
    with FileLock(shared_folder / "exported.lock"):
        if not folder.exists():
            slicewise("export", model, "--output_dir", folder).succeeded()
    return folder


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """Three DICOM studies that no test writes to."""
    folder = tmp_path_factory.mktemp("export")
    for seed in (30, 31, 32):
        write_study(folder / f"study_{seed}", seed)
    return folder


@pytest.fixture
def orthanc(tmp_path, export, monkeypatch):
    """A PACS that holds the three studies, with its credentials in the environment."""
    from servers import Orthanc

    with Orthanc(tmp_path / "orthanc") as server:
        server.start().upload(export)
        for name, value in zip(("USER", "PASSWORD"), server.credentials, strict=True):
            monkeypatch.setenv(f"SLICEWISE_DICOMWEB_{name}", value)
        yield server
