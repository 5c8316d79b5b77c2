"""Structures through SEG and RTSTRUCT and back, and the identity of what is written."""

import subprocess
from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest
from dicom.builders import block, only_series, save, slices, validator_errors
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support import tool

from slicewise_data.core.structures import Structures, Traits
from slicewise_data.dicom.annotations import read_labels
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.rtstruct_writer import write_rtstruct
from slicewise_data.dicom.seg_writer import write_seg

WRITERS = pytest.mark.parametrize("write", [write_seg, write_rtstruct])
NAMES = ["Lung-GTV", "Lung GTV", "Gefäß", "Cord +0.3cm", "liver", "肝臓"]
TYPES = [None, "PTV", "ORGAN", "AVOIDANCE", "EXTERNAL"]


def random_mask(random, shape):
    mask = ndimage.uniform_filter(random.random(shape), random.integers(1, 5)) > random.uniform(0.45, 0.6)
    # Stripes and gaps between slices must come back too.
    mask[..., random.integers(shape[2]) :: random.integers(2, 9)] = False
    mask[tuple(random.integers(shape))] = True
    return mask


@WRITERS
@pytest.mark.parametrize("seed", range(12))
def test_random_overlapping_structures_on_random_grids_come_back_unchanged(tmp_path, write, seed):
    random = np.random.default_rng(seed)
    turn = Rotation.random(rng=random).as_matrix() if seed % 3 else np.diag(random.choice([-1.0, 1.0], 3))
    levels = random.uniform(-300, 300) + random.choice([-1, 1]) * random.uniform(0.5, 6) * np.arange(2 + seed % 7)
    spacing = random.uniform(0.3, 2, 2).round(4).tolist()
    series = only_series(save(tmp_path, *slices(levels, turn, random.integers(3, 20, 2), PixelSpacing=spacing)))
    shape, names = series.placement.shape[::-1], NAMES[: random.integers(1, 7)]
    masks = {name: random_mask(random, shape) for name in names}
    traits = {name: Traits((), tuple(random.integers(256, size=3).tolist()), random.choice(TYPES)) for name in names}
    labels = Structures.from_masks(masks.items(), shape, series.placement.affine, traits)
    write(DerivedMask(series, labels, Producer("1", "test")), tmp_path / "result.dcm")

    back = read_labels(only_series(tmp_path))
    assert back.names == labels.names and len(back.notes) == 1 and "drawn by a slicewise model" in back.notes[0]
    for value, name in back.names.items():
        assert np.array_equal(back[value], masks[name])
        assert back.traits[value].colour == traits[name].colour
        assert back.traits[value].type == traits[name].type or traits[name].type is None


@pytest.fixture
def series(tmp_path):
    return only_series(save(tmp_path / "ct", *slices()))


def structures(series, **masks):
    pairs = [(name, mask.T) for name, mask in masks.items()]
    return Structures.from_masks(pairs, series.placement.shape[::-1], series.placement.affine)


def written(write, series, labels, version="1"):
    path = series.frames[0].source.path.parent / "result.dcm"
    write(DerivedMask(series, labels, Producer(version, "test")), path)
    return path


@pytest.mark.parametrize(("inner", "overlap"), [(block([3], 8, 11), "YES"), (block([5]), "NO")])
def test_highdicom_reads_each_segment_whole(series, inner, overlap):
    labels = structures(series, a=block([2, 3]), b=inner)
    labels.traits = {2: Traits(type="GTV")}
    seg = hd.seg.segread(path := written(write_seg, series, labels))
    found = seg.get_pixels_by_source_instance([frame.sop_uid for frame in series.frames])
    assert np.array_equal(found, np.stack([block([2, 3]), inner], axis=-1)) and seg.SegmentsOverlap == overlap
    assert seg.get_segment_description(2).segmented_property_type.meaning == "GTV"
    assert validator_errors(path) == []


@WRITERS
def test_the_instance_uid_follows_the_structures_and_not_the_version(series, write):
    def uid(labels, version="1"):
        return pydicom.dcmread(written(write, series, labels, version)).SOPInstanceUID

    inner = block([3], 8, 11)
    labels = structures(series, a=block([2, 3]), b=inner)
    repacked = replace(labels, layers=[layer.astype(np.uint16) for layer in reversed(labels.layers)])
    assert uid(labels) == uid(labels, "2") == uid(repacked)
    others = [
        # The same single label map, with `a` no longer whole.
        replace(labels, layers=labels.voxels),
        structures(series, a=block([2, 3]), b=np.roll(inner, 1)),
        replace(labels, names={1: "b", 2: "a"}),
        replace(labels, traits={1: Traits(colour=(1, 2, 3))}),
    ]
    assert len({uid(labels), *map(uid, others)}) == 5


@WRITERS
def test_long_names_stay_distinct(series, write):
    labels = structures(series, **{"ä" * 40 + "1": block([2]), "ä" * 40 + "2": block([4])})
    path = written(write, series, labels)
    assert len(read_labels(only_series(path.parent)).names) == 2 and validator_errors(path) == []


def test_every_contour_fits_explicit_vr(tmp_path):
    series = only_series(save(tmp_path / "ct", *slices([-1200, -1198], matrix=(120, 130))))
    sieve = np.random.default_rng(0).random((2, 120, 130)) < [[[0.85]], [[0]]]
    path = written(write_rtstruct, series, structures(series, sieve=sieve))
    subprocess.run([tool("dcmconv"), "+te", path, path], check=True)
    stored = [
        contour.get_item("ContourData") for contour in pydicom.dcmread(path).ROIContourSequence[0].ContourSequence
    ]
    assert {element.VR for element in stored} == {"DS"} and sum(element.length for element in stored) > 3 * 2**16
    assert np.array_equal(read_labels(only_series(path.parent))["sieve"].T, sieve) and validator_errors(path) == []
