"""SEG and RTSTRUCT, judged by readers and a validator that share no code with the writers."""

import subprocess

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from pydicom.sr.codedict import codes
from scipy.spatial.transform import Rotation
from support import dice, edit, tool, values_at, voxels

from slicewise_data.core import anatomy
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import LPS_TO_RAS, Volume
from slicewise_data.datasets import phantom
from slicewise_data.datasets.inputs import find_inputs
from slicewise_data.dicom.annotations import read_labels
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.polygons import filled, outlines
from slicewise_data.dicom.rtstruct_writer import write_rtstruct
from slicewise_data.dicom.seg_writer import write_seg
from slicewise_data.formats.nifti import write_array

NAMES = {1: "liver", 4: "Läsion", 7: "left_kidney"}
ROTATIONS = {
    "axial": (0, 0, 0),
    "prone": (0, 0, 180),
    "oblique": (20, -15, 30),
    "sagittal": (-90, 0, 90),
    "tilted": (15, 0, 0),
    # Each slice lies half a pixel beside the one before.
    "tilted back": (-np.degrees(np.arcsin(0.55 / 2.5)), 0, 0),
}


def drawn_mask():
    """(columns, rows, slices): a hole with an island, a single voxel, and frames that do not end on a byte."""
    mask = np.zeros((45, 37, 9), np.uint8)
    mask[4:30, 5:28, 1:6] = 1
    mask[10:20, 10:20, 2:5] = 0
    mask[13:16, 13:17, 3] = 1
    mask[33:45, 20:37, 4:9] = 7
    mask[40, 3, 0] = 4
    return mask


class Written:
    """A series whose pixel values are the mask, so that the mask on any grid is the image on that grid."""

    def __init__(self, folder, pose):
        self.folder, self.pose, self.mask = folder, pose, drawn_mask()
        lps = np.eye(4)
        lps[:3, :3] = Rotation.from_euler("xyz", ROTATIONS[pose], degrees=True).as_matrix() * (0.8, 1.1, 2.5)
        lps[:3, 3] = (-20.3, 11.7, 104.2)
        if "tilted" in pose:
            lps[:3, 2] = (0, 0, 2.5)
        self.affine = LPS_TO_RAS @ lps
        phantom.write_series(Volume(self.mask.astype(np.int16), self.affine), folder / "ct", 0)
        (item,) = find_inputs(folder / "ct")
        self.volume = item.read()
        self.labels = Structures(self.volume.voxels[0].clip(0).astype(np.uint8), self.volume.affine, NAMES)
        derived = DerivedMask(item.series, self.labels, Producer("1", "test"))
        write_seg(derived, folder / "seg.dcm")
        write_rtstruct(derived, folder / "rtstruct.dcm")

    def points(self, value):
        return nib.affines.apply_affine(self.affine, np.argwhere(self.mask == value))


@pytest.fixture(scope="module", params=ROTATIONS)
def written(request, tmp_path_factory):
    return Written(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("name", ["seg.dcm", "rtstruct.dcm"])
def test_validator_finds_no_error(written, name):
    report = subprocess.run([tool("dciodvfy"), written.folder / name], capture_output=True, text=True).stderr
    assert report and not [line for line in report.splitlines() if line.startswith("Error")]


def test_dcmqi_reads_the_seg_exactly(written, tmp_path):
    options = ["--inputDICOM", written.folder / "seg.dcm", "--outputDirectory", tmp_path, "--outputType", "nii"]
    subprocess.run([tool("segimage2itkimage"), *options], check=True)
    for number, value in enumerate(NAMES, start=1):
        image = nib.load(tmp_path / f"{number}.nii.gz")
        assert np.count_nonzero(image.dataobj) == (written.mask == value).sum()
        assert values_at(image, written.points(value)).all()


def test_seg_frames_lie_on_the_source_pixels_and_refer_to_them(written):
    sources = [pydicom.dcmread(path) for path in sorted((written.folder / "ct").iterdir())]
    seg, uids = hd.seg.segread(written.folder / "seg.dcm"), [source.SOPInstanceUID for source in sources]
    read = np.zeros_like(written.mask)
    for number, groups in enumerate(seg.PerFrameFunctionalGroupsSequence, start=1):
        index = uids.index(groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID)
        to_patient = hd.spatial.PixelToReferenceTransformer.for_image(seg, frame_number=number)
        to_source = hd.spatial.ReferenceToPixelTransformer.for_image(sources[index], round_output=False)
        found = to_source(to_patient(np.argwhere(seg.pixel_array[number - 1].T)))
        assert np.allclose(found, found.round() * (1, 1, 0), atol=1e-3)
        segment = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        read[(*found.round().astype(int).T[:2], index)] = list(NAMES)[segment - 1]
    assert np.array_equal(read, written.mask)
    if "tilted" not in written.pose:
        assert np.array_equal(seg.get_pixels_by_source_instance(uids) @ list(NAMES), written.mask.T)


# Half a pixel beside the grid, a contour runs through pixel centres, which may count for either side.
@pytest.mark.parametrize("written", [pose for pose in ROTATIONS if pose != "tilted back"], indirect=True)
def test_plastimatch_reads_the_rtstruct(written, tmp_path):
    write_array(written.volume.voxels[0], written.volume.affine, tmp_path / "grid.nii.gz")
    options = [
        "--input",
        written.folder / "rtstruct.dcm",
        "--fixed",
        tmp_path / "grid.nii.gz",
        "--prefix-format",
        "nii.gz",
    ]
    subprocess.run([tool("plastimatch"), "convert", *options, "--output-prefix", f"{tmp_path}/masks/"], check=True)
    for value in (1, 7):
        assert dice(voxels(tmp_path / "masks" / f"{NAMES[value]}.nii.gz") > 0, written.labels.voxels == value) >= 0.99


@pytest.mark.parametrize("name", ["seg.dcm", "rtstruct.dcm"])
def test_our_reader_returns_the_mask(written, name, tmp_path):
    (tmp_path / "ct").symlink_to(written.folder / "ct")
    (tmp_path / name).symlink_to(written.folder / name)
    (series,) = (item.series for item in find_inputs(tmp_path) if item.series)
    labels = read_labels(series)
    assert sorted(labels.names.values()) == sorted(NAMES.values())
    for value, structure in labels.names.items():
        (original,) = (key for key in NAMES if NAMES[key] == structure)
        assert np.array_equal(labels.voxels == value, written.labels.voxels == original)


def test_uneven_slices_keep_their_own_masks(tmp_path):
    mask, heights = drawn_mask(), [0, 4, 8, 12, 13.1, 20.1, 27.1, 34.1, 41.1]
    phantom.write_series(Volume(mask.astype(np.int16), np.diag([-1, -1, 7, 1])), tmp_path / "ct", 0)
    edit(tmp_path / "ct", lambda dataset, number: setattr(dataset, "ImagePositionPatient", [0, 0, heights[number]]))
    (item,) = find_inputs(tmp_path / "ct")
    placement = item.series.placement
    labels = Structures(placement.to_grid(mask.T, 0, interpolate=False), placement.affine, NAMES)
    write_seg(DerivedMask(item.series, labels, Producer("1", "test")), tmp_path / "seg.dcm")
    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    assert np.array_equal(seg.pixel_array[:9], mask.T == 1)
    assert [
        groups.PlanePositionSequence[0].ImagePositionPatient[2] for groups in seg.PerFrameFunctionalGroupsSequence
    ] == heights * 3


def test_multiframe_sources_are_referred_to_by_frame(public_data, tmp_path):
    source = pydicom.dcmread(next((public_data / "dicom_cases" / "enh_mr_4d").glob("*.dcm")))
    source.FrameOfReferenceUID = pydicom.uid.generate_uid()
    source.save_as(tmp_path / "source.dcm")
    item = find_inputs(tmp_path)[1]
    volume = item.read()
    labels = Structures((volume.voxels[0] > volume.voxels.mean()).astype(np.uint8), volume.affine, {1: "brain"})
    write_seg(DerivedMask(item.series, labels, Producer("1", "test")), tmp_path / "seg.dcm")
    for groups in pydicom.dcmread(tmp_path / "seg.dcm").PerFrameFunctionalGroupsSequence:
        reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
        frame = source.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1]
        assert (reference.ReferencedSOPInstanceUID, frame.FrameContentSequence[0].TemporalPositionIndex) == (
            source.SOPInstanceUID,
            2,
        )
        position = list(frame.PlanePositionSequence[0].ImagePositionPatient)
        assert list(groups.PlanePositionSequence[0].ImagePositionPatient) == pytest.approx(position)


def test_segments_have_names_and_codes(written):
    segments = pydicom.dcmread(written.folder / "seg.dcm").SegmentSequence
    assert [segment.SegmentLabel for segment in segments] == list(NAMES.values())
    liver, lesion, kidney = (segment.SegmentedPropertyTypeCodeSequence[0] for segment in segments)
    assert [code.CodeValue for code in (liver, lesion, kidney)] == [
        c.value for c in (codes.SCT.Liver, codes.SCT.Tissue, codes.SCT.Kidney)
    ]
    assert kidney.SegmentedPropertyTypeModifierCodeSequence[0].CodeValue == codes.SCT.Left.value


def test_every_organ_code_is_in_the_dicom_dictionary():
    meanings = {}
    for name in codes.SCT.dir():
        code = getattr(codes.SCT, name)
        meanings.setdefault(code.value, set()).add(name.lower())
    for code, meaning, *_ in anatomy._ORGANS:
        assert any(meaning.lower().replace(" ", "") in name for name in meanings.get(code, ())), (
            meaning,
            meanings.get(code),
        )


@pytest.mark.parametrize(
    "name", ["liver_tumour", "kidney cyst", "left_liver", "label_1", "anterior", "lung_left_right"]
)
def test_unknown_labels_get_no_organ(name):
    assert anatomy.anatomy_of(name) is None


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12), fill=None))
def test_any_mask_survives_as_polygons(mask):
    assert np.array_equal(filled(outlines(mask, 2000), mask.shape), mask)


def test_noise_survives_as_polygons():
    for seed in range(40):
        mask = np.random.default_rng(seed).random((30, 31)) < 0.3 + seed / 70
        assert np.array_equal(filled(outlines(mask, 20 + 50 * seed), mask.shape), mask), seed


def test_nested_contours_are_holes_and_overlapping_ones_unite():
    def square(low, high):
        return np.array([[low, low], [high, low], [high, high], [low, high]]) - 0.5

    assert filled([square(0, 10), square(2, 8), square(4, 6)], (12, 12)).sum() == 100 - 36 + 4
    assert filled([square(0, 6), square(4, 9)], (12, 12)).sum() == 36 + 25 - 4
