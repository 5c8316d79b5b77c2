"""Series that hold several volumes, and the units of a CT."""

import numpy as np
import pytest
from dicom.builders import converted, dataset, enhanced, identity_of, only_series, save, slices
from support import voxels


def volumes_in(folder):
    """The value that fills each volume, with its number of slices."""
    status, table, output = converted(folder)
    assert status == 0, table
    images = [voxels(output / row["output"] / "image.nii.gz") for row in table]
    return sorted((*np.unique(image).tolist(), image.shape[2]) for image in images)


def one_series(*parts):
    identity = identity_of(slices([0])[0])
    return [image for levels, attributes in parts for image in slices(levels, **identity, **attributes)]


def nested(path, value):
    *sequences, keyword = path.split(".")
    attributes = {keyword: value}
    for sequence in reversed(sequences):
        attributes = {sequence: [dataset(**attributes)]}
    return attributes


@pytest.mark.parametrize(
    ("path", "values"),
    [
        ("CTImageFrameTypeSequence.FrameType", [["DERIVED", "PRIMARY", "VOLUME", kind] for kind in ("NONE", "MEAN")]),
        ("MRImageFrameTypeSequence.ComplexImageComponent", ["MAGNITUDE", "PHASE"]),
        ("CTReconstructionSequence.ConvolutionKernel", ["B30f", "B70f"]),
        ("MRDiffusionSequence.DiffusionGradientDirectionSequence.DiffusionGradientOrientation", [[1, 0, 0], [0, 1, 0]]),
        ("MRModifierSequence.InversionTimes", [700, 2500]),
        ("RespiratorySynchronizationSequence.NominalPercentageOfRespiratoryPhase", [0, 50]),
        ("CTXRayDetailsSequence.KVP", [80, 140]),
        ("UnassignedPerFrameConvertedAttributesSequence.EchoNumbers", [1, 2]),
    ],
)
def test_functional_groups_tell_volumes_apart(tmp_path, path, values):
    image = enhanced([0, 2, 4], [nested(path, value) for value in values])
    assert volumes_in(save(tmp_path / "in", image)) == [(0, 3), (1, 3)]


@pytest.mark.parametrize("keyword", ["KVP", "FlipAngle", "SequenceName", "SeriesDescription", "ContrastBolusAgent"])
def test_classic_tags_tell_volumes_apart(tmp_path, keyword):
    images = one_series(([0, 2, 4], {keyword: "80", "fill": 1}), ([0, 2, 4], {keyword: "90", "fill": 2}))
    assert volumes_in(save(tmp_path / "in", *images)) == [(1, 3), (2, 3)]


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ([(1, [0, 2, 4]), (1, [6, 8, 10])], [(1, 6)]),
        ([(1, [0, 2, 4]), (1, [6, 8, 10]), (2, [0, 2, 4])], [(1, 6), (2, 3)]),
        ([(1, [6, 8, 10]), (2, [6, 8, 10]), (2, [0, 2, 4])], [(1, 3), (2, 6)]),
        ([(1, [0, 2, 4]), (1, [6, 8, 10]), (2, [0.7, 2.7, 4.7])], [(1, 6), (2, 3)]),
        ([(1, [0, 2, 4, 6]), (2, [4.7, 6.7, 8.7])], [(1, 4), (2, 3)]),
        ([(phase, [z, z + 2]) for phase in (1, 2) for z in range(0, 24, 4)], [(1, 12), (2, 12)]),
    ],
)
def test_passes_join_end_to_end_and_never_interleave(tmp_path, passes, expected):
    parts = [(levels, {"fill": fill, "AcquisitionNumber": n}) for n, (fill, levels) in enumerate(passes, start=1)]
    assert volumes_in(save(tmp_path / "in", *one_series(*parts))) == expected


def mapping(code):
    return [dataset(MeasurementUnitsCodeSequence=[dataset(CodeValue=code, CodingSchemeDesignator="UCUM")])]


@pytest.mark.parametrize(
    ("attributes", "units"),
    [
        ({}, "HU"),
        ({"RescaleType": "US"}, "HU"),
        ({"RescaleType": "Houndsfield Unit"}, "HU"),
        ({"RescaleType": "US", "RealWorldValueMappingSequence": mapping("[hnsf'U]")}, "HU"),
        ({"RescaleType": "MGML"}, "MGML"),
        ({"RescaleType": "HU_MOD"}, "HU_MOD"),
        ({"RescaleType": "US", "RealWorldValueMappingSequence": mapping("mg/cm3")}, "mg/cm3"),
        ({"RescaleType": "US", "ImageType": r"DERIVED\PRIMARY\AXIAL\EFF_ATOMIC_NUM"}, "effective atomic numbers"),
    ],
)
def test_a_ct_states_its_units(tmp_path, attributes, units):
    volume = only_series(save(tmp_path, *slices([0, 2], **attributes))).read()
    assert volume.units == units and bool(volume.notes) == (units != "HU")


def test_an_enhanced_ct_states_its_units(tmp_path):
    image = enhanced([0, 2], [nested("PixelValueTransformationSequence.RescaleType", "Z_EFF")])
    assert only_series(save(tmp_path, image)).read().units == "Z_EFF"
