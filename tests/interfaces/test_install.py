"""The wheel, installed with no pins into environments of its own, and run outside the checkout."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from browser import viewable
from packaging.specifiers import SpecifierSet
from support import Result, dice, python, rows, voxels

import slicewise as api

CHECKOUT = Path(__file__).parents[2]
# Runs the command line, and reports any use of the network.
WATCHED = """
import sys
watched = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
sys.addaudithook(lambda event, details: event in watched and print("NETWORK", details, file=sys.stderr))
from slicewise.cli import main
main()
"""


def uv(*arguments):
    return python("-m", "uv", "--quiet", *arguments).succeeded()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def installed(wheel, excludes, folder):
    """Install without building anything, and return a function that runs `slicewise` there."""
    uv("venv", "--python", sys.executable, folder / "env")
    options = ["--only-binary", ":all:", "--excludes", CHECKOUT / "install" / excludes]
    uv("pip", "install", "--python", folder / "env", *options, wheel)
    # Some libraries keep quiet only because they see that they run in CI.
    left_out = ("CI", "PYTHONPATH", "PYTHONPYCACHEPREFIX")
    environment = {key: value for key, value in os.environ.items() if key not in left_out}

    def run(*arguments):
        command = [folder / "env/bin/python", "-c", WATCHED, *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert "NETWORK" not in done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    return run


def test_only_the_python_of_the_checkout_is_admitted():
    admitted = SpecifierSet(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["requires-python"])
    assert (
        list(admitted.filter(f"3.{minor}" for minor in range(9, 20)))
        == (CHECKOUT / ".python-version").read_text().split()
    )


def test_demo_trains_and_segments_and_uses_no_network(wheel, tmp_path):
    installed(wheel, "without-compiler.txt", tmp_path)("demo").succeeded()
    assert all(float(row["dice"]) > 0.8 for row in rows(tmp_path / "slicewise_demo/summary.csv"))
    page = (tmp_path / "slicewise_demo/report.html").read_text()
    assert "synthetic" in page and viewable(tmp_path / "slicewise_demo/report.html") == 3


def test_exported_model_segments_where_there_is_no_torch(wheel, model, exported, export, tmp_path):
    run = installed(wheel, "without-torch.txt", tmp_path)
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch*"))
    run("segment", exported, export, "--output_dir", "lean").succeeded()
    assert len(list(tmp_path.glob("lean/*/*.dcm"))) == 6
    for row in rows(tmp_path / "lean"):
        expected = api.load(model).segment(export / f"study_{int(row['patient_id'][1:])}")
        assert dice(voxels(tmp_path / "lean" / row["output"] / "mask.nii.gz") > 0, expected.voxels > 0) > 0.995
        assert float(row["confidence"]) == pytest.approx(expected.confidence, abs=0.01)
    run("train", "s_mlp", "--dataset_dir", export, "--output_dir", "m").refused("installed without torch")
