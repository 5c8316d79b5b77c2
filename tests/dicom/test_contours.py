"""Contours and SEG frames as the standard and real systems write them."""

import numpy as np
import pytest
from dicom.builders import (
    SHAPE,
    block,
    contour,
    dataset,
    only_series,
    reference,
    save,
    segmentation,
    slices,
    square,
    structure_set,
    text,
)
from pydicom.uid import generate_uid
from scipy.spatial.transform import Rotation
from support import dice

from slicewise_data.core.errors import InputError
from slicewise_data.dicom.annotations import read_labels

# Each voxel's centre in an axial series, as (slices, rows, columns, xyz).
CENTRES = np.moveaxis(np.indices(SHAPE)[::-1], 0, -1) * (1, 1, 2)
MIDDLE, RADII = np.array([12.3, 11.6, 13.2]), np.array([9, 7, 10])
TURNS = {"tilted": (12, 0, 0), "oblique": (35, -20, 50), "coronal": (90, 0, 0), "sagittal": (0, 90, 0)}


def read(folder, images, *annotations):
    """The masks by name, as (slices, rows, columns), and the notes."""
    labels = read_labels(only_series(save(folder, *images, *annotations)))
    return {name: labels[value].T for value, name in labels.names.items()}, "; ".join(labels.notes)


def drawn(folder, **contours_by_name):
    images = slices()
    return read(folder, images, structure_set(images, contours_by_name))


@pytest.mark.parametrize("kind", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR", "CLOSED_NONPLANAR", ""])
def test_every_type_that_encloses_an_area(tmp_path, kind):
    masks, notes = drawn(tmp_path, organ=[square(4), square(6, kind=kind), square(8)])
    assert np.array_equal(masks["organ"], block([2, 3, 4])) and not notes


def test_points_lines_and_specks_are_listed_and_do_no_harm(tmp_path):
    ring = [(4.5, 4.5, 4), (14.5, 4.5, 4), (14.5, 14.5, 4), (4.5, 14.5, 4), (4.5, 4.5, 4)]
    masks, notes = drawn(
        tmp_path,
        iso=[contour([(3, 3, 4)], "POINT")],
        wire=[contour(ring[:4], "OPEN_PLANAR")],
        unused=[],
        loop=[contour(ring, "OPEN_PLANAR"), contour([(20, 20, 4), (21, 21, 4)])],
    )
    assert list(masks) == ["loop"] and np.array_equal(masks["loop"], block([2]))
    assert "encloses an area: iso, wire, unused" in notes


def test_a_path_through_pixel_centres_is_inside(tmp_path):
    diamond = contour([(10, 4.004, 4), (16, 10, 4), (10, 15.996, 4), (4, 10, 4)])
    masks, _ = drawn(tmp_path, box=[square(4, 5, 14)], ring=[square(4, 5, 14), square(4, 7, 12)], diamond=[diamond])
    assert np.array_equal(masks["box"], block([2]))
    assert np.array_equal(masks["ring"], block([2]) ^ block([2], 8, 12))
    assert np.array_equal(masks["diamond"][2], np.abs(CENTRES[2, ..., :2] - 10).sum(axis=-1) <= 6)


def test_overlapping_contours_unite_unless_they_are_xor(tmp_path):
    xor = [square(4, kind="CLOSEDPLANAR_XOR"), square(4, 9.5, 18.5, "CLOSEDPLANAR_XOR")]
    masks, _ = drawn(tmp_path, xor=xor, plain=[square(4), square(4, 9.5, 18.5)])
    assert np.array_equal(masks["xor"], block([2]) ^ block([2], 10, 19))
    assert np.array_equal(masks["plain"], block([2]) | block([2], 10, 19))


def test_parts_outside_the_image_are_cut_off_and_listed(tmp_path):
    masks, notes = drawn(tmp_path, body=[square(z, -30, 14.5) for z in range(-60, 6, 2)], couch=[square(4, 40, 90)])
    assert list(masks) == ["body"] and np.array_equal(masks["body"], block([0, 1, 2], 0))
    assert "edge of the image: body" in notes and "outside the image: couch" in notes


def test_a_file_that_misses_its_image_altogether_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not overlap its image"):
        drawn(tmp_path, organ=[square(400)])


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([4, 10, 16], range(1, 10)),
        ([4.7, 9.7, 14.7], range(2, 9)),
        ([5, 7, 9], range(2, 5)),
        (np.arange(3.5, 9, 0.5), range(2, 5)),
        ([4.6], [2]),
        (range(-62, 17, 6), range(10)),
        # Separate pieces, and a slice that was left empty.
        ([4, 16], [2, 8]),
        ([4, 6, 8, 12, 14], [2, 3, 4, 6, 7]),
        ([0, 4, 8, 20, 24], [0, 1, 2, 3, 4, 9, 10, 11, 12]),
    ],
    ids=str,
)
def test_contours_at_other_steps_than_the_slices(tmp_path, levels, expected):
    masks, _ = drawn(tmp_path, organ=[square(z) for z in levels])
    assert np.array_equal(masks["organ"], block(expected))


def test_slices_that_were_skipped_by_hand_are_filled_but_not_beyond_the_ends(tmp_path):
    seeds = [square(4, 0.5, 2.5), square(10, 8.5, 10.5), square(16, 16.5, 18.5)]
    masks, notes = drawn(
        tmp_path, body=[square(z) for z in (2, 4, 6)], cord=[square(z) for z in (4, 10, 14, 20)], seeds=seeds
    )
    assert np.array_equal(masks["cord"], block(range(2, 11))) and notes.endswith("than the slices: cord")
    assert masks["seeds"].sum() == 3 * 4


def test_contours_that_refer_to_the_slices_end_on_them(tmp_path):
    images, contours = slices(), [square(z) for z in (4, 10, 16)]
    for one, image in zip(contours, images[2::3], strict=False):
        one.ContourImageSequence = [reference(image)]
    masks, _ = read(tmp_path, images, structure_set(images, {"organ": contours}))
    assert np.array_equal(masks["organ"], block(range(2, 9)))


@pytest.mark.parametrize(("step", "expected"), [(2, [2, 5, 8]), (6, range(1, 10))])
def test_a_stated_step_is_followed(tmp_path, step, expected):
    images = slices()
    contours = structure_set(images, {"organ": [square(z) for z in (4, 10, 16)]})
    contours.ROIContourSequence[0].SourcePixelPlanesCharacteristicsSequence = [dataset(SpacingBetweenSlices=step)]
    assert np.array_equal(read(tmp_path, images, contours)[0]["organ"], block(expected))


def in_ellipsoid(points, turn):
    return (((points - MIDDLE) @ turn / RADII) ** 2).sum(axis=-1) < 1


@pytest.mark.parametrize("pose", TURNS)
def test_contours_on_planes_at_an_angle(tmp_path, pose):
    turn = Rotation.from_euler("xyz", TURNS[pose], degrees=True).as_matrix()
    angles, contours = np.linspace(0, 2 * np.pi, 60, endpoint=False), []
    for level in np.arange(-9, 10, 1.5):
        a, b = RADII[:2] * np.sqrt(1 - (level / RADII[2]) ** 2)
        contours.append(contour(MIDDLE + np.c_[a * np.cos(angles), b * np.sin(angles), [level] * 60] @ turn.T))
    masks, notes = drawn(tmp_path, organ=contours)
    assert dice(masks["organ"], in_ellipsoid(CENTRES, turn)) > 0.96 and "at an angle" in notes


def test_contours_right_across_the_slices_are_exact(tmp_path):
    sagittal = [contour([(x, 5, 4), (x, 14, 4), (x, 14, 12), (x, 5, 12)]) for x in range(5, 15)]
    masks, _ = drawn(tmp_path, organ=sagittal, both=[*sagittal, square(14), square(16)])
    assert np.array_equal(masks["organ"], block(range(2, 7)))
    assert np.array_equal(masks["both"], block(range(2, 9)))


def test_contours_on_oblique_uneven_slices_stay_on_them(tmp_path):
    turn, levels = Rotation.from_euler("x", 20, degrees=True).as_matrix(), [0, 2, 4, 6, 10, 14, 18, 20, 22]
    images, contours = slices(levels, turn), [square(z) for z in levels[2:7]]
    for one in contours:
        one.ContourData = text(np.reshape(one.ContourData, (-1, 3)).astype(float) @ turn.T)
    series = only_series(save(tmp_path, *images, structure_set(images, {"organ": contours})))
    assert np.array_equal(series.placement.to_source(read_labels(series)["organ"]), block(range(2, 7))[:9])


def test_an_roi_in_another_frame_of_reference_is_left_out(tmp_path):
    images = slices()
    contours = structure_set(images, {"organ": [square(4)], "on the MR": [square(8)]})
    contours.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = generate_uid()
    masks, notes = read(tmp_path, images, contours)
    assert list(masks) == ["organ"] and "another frame of reference: on the MR" in notes


def on_other_planes(images, planes, masks, spacing=None, **attributes):
    """A SEG that was made on `planes`, and names the series of `images`."""
    made = segmentation(planes, masks, **attributes)
    made.ReferencedSeriesSequence[0].SeriesInstanceUID = images[0].SeriesInstanceUID
    measures = made.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.pop("SpacingBetweenSlices", None)
    if spacing:
        measures.SpacingBetweenSlices = spacing
    return made


@pytest.mark.parametrize("pose", TURNS)
@pytest.mark.parametrize("spacing", [None, 1.5])
def test_seg_on_planes_at_an_angle(tmp_path, pose, spacing):
    turn, levels = Rotation.from_euler("xyz", TURNS[pose], degrees=True).as_matrix(), np.arange(-12, 12, 1.5)
    images, planes = slices(), slices(levels, turn, SliceThickness=1.5)
    corners = MIDDLE + np.c_[[-12] * 16, [-11] * 16, levels] @ turn.T
    for plane, corner in zip(planes, corners, strict=True):
        plane.ImagePositionPatient = text(corner)
    mask = in_ellipsoid(corners[:, None, None] + CENTRES[0] @ turn.T, turn)
    masks, _ = read(tmp_path, images, on_other_planes(images, planes, {"organ": mask}, spacing))
    assert dice(masks["organ"], in_ellipsoid(CENTRES, turn)) > 0.94


@pytest.mark.parametrize("spacing", [None, 6])
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_on_coarser_planes_is_solid_but_keeps_its_gaps(tmp_path, spacing, kind):
    images, planes = slices(), slices(range(2, 28, 6), SliceThickness=6)
    made = on_other_planes(images, planes, {"organ": block([0, 1, 3])[:5]}, spacing, kind=kind)
    assert np.array_equal(read(tmp_path, images, made)[0]["organ"], block([0, 1, 2, 3, 4, 5, 9, 10, 11]))


@pytest.mark.parametrize("marked", [[2, 8], [2, 4], [2, 4, 6], [5]], ids=str)
def test_lone_seg_frames_on_overlapping_slices_do_not_spread(tmp_path, marked):
    images = slices(SliceThickness=4)
    made = on_other_planes(images, images, {"nodes": block(marked)})
    assert np.array_equal(read(tmp_path, images, made)[0]["nodes"], block(marked))
