"""Synthetic abdominal CTs with labels, as a Decathlon data set or as DICOM."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from pydicom import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from pydicom.valuerep import format_number_as_ds

from slicewise_data.core.files import atomic_path, write_json
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import AIR_HU, LPS_TO_RAS, Volume
from slicewise_data.dicom.attributes import item
from slicewise_data.formats import write_labels
from slicewise_data.formats.nifti import write_array

# Name, centre and radii in RAS mm, and Hounsfield units.
Organ = tuple[str, tuple[int, int, int], tuple[int, int, int], int]
ORGANS: tuple[Organ, ...] = (
    ("liver", (62, 22, 22), (58, 52, 48), 95),
    ("spleen", (-88, -8, 30), (28, 38, 34), 125),
    ("right_kidney", (52, -52, -32), (22, 22, 40), 175),
    ("left_kidney", (-52, -52, -26), (22, 22, 40), 175),
)
LABELS = {value: name for value, (name, *_) in enumerate(ORGANS, start=1)}
_FIELD_OF_VIEW_MM = (380, 380, 200)


def abdomen(
    seed: int, shape: tuple[int, int, int] = (72, 72, 36), organs: Sequence[Organ] = ORGANS
) -> tuple[Volume, Structures]:
    """Ellipsoid organs in a body with a spine, differing in place, size and contrast from seed to seed."""
    random = np.random.default_rng(seed)
    spacing = np.divide(_FIELD_OF_VIEW_MM, shape) * random.uniform(0.95, 1.05)
    affine = LPS_TO_RAS @ np.diag([*spacing, 1])
    affine[:3, 3] = -affine[:3, :3] @ (np.subtract(shape, 1) / 2)
    axes = [grid * affine[axis, axis] + affine[axis, 3] for axis, grid in enumerate(np.indices(shape, sparse=True))]

    def ellipsoid(centre: Iterable[float], radii: Iterable[float]) -> np.ndarray:
        parts = zip(axes, centre, radii, strict=True)
        squares = (
            ((at - mid - random.normal(0, 3)) / (size * random.uniform(0.88, 1.1))) ** 2 for at, mid, size in parts
        )
        return np.less(sum(squares), 1)

    image, labels = np.full(shape, AIR_HU, np.float32), np.zeros(shape, np.uint8)
    for radii, hounsfield in (((160, 115, 2000), -90), ((140, 98, 2000), 30)):
        image[ellipsoid((0, 0, 0), radii)] = hounsfield
    image[ellipsoid((0, -62, 0), (18, 20, 2000))] = 600
    for value, (_, centre, radii, hounsfield) in enumerate(organs, start=1):
        inside = ellipsoid(centre, radii)
        image[inside], labels[inside] = hounsfield + random.normal(0, 6), value
    image += 15 * random.standard_normal(shape, np.float32)
    names = {value: name for value, (name, *_) in enumerate(organs, start=1)}
    return Volume(image.astype(np.int16), affine, "CT"), Structures(labels, affine, names)


def write_dataset(root: Path, seeds: Iterable[int]) -> None:
    """Write one phantom for each seed, in the Decathlon's layout."""
    pairs = [write_case(root, "Tr", f"phantom_{seed:03d}", *abdomen(seed)) for seed in seeds]
    labels = {0: "background", **LABELS}
    write_json(
        root / "dataset.json", {"name": "synthetic abdomen", "modality": {0: "CT"}, "labels": labels, "training": pairs}
    )


def write_case(root: Path, part: str, name: str, image: Volume, labels: Structures) -> dict[str, str]:
    """Write a scan and its labels into the part `Tr` or `Ts`, and return their entry for dataset.json."""
    pair = {"image": f"images{part}/{name}.nii.gz", "label": f"labels{part}/{name}.nii.gz"}
    with atomic_path(root / pair["image"]) as partial:
        write_array(image.voxels[0], image.affine, partial)
    write_labels(labels, root / pair["label"])
    return pair


def write_series(image: Volume, folder: Path, seed: int, patient: str | None = None) -> str:
    """Write an int16 volume as classic CT slices along its last axis, and return the SeriesInstanceUID."""

    def uid(*parts: object) -> str:
        return generate_uid(entropy_srcs=["slicewise phantom", f"{seed}:", *map(str, parts)])

    def decimals(values: np.ndarray) -> list[str]:
        return [format_number_as_ds(round(float(value), 7)) for value in values.ravel()]

    lps, spacing = LPS_TO_RAS @ image.affine, image.spacing
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(image.voxels[0].T):
        dataset = item(
            SOPClassUID=CTImageStorage,
            SOPInstanceUID=uid("slice", number),
            StudyInstanceUID=uid("study"),
            SeriesInstanceUID=uid("series"),
            FrameOfReferenceUID=uid("frame"),
            PatientName="Synthetic^Phantom",
            PatientID=patient or f"P{seed:04d}",
            StudyDate="20000101",
            StudyTime="120000",
            StudyID="1",
            Modality="CT",
            ImageType=["DERIVED", "SECONDARY", "AXIAL"],
            SeriesDescription="Drawn abdomen",
            SeriesNumber=1,
            InstanceNumber=number + 1,
            ImagePositionPatient=decimals(lps[:3] @ [0, 0, number, 1]),
            ImageOrientationPatient=decimals((lps[:3, :2] / spacing[:2]).T),
            PixelSpacing=decimals(spacing[1::-1]),
            SliceThickness=decimals(spacing)[2],
            RescaleSlope=1,
            RescaleIntercept=0,
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.save_as(folder / f"{number:04d}.dcm", enforce_file_format=True)
    return uid("series")
