"""Small series, RTSTRUCTs and SEGs, built with pydicom and highdicom and none of the product's code."""

import shutil
import subprocess
from copy import deepcopy

import highdicom as hd
import numpy as np
import pydicom
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.sr.codedict import codes
from support import rows, slicewise, tool

from slicewise_data.datasets.inputs import find_inputs

# Slices, rows and columns. In an axial series, pixel (row, column) lies at x = column and y = row, in mm.
SHAPE = (14, 24, 26)


def dataset(**attributes):
    made = Dataset()
    made.update(attributes)
    return made


def text(numbers):
    return [f"{number:.5f}" for number in np.ravel(numbers)]


def stored_object(sop_class, modality, **attributes):
    made = dataset(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), Modality=modality, PatientID="ID7")
    made.update(dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyTime"], ""))
    made.update({"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Doe^Jane", "StudyDate": "20240301"} | attributes)
    made.file_meta = FileMetaDataset(dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    made.file_meta.MediaStorageSOPClassUID, made.file_meta.MediaStorageSOPInstanceUID = sop_class, uid.generate_uid()
    made.preamble = bytes(128)
    return made


def slices(levels=range(0, 28, 2), turn=None, matrix=SHAPE[1:], fill=0, **attributes):
    """A CT series. The columns of `turn` are the directions along a row, down a column and across the slices."""
    turn = np.eye(3) if turn is None else turn
    shared = {name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    shared |= {"ImageOrientationPatient": text(turn.T[:2]), "PixelSpacing": [1, 1], "SliceThickness": 2} | attributes
    images = []
    for level in levels:
        image = stored_object(uid.CTImageStorage, "CT", ImagePositionPatient=text(level * turn[:, 2]), **shared)
        image.set_pixel_data(np.full(matrix, fill, np.int16), "MONOCHROME2", 16, generate_instance_uid=False)
        images.append(image)
    return images


def identity_of(image):
    keywords = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    return {keyword: image[keyword].value for keyword in keywords}


def enhanced(levels, groups_by_volume):
    """One multi-frame image with a volume for each dictionary of functional groups. Volume n holds the value n."""
    (image,) = slices([0], SOPClassUID=uid.EnhancedCTImageStorage)
    image.PerFrameFunctionalGroupsSequence = [
        dataset(PlanePositionSequence=[dataset(ImagePositionPatient=[0, 0, level])], **deepcopy(groups))
        for groups in groups_by_volume
        for level in levels
    ]
    values = np.repeat(np.arange(len(groups_by_volume), dtype=np.int16), len(levels))
    image.set_pixel_data(values[:, None, None] + np.zeros(SHAPE[1:], np.int16), "MONOCHROME2", 16)
    return image


def square(z, low=4.5, high=14.5, kind="CLOSED_PLANAR"):
    return contour([(low, low, z), (high, low, z), (high, high, z), (low, high, z)], kind)


def contour(points, kind="CLOSED_PLANAR"):
    return dataset(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=text(points))


def block(levels, low=5, high=15):
    """The mask that `square` gives on these slices, as (slices, rows, columns)."""
    mask = np.zeros(SHAPE, bool)
    mask[list(levels), low:high, low:high] = True
    return mask


def reference(image):
    return dataset(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID)


def structure_set(images, contours_by_name, **attributes):
    first = images[0]
    series = dataset(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=list(map(reference, images)))
    study = dataset(ReferencedSOPInstanceUID=first.StudyInstanceUID, RTReferencedSeriesSequence=[series])
    own = {"StudyInstanceUID": first.StudyInstanceUID, "SeriesInstanceUID": uid.generate_uid()} | attributes
    return stored_object(
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            dataset(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=first.FrameOfReferenceUID)
            for number, name in enumerate(contours_by_name)
        ],
        ROIContourSequence=[
            dataset(ReferencedROINumber=number, ContourSequence=contours)
            for number, contours in enumerate(contours_by_name.values())
        ],
        **own,
    )


def segmentation(images, masks_by_name, kind="BINARY", **attributes):
    segments = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks_by_name, start=1)
    ]
    made = hd.seg.Segmentation(
        images,
        np.stack(list(masks_by_name.values()), axis=-1),
        kind,
        segments,
        series_instance_uid=uid.generate_uid(),
        series_number=5,
        sop_instance_uid=uid.generate_uid(),
        instance_number=1,
        manufacturer="clinic",
        manufacturer_model_name="editor",
        software_versions="1",
        device_serial_number="1",
    )
    made.update(attributes)
    made.preamble = bytes(128)
    return made


def save(folder, *objects):
    folder.mkdir(parents=True, exist_ok=True)
    start = len(list(folder.iterdir()))
    for number, made in enumerate(objects, start):
        pydicom.dcmwrite(folder / f"{number:03d}.dcm", made)
    return folder


def only_series(folder):
    (series,) = (item.series for item in find_inputs(folder) if item.series)
    return series


def converted(folder, *options):
    """The exit status, the rows that are not skipped, and the output folder."""
    output = folder.parent / "out"
    shutil.rmtree(output, ignore_errors=True)
    result = slicewise("convert", folder, "--output_dir", output, *options)
    return result.status, [row for row in rows(output) if row["status"] != "skipped"], output


def validator_errors(path):
    report = subprocess.run([tool("dciodvfy"), path], capture_output=True, text=True, errors="replace").stderr
    assert report
    return [line for line in report.splitlines() if line.startswith("Error")]
