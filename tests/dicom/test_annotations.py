"""Which RTSTRUCT or SEG counts for a series, and what `convert` and `check` make of it."""

import json

import numpy as np
import pydicom
import pytest
from dicom.builders import (
    block,
    converted,
    dataset,
    identity_of,
    only_series,
    reference,
    save,
    segmentation,
    slices,
    square,
    structure_set,
)
from pydicom.uid import generate_uid
from support import rows, slicewise, voxels

from slicewise_data.core.structures import Structures
from slicewise_data.datasets import open_dataset
from slicewise_data.datasets.contoured import contoured_dicom
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.rtstruct_writer import write_rtstruct
from slicewise_data.dicom.seg_writer import write_seg


@pytest.fixture
def images():
    return slices()


@pytest.fixture
def folder(tmp_path, images):
    return save(tmp_path / "in", *images)


def labels_of(output, row):
    """By name, the slices on which `convert` has put each structure."""
    result = output / row["output"]
    if not (result / "labels.json").exists():
        return {}
    names, drawn = json.loads((result / "labels.json").read_bytes()), voxels(result / "labels.nii.gz")
    return {name: np.flatnonzero((drawn == int(value)).any(axis=(0, 1))).tolist() for value, name in names.items()}


def outcome(folder):
    status, (row,), output = converted(folder)
    assert status == 0, row["reason"]
    return labels_of(output, row), row["reason"]


def test_overlapping_structures_are_converted_whole_with_colours_and_types(folder, images):
    contours = structure_set(images, {"Cord/PRV": [square(4)], "Cord": [square(4, 7.5, 11.5)]})
    contours.ROIContourSequence[1].ROIDisplayColor = [0, 200, 17]
    contours.RTROIObservationsSequence = [dataset(ReferencedROINumber=1, RTROIInterpretedType="ORGAN")]
    _, (row,), output = converted(save(folder, contours))
    result = output / row["output"]
    assert np.array_equal(voxels(result / "structures" / "Cord_PRV.nii.gz").T, block([2]))
    assert np.array_equal(voxels(result / "structures" / "Cord.nii.gz").T, block([2], 8, 12))
    assert np.bincount(voxels(result / "labels.nii.gz").ravel()).tolist()[1:] == [16, 84]
    assert json.loads((result / "traits.json").read_bytes())["Cord"] == {"colour": [0, 200, 17], "type": "ORGAN"}
    (case,) = open_dataset(output).cases
    again = case.read(None)[1]
    assert np.array_equal(again["Cord/PRV"].T, block([2])) and again.colour_of(again.value_of("Cord")) == (0, 200, 17)
    _, (row,), output = converted(folder, "--structures", "SpinalCord,liver")
    assert labels_of(output, row) == {"Cord": [2]} and not (result / "structures").exists()
    assert "not drawn: liver" in row["reason"]


def test_two_spellings_in_one_file_are_two_structures(folder, images):
    names = ["Lung-GTV", "Lung GTV", "Parotid_L", "Lt Parotid", "cord", "Cord"]
    save(folder, structure_set(images, {name: [square(2 * number)] for number, name in enumerate(names)}))
    assert outcome(folder)[0] == {name: [number] for number, name in enumerate(names)}


def version(images, number, date, approval="UNAPPROVED", name="liver"):
    return structure_set(images, {name: [square(2 * number)]}, StructureSetDate=date, ApprovalStatus=approval)


def test_the_approved_structure_set_counts_else_the_newest(folder, images):
    save(folder, version(images, 1, "20240105", name="draft"), version(images, 2, "20240103"))
    save(folder, version(images, 3, "20240109", "REJECTED"), structure_set(images, {}, StructureSetDate="20240110"))
    labels, reason = outcome(folder)
    assert labels == {"draft": [1]} and "took the labels from 014.dcm (unapproved, made 2024-01-05" in reason
    checked = slicewise("check", folder)
    assert "took the labels from 014.dcm" in checked.out + checked.err
    labels, reason = outcome(save(folder, version(images, 4, "20240101", "APPROVED")))
    assert labels == {"liver": [4]} and "from 018.dcm (approved" in reason and "left out 014.dcm" in reason


def test_versions_that_nothing_ranks_are_refused_unless_alike(folder, images):
    assert outcome(save(folder, version(images, 1, ""), version(images, 1, "")))[0] == {"liver": [1]}
    status, (row,), _ = converted(save(folder, version(images, 2, "")))
    assert status == 1 and "keep one of the two" in row["reason"]


def test_segs_of_different_structures_combine_and_older_versions_do_not(folder, images):
    for date, masks in {
        "20240101": {"liver": block([1]), "deleted since": block([5])},
        "20240102": {"spleen": block([2])},
        "20240103": {"Liver": block([3])},
    }.items():
        save(folder, segmentation(images, masks, ContentDate=date))
    assert outcome(folder)[0] == {"Liver": [3], "spleen": [2]}


def test_our_own_results_give_way_to_the_clinics_labels(folder, images):
    series = only_series(folder)
    found = Structures((block([7]) + 2 * block([9])).T.astype(np.uint8), series.placement.affine, {1: "liver", 2: "x"})
    write_seg(DerivedMask(series, found, Producer("1", "model")), folder / "seg.dcm")
    write_rtstruct(DerivedMask(series, found, Producer("1", "model")), folder / "rtstruct.dcm")
    assert outcome(folder)[0] == {"liver": [7], "x": [9]}
    assert outcome(save(folder, version(images, 1, "20010101", name="spleen")))[0] == {"spleen": [1]}
    write_seg(DerivedMask(series, found, Producer("1", "model", was_corrected=True)), folder / "seg.dcm")
    assert outcome(folder)[0] == {"liver": [7], "x": [9], "spleen": [1]}


def test_scans_with_only_our_results_or_rejected_labels_are_not_trained_on(tmp_path):
    for number, approval in enumerate(["APPROVED", "UNAPPROVED", "REJECTED"]):
        images = slices(fill=number)
        save(tmp_path / approval, *images, version(images, 1, "20240101", approval))
    series = only_series(save(tmp_path / "segmented", *slices()))
    found = Structures(block([7]).T.astype(np.uint8), series.placement.affine, {1: "liver"})
    write_rtstruct(DerivedMask(series, found, Producer("1", "model")), tmp_path / "result.dcm")
    dataset = contoured_dicom(tmp_path)
    assert len(dataset.cases) == 2 and not dataset.problems
    printed = slicewise("check", tmp_path).out
    assert "only labels were rejected" in printed and f"{series.name}, whose only labels are a slicewise" in printed


def test_a_structure_set_that_is_cut_short_is_named(folder, images):
    path = save(folder, version(images, 1, "20240101", "APPROVED")) / "014.dcm"
    path.write_bytes(path.read_bytes()[:-50])
    status, table, _ = converted(folder)
    assert status == 1 and any("014.dcm" in row["reason"] and "cut short" in row["reason"] for row in table)


@pytest.mark.parametrize("kept", ["series", "images", "contour images", "frame", "roi frame", "study"])
def test_the_series_is_found_by_any_reference(folder, images, kept):
    contours = structure_set(slices(), {"liver": [square(4)]})
    frame, roi = contours.ReferencedFrameOfReferenceSequence[0], contours.StructureSetROISequence[0]
    listed = frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence[0]
    match kept:
        case "series":
            listed.SeriesInstanceUID = images[0].SeriesInstanceUID
        case "images":
            listed.ContourImageSequence = [reference(images[5])]
        case "contour images":
            contours.ROIContourSequence[0].ContourSequence[0].ContourImageSequence = [reference(images[2])]
        case "frame":
            frame.FrameOfReferenceUID = images[0].FrameOfReferenceUID
        case "roi frame":
            roi.ReferencedFrameOfReferenceUID = images[0].FrameOfReferenceUID
        case "study":
            del contours.ReferencedFrameOfReferenceSequence, roi.ReferencedFrameOfReferenceUID
            contours.StudyInstanceUID = images[0].StudyInstanceUID
    _, table, output = converted(save(folder, contours, *slices(range(0, 6, 2))))
    labelled = {row["input"]: labels_of(output, row) for row in table if labels_of(output, row)}
    assert labelled == {images[0].SeriesInstanceUID: {"liver": [2]}}


def test_each_roi_goes_to_the_series_in_its_frame_of_reference(folder, images):
    other, contours = slices(), structure_set(images, {"liver": [square(4)], "lesion": [square(8)]})
    contours.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = other[0].FrameOfReferenceUID
    _, table, output = converted(save(folder, contours, *other))
    assert {row["input"]: labels_of(output, row) for row in table} == {
        images[0].SeriesInstanceUID: {"liver": [2]},
        other[0].SeriesInstanceUID: {"lesion": [4]},
    }


def test_a_stale_frame_of_reference_is_passed_over_unless_another_series_has_it(folder, images):
    other, contours = slices(), structure_set(images, {"liver": [square(4)]})
    contours.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = other[0].FrameOfReferenceUID
    labels, reason = outcome(save(folder, contours))
    assert labels == {"liver": [2]} and "despite another FrameOfReferenceUID" in reason
    _, table, output = converted(save(folder, *other))
    assert [row["input"] for row in table if labels_of(output, row)] == [other[0].SeriesInstanceUID]


def test_labels_go_to_the_phase_that_they_were_drawn_on(folder, images):
    late, drawn = slices(AcquisitionNumber=2, **identity_of(images[0])), square(4)
    drawn.ContourImageSequence = [reference(late[2])]
    _, table, output = converted(save(folder, *late, structure_set([*images, *late], {"liver": [drawn]})))
    assert [row["input"][-2:] for row in table if labels_of(output, row)] == ["-2"]


@pytest.mark.parametrize("kind", ["foreign", "ambiguous", "other patient"])
def test_labels_that_fit_no_series_are_a_reported_problem(folder, images, kind):
    shared = {"FrameOfReferenceUID": images[0].FrameOfReferenceUID} if kind != "foreign" else {}
    patient = "ID8" if kind == "other patient" else "ID7"
    save(folder, structure_set(slices(**shared), {"liver": [square(4)]}, PatientID=patient))
    if kind == "ambiguous":
        save(folder, *slices(**shared))
    status, table, output = converted(folder)
    (failed,) = (row for row in table if row["status"] == "failed")
    assert status == 1 and "014.dcm is unused" in failed["reason"] and not list(output.glob("*/labels.*"))
    checked = slicewise("check", folder)
    assert checked.status == 1 and "014.dcm is unused" in checked.out + checked.err


@pytest.mark.parametrize(
    ("patient", "given", "expected"),
    [
        ("Müller^Erika", ["GTV Müller", "erika_CTV", "ptvmueller", "Liver 12.08.1964"], ["GTV", "CTV", "ptv", "Liver"]),
        ("Smith^John", ["GTV", "GTV (Smith)", "JohnSmith"], ["GTV", "GTV (1)", "ROI 2"]),
        ("Lung^Phantom", ["Lung_L", "LUNGS", "Phantom"], None),
        ("HEAD^NECK-01", ["Femur_Head_L", "Neck nodes", "PTV-01"], None),
        ("Smith=山田^太郎", ["liversmith", "GTV山田"], ["liver", "GTV"]),
        ("Test^Patient", ["Patient", "Testis_L", "Intestine"], None),
        ("Andi^Li", ["Mandible", "Liver", "Lips"], None),
    ],
)
def test_the_patient_is_struck_from_names_but_no_organ_is(tmp_path, patient, given, expected):
    identity = {"PatientName": patient, "PatientBirthDate": "19640812"}
    images = slices(**identity)
    contours = structure_set(images, {name: [square(2 * number)] for number, name in enumerate(given)}, **identity)
    _, (row,), output = converted(save(tmp_path / "in", *images, contours))
    assert labels_of(output, row) == {name: [number] for number, name in enumerate(expected or given)}
    assert all(f"{name}_volume_ml" in row for name in expected or given)


@pytest.mark.parametrize(
    ("name", "patient_id", "shown"),
    [
        ("LUNG1-001", "LUNG1-001", "LUNG1-001"),
        ("Anon^abc_12", "abc_12", "abc_12"),
        ("PHANTOM", "phantom", "phantom"),
        ("Smith^John", "Smith123", "***123"),
    ],
)
def test_an_id_that_the_name_holds_is_not_struck(tmp_path, name, patient_id, shown):
    info = only_series(save(tmp_path, *slices([0, 2], PatientName=name, PatientID=patient_id))).info
    assert info.scrub(f"scan of {patient_id}") == f"scan of {shown}"


def test_a_file_named_after_the_patient_is_not_quoted(folder, images):
    pydicom.dcmwrite(folder / "RS.Doe.Jane.dcm", version(images, 1, "20240102"))
    _, _, output = converted(save(folder, version(images, 2, "20240101"), structure_set(slices(), {})))
    assert "Jane" not in str(rows(output)) and "took the labels from RS.file-" in str(rows(output))


def test_a_copy_with_another_uid_is_harmless(folder, images):
    contours = version(images, 1, "20240102")
    save(folder, contours, contours)
    contours.SOPInstanceUID = generate_uid()
    assert outcome(save(folder, contours))[0] == {"liver": [1]}
