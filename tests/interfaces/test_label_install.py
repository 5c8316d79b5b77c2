"""`python -m slicewise.label.install`, with a stand-in for uv so that nothing is fetched."""

import importlib.metadata
import os
from pathlib import Path

import pydicom
from support import python

UV = """
import pathlib, sys
arguments = sys.argv[1:]
if "--constraints" in arguments:
    print(pathlib.Path(arguments[arguments.index("--constraints") + 1]).read_text())
print(*arguments)
"""


def test_installer_pins_what_is_there_and_mends_only_its_own_copy(tmp_path):
    (tmp_path / "uv.py").write_text(UV)
    record = tmp_path / "pydicom_seg-0.4.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: pydicom-seg\nVersion: 0.4.1\n")
    (record / "RECORD").write_text("reader.py,,\n")
    cached, stale = tmp_path / "in_uvs_cache", "from pydicom._storage_sopclass_uids import SegmentationStorage\n"
    cached.write_text(stale)
    (tmp_path / "reader.py").hardlink_to(cached)

    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    out = python("-m", "slicewise.label.install", env=environment).succeeded().out
    assert f"numpy=={importlib.metadata.version('numpy')}\n" in out and "--no-deps monailabel==" in out
    assert python("-c", "import reader", cwd=tmp_path).status == 0 and cached.read_text() == stale
    shipped = {Path(file.locate()) for file in importlib.metadata.files("pydicom")}
    assert set(Path(pydicom.__file__).parent.glob("*.py")) <= shipped
