"""Headers whose geometry is missing, contradicts itself or is in other units, and headers that lie about their size."""

import gzip
import io
import struct
import zipfile
import zlib

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support import python, reoriented, rows, save_nifti, slicewise

from slicewise_data.core.errors import InputError
from slicewise_data.datasets import open_dataset
from slicewise_data.formats import read_labels, read_volume

SHAPE = (12, 12, 6)
SCAN = np.random.default_rng(0).integers(1, 200, SHAPE).astype(np.uint8)
LABEL = np.zeros(SHAPE, np.uint8)
LABEL[2:5, 3:9, 1:4] = 1
AFFINE = nib.affines.from_matvec(np.diag([-3.0, -3, 4]), [16, 17, -9])
DIRECTIONS = "space directions: (2,0,0) (0,3,0) (0,0,4)"


def nifti(path, sform=None, qform=None, array=SCAN, **fields):
    image = nib.Nifti1Image(array, None)
    image.set_qform(qform, code=int(qform is not None))
    header = image.header
    header.set_sform(sform, code=int(sform is not None))
    header["vox_offset"] = 352
    for name, value in fields.items():
        header[name] = [1, *value, 1, 1, 1, 1] if name == "pixdim" else value
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.binaryblock + bytes(4) + array.tobytes("F"))
    return path


def nrrd(path, *lines, array=SCAN, sizes="12 12 6", encoding="raw", data=None):
    header = ["NRRD0004", "type: uint8", "dimension: 3", f"sizes: {sizes}", f"encoding: {encoding}", *lines, "", ""]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join(header).encode() + (array.tobytes("F") if data is None else data))
    return path


def mha(path, *lines, array=SCAN, sizes="12 12 6", data=None, file="LOCAL"):
    header = ["ObjectType = Image", "NDims = 3", f"DimSize = {sizes}", "ElementType = MET_UCHAR", *lines]
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "\n".join([*header, f"ElementDataFile = {file}", ""])
    path.write_bytes(text.encode() + (array.tobytes("F") if data is None else data))
    return path


def compressed_mha(path, data, **options):
    return mha(path, "CompressedData = True", f"CompressedDataSize = {len(data)}", data=data, **options)


def in_unit(unit):
    return lambda at: nrrd(at / "a.nrrd", "space: LPS", DIRECTIONS, f'space units: "{unit}" "{unit}" "{unit}"')


SIZED = "ElementSpacing = 2 3 4"
UPRIGHT = "TransformMatrix = 1 0 0 0 1 0 0 0 1"
MM = np.diag([2.0, 3, 4, 1])
ORIENTED = {
    "sform of unit steps": (1, lambda at: nifti(at / "a.nii", np.eye(4), pixdim=(2, 3, 4))),
    "pixdim of ones": (1, lambda at: nifti(at / "a.nii", MM, pixdim=(1, 1, 1))),
    "pixdim of zeros": (1, lambda at: nifti(at / "a.nii", MM, MM, pixdim=(0, 0, 0))),
    "empty sform": (1, lambda at: nifti(at / "a.nii", np.zeros((4, 4)), MM)),
    "nifti in metres": (1, lambda at: nifti(at / "a.nii", None, np.diag([0.002, 0.003, 0.004, 1]), xyzt_units=1 + 8)),
    "millimetres called metres": (1, lambda at: nifti(at / "a.nii", None, MM, xyzt_units=1)),
    "nifti in microns": (0.001, lambda at: nifti(at / "a.nii", None, MM, xyzt_units=3)),
    "nrrd in microns": (0.001, in_unit("microns")),
    "nrrd in µm": (0.001, in_unit("µm")),
    "nrrd in cm": (10, in_unit("cm")),
    "mha in cm": (10, lambda at: mha(at / "a.mha", SIZED, UPRIGHT, "DistanceUnits = cm")),
    "letters alone": (1, lambda at: mha(at / "a.mha", SIZED, "AnatomicalOrientation = RAI")),
    "sizes twice": (1, lambda at: mha(at / "a.mha", SIZED, "TransformMatrix = 2 0 0 0 3 0 0 0 4")),
}


@pytest.mark.parametrize("kind", ORIENTED)
def test_the_one_sensible_voxel_size_is_taken(kind, tmp_path):
    scale, write = ORIENTED[kind]
    volume = read_volume(write(tmp_path))
    assert volume.space == "patient" and np.array_equal(volume.voxels[0], SCAN)
    assert np.allclose(volume.spacing, np.multiply(scale, (2, 3, 4)))


def test_units_scale_the_origin_too(tmp_path):
    lines = ["space: RAS", "space directions: (.002,0,0) (0,.003,0) (0,0,.004)", "space origin: (.1,0,0)"]
    volume = read_volume(nrrd(tmp_path / "a.nrrd", *lines, 'space units: "m" "m" "m"'))
    assert np.allclose(volume.affine, MM + 100 * np.eye(4, k=3))


UNORIENTED = {
    "no forms": lambda path, array: nifti(path.with_suffix(".nii"), array=array, pixdim=(2, 3, 4)),
    "no sizes": lambda path, array: nifti(path.with_suffix(".nii"), None, MM, array, pixdim=(0, 0, 0)),
    "bare nrrd": lambda path, array: nrrd(path.with_suffix(".nrrd"), "spacings: 2 3 4", array=array),
    "no directions": lambda path, array: nrrd(path.with_suffix(".nrrd"), "space: RAS", array=array),
    "no space": lambda path, array: nrrd(path.with_suffix(".nrrd"), "space dimension: 3", DIRECTIONS, array=array),
    "no matrix": lambda path, array: mha(path.with_suffix(".mha"), SIZED, array=array),
    "no spacing": lambda path, array: mha(path.with_suffix(".mha"), UPRIGHT, array=array),
}


@pytest.mark.parametrize("kind", UNORIENTED)
def test_a_file_without_orientation_is_an_array_and_stays_one(kind, tmp_path):
    path = UNORIENTED[kind](tmp_path / "in/a", SCAN)
    assert read_volume(path).space == read_labels(path).space == "array"
    slicewise("convert", tmp_path / "in", "--output_dir", tmp_path / "out").succeeded()
    converted = read_volume(tmp_path / "out/a.nii.gz")
    assert converted.space == "array" and np.allclose(converted.affine, read_volume(path).affine)


CONTRADICTORY = {
    "sform but": lambda at: nifti(at / "a.nii", MM, pixdim=(2, 3, 8)),
    "AnatomicalOrientation": lambda at: mha(at / "a.mha", SIZED, UPRIGHT, "AnatomicalOrientation = LPI"),
    "different voxel sizes": lambda at: mha(at / "a.mha", SIZED, "TransformMatrix = 5 0 0 0 5 0 0 0 5"),
    "furlongs": in_unit("furlongs"),
    "direction vector": lambda at: nrrd(at / "a.nrrd", "space: LPS", DIRECTIONS, "spacings: 1 1 1"),
}


@pytest.mark.parametrize("words", CONTRADICTORY)
def test_two_readings_are_refused_by_name(words, tmp_path):
    path = CONTRADICTORY[words](tmp_path / "in")
    assert slicewise("convert", tmp_path / "in", "--output_dir", tmp_path / "out").status == 1
    (row,) = rows(tmp_path / "out")
    assert words in row["reason"] and path.name in row["reason"] and "0x" not in row["reason"]


def placed(root):
    save_nifti(SCAN, AFFINE, root / "images/a.nii.gz")
    return open_dataset(root).cases[0].read(None)[1]


LOST = {
    "identity": np.eye(4),
    "ITK's identity": np.diag([-1.0, -1, 1, 1]),
    "spacing alone": np.diag([3.0, 3, 4, 1]),
    "no origin": AFFINE * [1, 1, 1, 0] + np.diag([0, 0, 0, 1]),
    "no spacing": AFFINE / [3, 3, 4, 1],
}


@pytest.mark.parametrize("kind", [*LOST, *UNORIENTED])
def test_a_label_that_lost_its_geometry_is_taken_voxel_for_voxel(kind, tmp_path):
    if kind in LOST:
        save_nifti(LABEL, LOST[kind], tmp_path / "labels/a.nii.gz")
    else:
        UNORIENTED[kind](tmp_path / "labels/a", LABEL)
    labels = placed(tmp_path)
    assert np.array_equal(labels.voxels, LABEL) and "voxel for voxel" in labels.notes[-1]


def test_a_label_of_the_same_shape_keeps_a_geometry_of_its_own(tmp_path):
    path = tmp_path / "labels/a.nii.gz"
    save_nifti(*reoriented(LABEL, AFFINE, (1, 0, 2), (True, False, True)), path)
    assert np.array_equal(placed(tmp_path).voxels, LABEL)
    save_nifti(LABEL, AFFINE @ (np.eye(4) + 2 * np.eye(4, k=3)), path)
    assert np.array_equal(placed(tmp_path).voxels, np.roll(LABEL, 2, axis=0))
    save_nifti(LABEL, AFFINE * [0.5, 0.5, 1, 1], path)
    with pytest.raises(InputError, match=r"voxels of 1\.5 x 1\.5 x 4 mm where the image has 3 x 3 x 4"):
        placed(tmp_path)
    save_nifti(LABEL[1:], None, path)
    with pytest.raises(InputError, match="orientation"):
        placed(tmp_path)


@pytest.mark.parametrize("name", ["a.nhdr", "a.mhd"])
@pytest.mark.parametrize("compress", [False, True])
def test_detached_data_is_read_and_missed(name, compress, tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(SCAN.T), tmp_path / name, compress)
    assert np.array_equal(read_volume(tmp_path / name).voxels[0], SCAN)
    (data,) = (path for path in tmp_path.iterdir() if path.name != name)
    data.unlink()
    with pytest.raises(InputError, match=f"{data.name}, which is missing"):
        read_volume(tmp_path / name)


def test_a_damaged_compressed_metaimage_is_not_read_as_noise(tmp_path):
    whole = zlib.compress(SCAN.tobytes("F"))
    assert np.array_equal(read_volume(compressed_mha(tmp_path / "a.mha", whole)).voxels[0], SCAN)
    flipped = whole[:400] + bytes([whole[400] ^ 1]) + whole[401:]
    for data in (whole[:300], zlib.compress(b"short"), flipped):
        with pytest.raises(InputError, match=r"a\.mha"):
            read_volume(compressed_mha(tmp_path / "a.mha", data))


def write_false_claims(folder):
    huge, few = "1200 1200 1200", bytes(99)
    nrrd(folder / "raw.nrrd", sizes=huge, data=few)
    nrrd(folder / "text.nrrd", sizes=huge, encoding="text", data=b"1 2")
    nrrd(folder / "gzip.nrrd", sizes=huge, encoding="gzip", data=gzip.compress(few))
    nrrd(folder / "padded.nrrd", sizes=huge, encoding="gzip", data=gzip.compress(bytes(2**21), 0))
    nrrd(folder / "bzip2.nrrd", sizes=huge, encoding="bzip2", data=few)
    mha(folder / "raw.mha", sizes=huge, data=few)
    mha(folder / "detached.mhd", sizes=huge, data=b"", file="raw.mha")
    compressed_mha(folder / "zlib.mha", zlib.compress(few), sizes=huge)
    plain = nifti(folder / "plain.nii", dim=[3, 1200, 1200, 1200, 1, 1, 1, 1])
    (folder / "packed.nii.gz").write_bytes(gzip.compress(plain.read_bytes()))
    with zipfile.ZipFile(folder / "slices.npz", "w") as archive, archive.open("image.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|u1", "fortran_order": False, "shape": (1200,) * 3})
    with h5py.File(folder / "unwritten.h5", "w") as file:
        file.create_dataset("image", (1200,) * 3, np.uint8, fillvalue=1, chunks=True)
    for suffix, marker, skip, layout in (("jpg", b"\xff\xc0", 5, ">HH"), ("bmp", b"BM", 18, "<II")):
        Image.new("RGB", (8, 8)).save(stream := io.BytesIO(), Image.registered_extensions()[f".{suffix}"])
        data = bytearray(stream.getvalue())
        struct.pack_into(layout, data, data.index(marker) + skip, 13_000, 13_000)
        (folder / f"wide.{suffix}").write_bytes(data)


def test_false_claims_fail_in_little_memory(tmp_path):
    write_false_claims(tmp_path)
    # The libraries allocate outside Python, so a process of its own watches its resident size.
    code = f"""
import pathlib, threading, time, psutil
from slicewise_data import formats
peak = 0
def watch():
    global peak
    while True:
        peak = max(peak, psutil.Process().memory_info().rss)
        time.sleep(0.005)
threading.Thread(target=watch, daemon=True).start()
for path in pathlib.Path({str(tmp_path)!r}).iterdir():
    try:
        formats.read_volume(path)
    except Exception as error:
        print(type(error).__name__, error)
print(peak)
"""
    *errors, peak = python("-c", code).succeeded().out.splitlines()
    assert len(errors) == len(list(tmp_path.iterdir())) and int(peak) < 400e6
    assert all(error.startswith("InputError") and ("cut short" in error or "bzip2" in error) for error in errors)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha", ".npz", ".h5", ".png", ".tif"])
@pytest.mark.parametrize("content", [None, b"", b"not an image\n" * 60, b"NRRD0004\ntype: what\n\n"])
def test_errors_name_the_file_and_not_its_folder(suffix, content, tmp_path):
    path = tmp_path / "Doe  Jane's" / f"scan{suffix}"
    path.parent.mkdir()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=path.name) as caught:
        read_volume(path)
    assert "Jane" not in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("content", ["{", '{"training": 3}', '{"training": [{"image": "a.nii", "label": "b.nii"}]}'])
def test_errors_in_a_description_name_no_folder(content, tmp_path):
    (root := tmp_path / "Doe_Jane").mkdir()
    (root / "dataset.json").write_text(content)
    result = slicewise("check", root, "--output_dir", tmp_path / "out")
    assert result.status == 1 and result.err.strip() and "Jane" not in result.err
