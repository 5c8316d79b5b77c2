"""Rewrites the head and neck data set as a planning system would export it, to train on beside the clean one.

    python planning_export.py HEAD_NECK EXPORT

Each organ has three spellings. Each scan also gets a body outline, a couch and a 5 mm margin round the cord, and beside
its approved structure set a newer, unapproved draft that is 12 mm off. Patients keep their names, and so the split.
"""

import sys
from pathlib import Path

import numpy as np
import pydicom
from scipy import ndimage

from slicewise_data.core.structures import Structures
from slicewise_data.datasets import open_dataset, phantom
from slicewise_data.datasets.inputs import find_inputs
from slicewise_data.dicom.derived import DerivedMask, Producer
from slicewise_data.dicom.rtstruct_writer import write_rtstruct

SPELLINGS = {
    "brainstem": ("Brainstem", "BRAIN_STEM", "Brain Stem"),
    "spinal_cord": ("SpinalCord", "Cord", "SPINAL CORD"),
    "right_parotid": ("Parotid_R", "Rt Parotid", "R_PAROTID"),
    "left_parotid": ("Parotid_L", "Lt Parotid", "L_PAROTID"),
    "mandible": ("Bone_Mandible", "Mandible", "MANDIBLE"),
}


def clinical_masks(image, labels, names, number):
    for value, name in names.items():
        mask = labels[value]
        if mask.any():
            yield SPELLINGS[name][(number + value) % 3], mask
        if mask.any() and name == "spinal_cord":
            yield "Cord +0.5cm", ndimage.distance_transform_edt(~mask, image.spacing) <= 5.5
    in_plane = np.ones((3, 3, 1))
    yield "BODY", ndimage.binary_fill_holes(image.voxels[0] > -500, in_plane) | (labels.voxels > 0)
    couch = np.zeros(image.shape, bool)
    couch[10:-10, -6:-2] = True
    yield "CouchSurface", couch


def write_structure_set(series, structures, path, status, date):
    write_rtstruct(DerivedMask(series, structures, Producer("0", status)), path)
    dataset = pydicom.dcmread(path)
    dataset.Manufacturer, dataset.ApprovalStatus, dataset.StructureSetDate = "A planning system", status, date
    for roi in dataset.StructureSetROISequence:
        roi.ROIGenerationAlgorithm = "MANUAL"
    dataset.save_as(path)


def main(source, export):
    dataset = open_dataset(source)
    for number, case in enumerate(dataset.cases):
        (image, labels), folder = case.read(None), export / case.name
        image.voxels = image.voxels.astype(np.int16)
        phantom.write_series(image, folder, number, case.patient)
        (item,) = find_inputs(folder)
        masks = dict(clinical_masks(image, labels, dataset.names, number))
        drafts = {name: np.roll(mask, 3, axis=0) for name, mask in masks.items()}
        for drawn, status, date in ((masks, "APPROVED", "20000102"), (drafts, "UNAPPROVED", "20000103")):
            structures = Structures.from_masks(drawn.items(), image.shape, image.affine)
            write_structure_set(item.series, structures, folder / f"RS.{date}.dcm", status, date)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
