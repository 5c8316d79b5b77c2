"""Only a command changes its process."""

import pytest
from support import python

LIBRARY_CALL = """
import logging, sys, warnings
from pathlib import Path
import cv2, dicomweb_client, nibabel, PIL.Image, pydicom, requests, scipy.ndimage

def state():
    loggers = [logging.getLogger(name) for name in ("pydicom", "dicomweb_client", "slicewise")]
    silenced = [rule for rule in warnings.filters if "dicom" in str(rule) or "Bomb" in str(rule)]
    return silenced, [(log.level, log.propagate, len(log.handlers)) for log in loggers], sys.getswitchinterval()

before = state()
import slicewise_data.dicom.web, slicewise_data.formats.pictures
from slicewise.batch.converting import Converting
from slicewise.batch.runner import Batch

batch = Batch(Converting(Path(sys.argv[1]), (), None, None, None), 0)
with batch:
    assert state() == before

from slicewise.system.process import set_up_command
set_up_command()
logging.basicConfig()
pydicom.Dataset().StudyInstanceUID = "Jane Doe"
with batch:
    assert sys.getswitchinterval() < before[2]
"""


def test_the_library_leaves_its_process_alone_and_a_command_silences_the_readers(tmp_path):
    assert "Jane" not in python("-c", LIBRARY_CALL, tmp_path / "out").succeeded().err


@pytest.mark.parametrize("library", ["openvino, cv2, cc3d", "torch._dynamo"])
def test_a_command_ends_in_silence(library):
    code = f"from slicewise.system.process import set_up_command; set_up_command(); import {library}"
    assert not python("-c", code).succeeded().err
