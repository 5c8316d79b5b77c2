"""`--formats sr`, read back by dcmqi."""

import subprocess

import pydicom
import pytest
from dicom.builders import block, only_series, save, slices, validator_errors
from support import rows, slicewise, tool

from slicewise_data.core.files import read_json
from slicewise_data.core.structures import Structures
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.sr_writer import Figures, Mean, write_sr


def read_by_dcmqi(path):
    options = ["--inputDICOM", path, "--outputMetadata", path.with_suffix(".json")]
    subprocess.run([tool("tid1500reader"), *options], check=True)
    return read_json(path.with_suffix(".json"))["Measurements"]


def figures_of(group):
    return [(one["units"]["CodeValue"], float(one["value"])) for one in group["measurementItems"]]


def test_the_report_has_the_figures_of_the_row_for_each_segment(model, export, tmp_path):
    slicewise("segment", model, export / "study_30", "--output_dir", tmp_path, "--formats", "sr").succeeded()
    (row,) = rows(tmp_path)
    result = tmp_path / row["output"]
    seg = pydicom.dcmread(result / "seg.dcm")
    assert validator_errors(result / "sr.dcm") == []
    assert pydicom.dcmread(result / "sr.dcm").StudyInstanceUID == seg.StudyInstanceUID
    groups = read_by_dcmqi(result / "sr.dcm")
    assert len(groups) == 4
    for group, segment in zip(groups, seg.SegmentSequence, strict=True):
        name = segment.SegmentLabel
        assert (group["TrackingIdentifier"], group["ReferencedSegment"]) == (name, segment.SegmentNumber)
        assert group["segmentationSOPInstanceUID"] == seg.SOPInstanceUID
        assert group["SourceSeriesForImageSegmentation"] == row["input"]
        columns = {"ml": "volume_ml", "[hnsf'U]": "mean_intensity", "1": "confidence"}
        assert figures_of(group) == [(unit, float(row[f"{name}_{column}"])) for unit, column in columns.items()]


@pytest.mark.parametrize("is_found", [True, False])
def test_each_channel_has_its_unit_and_an_empty_mask_has_a_report(tmp_path, is_found):
    series = only_series(save(tmp_path / "ct", *slices()))
    labels = Structures((block([2]).T * is_found).astype("u1"), series.placement.affine, {1: "Läsion"})
    means = [Mean(2.5, "SUVbw", "PT", "PT"), Mean(1e7 / 3, None, "MR", "T2"), Mean(4, "mg per ml", "CT", "Iodine")]
    figures = Figures(1.5, means, 0.9) if is_found else Figures(0, [], None)
    write_sr(DerivedMask(series, labels, Producer("1", "test")), {1: figures}, tmp_path / "sr.dcm")
    assert validator_errors(tmp_path / "sr.dcm") == []
    (group,) = read_by_dcmqi(tmp_path / "sr.dcm")
    found = [("ml", 1.5), ("g/ml{SUVbw}", 2.5), ("[arb'U]", pytest.approx(1e7 / 3)), ("{mg_per_ml}", 4), ("1", 0.9)]
    assert figures_of(group) == (found if is_found else [("ml", 0)])
