"""Studies of two series on different grids, and the same as aligned channels by nibabel's resampling."""

import nibabel as nib
import numpy as np
from nibabel.processing import resample_from_to
from pydicom import Dataset, uid
from support import edit, reoriented, write_annotated

from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import phantom

_CLASSES = {"CT": uid.CTImageStorage, "MR": uid.MRImageStorage, "PT": uid.PositronEmissionTomographyImageStorage}
_SHAPE, _OTHER_SHAPE = (40, 40, 20), (32, 36, 24)


def write_series(folder, image, seed, description, modality="MR", labels=None, **tags):
    """A series of study `seed`, with an RTSTRUCT if there are `labels`. Returns its UID."""
    own = uid.generate_uid(entropy_srcs=[str(seed), description]) if labels is None else None
    if labels is None:
        phantom.write_series(image, folder, seed)
    else:
        write_annotated(folder, image, labels, seed)
    found = []

    def change(dataset, number):
        dataset.update({"Modality": modality, "SOPClassUID": _CLASSES[modality], "SeriesDescription": description})
        if own:
            dataset.SeriesInstanceUID = own
            dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[own, str(number)])
        dataset.update(tags)
        found.append(dataset.SeriesInstanceUID)

    edit(folder, change)
    return found[0]


def sequences(seed):
    """A sagittal T1 that does not show the lesion, an axial T2 that does, and its label on the T2."""
    (ct, organs), other = (phantom.abdomen(seed, shape) for shape in (_SHAPE, _OTHER_SHAPE))
    lesion = organs.voxels == 1
    t2 = (ct.voxels[0].clip(-200, 200) + 200 + 500 * lesion).astype(np.int16)
    t1, affine = reoriented(other[0].voxels[0].clip(-200, 60) + 200, other[0].affine, (2, 0, 1), (False, False, False))
    labels = Structures(lesion.astype(np.uint8), ct.affine, {1: "lesion"})
    return Volume(t1.astype(np.int16), affine), Volume(t2, ct.affine), labels


def write_mr(folder, seed, is_labelled=False):
    """Returns the UID of the T2."""
    t1, t2, labels = sequences(seed)
    write_series(folder / "t1", t1, seed, "t1_mprage_sag")
    return write_series(folder / "t2", t2, seed, "AX T2 TSE", labels=labels if is_labelled else None)


def aligned(seed):
    """(i, j, k, channels) on the T2's grid, its affine, and the label."""
    t1, t2, labels = sequences(seed)
    moving = nib.Nifti1Image(t1.voxels[0].astype(np.float32), t1.affine)
    moved = resample_from_to(moving, (t2.shape, t2.affine), order=1, mode="nearest").get_fdata(dtype=np.float32)
    return np.stack([moved, t2.voxels[0]], axis=-1), t2.affine, labels.voxels


def write_pet_ct(folder, seed, is_labelled=False, **pet_tags):
    """A CT, and a PET with an SUV of 1 in the body and 20 in the lesion. Returns the UID of the CT."""
    (ct, organs), (coarse, coarse_organs) = (phantom.abdomen(seed, shape) for shape in (_SHAPE, (24, 24, 16)))
    suv = (coarse.voxels[0] > -500) + 19 * (coarse_organs.voxels == 1)
    drug = Dataset()
    drug.RadionuclideTotalDose = 350e6
    tags = {"Units": "BQML", "DecayCorrection": "ADMIN", "PatientWeight": 70, "RescaleSlope": 50}
    tags |= {"RadiopharmaceuticalInformationSequence": [drug], "CorrectedImage": ["DECY", "ATTN"]} | pet_tags
    pet = Volume((100 * suv).astype(np.int16), coarse.affine)
    write_series(folder / "pet", pet, seed, "WB", "PT", **tags)
    write_series(folder / "uncorrected", pet, seed, "WB 2", "PT", **tags | {"CorrectedImage": "DECY"})
    labels = Structures((organs.voxels == 1).astype(np.uint8), ct.affine, {1: "lesion"})
    return write_series(folder / "ct", ct, seed, "Low dose", "CT", labels if is_labelled else None)
