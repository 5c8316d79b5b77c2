"""A patient's name comes back as it was, from every writer and whichever writes first."""

import pydicom
import pytest
from dicom.builders import block, only_series, save, slices

from slicewise_data.core.structures import Structures
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.rtstruct_writer import write_rtstruct
from slicewise_data.dicom.seg_writer import write_seg
from slicewise_data.dicom.sr_writer import Figures, write_sr

WRITERS = [write_seg, write_rtstruct, lambda mask, path: write_sr(mask, {1: Figures(1, [], None)}, path)]


@pytest.mark.parametrize("first", range(len(WRITERS)))
@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Érika"),
        ("ISO_IR 192", "Müller^Érika"),
        ("ISO_IR 101", "Dvořák^Jiří"),
        ("ISO_IR 144", "Люксембург^Роза"),
        ("ISO_IR 192", "علی\u200cزاده^مریم"),  # noqa: RUF001
        ("GB18030", "Wang^XiaoDong=王^小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田\u3000太郎"),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞=홍^길동"),
    ],
)
def test_names_survive_every_writer(character_set, name, first, tmp_path):
    texts = dict.fromkeys(["PatientName", "ReferringPhysicianName", "StudyDescription"], name)
    series = only_series(save(tmp_path / "ct", *slices(range(0, 8, 2), SpecificCharacterSet=character_set, **texts)))
    labels = Structures(block([2])[:4].T.astype("u1"), series.placement.affine, {1: "Läsion"})
    mask = DerivedMask(series, labels, Producer("1", "test"))
    for write in WRITERS[first:] + WRITERS[:first]:
        write(mask, tmp_path / "result.dcm")
        result = pydicom.dcmread(tmp_path / "result.dcm")
        assert {keyword: str(result.get(keyword)) for keyword in texts} == texts
        assert "Läsion" in [str(element.value) for element in result.iterall() if element.VR != "SQ"]
