"""Random structures on random grids come back unchanged from each format that can hold them."""

import json
import ntpath
import unicodedata

import nibabel as nib
import nrrd
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import save_nifti

from slicewise_data import formats
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.datasets import open_dataset

PLAIN_NAMES = ["liver", "Lung-GTV", "Lung GTV", "Cord +0.3cm", "Gefäß", "肝臓", "PTV_41.4", "lt lung", "a=b"]
AWKWARD_NAMES = [
    "LIVER",
    "a/b",
    "a\\b",
    "a:b",
    "a_b",
    "..",
    "CON",
    "nul.1",
    "x" * 300,
    "x" * 301,
    "Gefa\u0308ß",
    "a\nb",
]


def random_structures(seed, names, slices=None):
    random = np.random.default_rng(seed)
    shape = (*random.integers(2, 14, 2).tolist(), slices or int(random.integers(1, 9)))
    axes = Rotation.random(rng=random).as_matrix() * random.uniform(0.3, 5, 3) * random.choice([-1, 1], 3)
    if seed % 4 == 3:
        axes[:, 2] += 0.2 * axes[:, 1]
    chosen = random.choice(names, random.integers(1, len(names) + 1), replace=False).tolist()
    masks = {name: random.random(shape) < random.choice([0, 0.05, 0.4, 1]) for name in chosen}
    traits = {name: Traits(colour=tuple(random.bytes(3)), type=random.choice(["PTV", None])) for name in chosen}
    affine = nib.affines.from_matvec(axes, random.uniform(-300, 300, 3))
    return Structures.from_masks(masks.items(), shape, affine, traits), masks


def assert_same(found, original, masks, with_traits=True):
    values = {name: value for value, name in found.names.items()}
    assert values.keys() == masks.keys() and np.allclose(found.affine, original.affine, atol=1e-3)
    for value, name in original.names.items():
        assert np.array_equal(found[values[name]], masks[name])
        assert not with_traits or found.traits[values[name]] == original.traits[value]


def only_case(root, labels):
    save_nifti(np.zeros(labels.shape, np.int16), labels.affine, root / "case/image.nii.gz")
    dataset = open_dataset(root)
    assert not dataset.problems
    return dataset.cases[0].read(None)[1]


@pytest.mark.parametrize("seed", range(16))
def test_overlapping_structures_come_back_whole(seed, tmp_path):
    labels, masks = random_structures(seed, PLAIN_NAMES + AWKWARD_NAMES)
    formats.write_labels(labels, tmp_path / "a.seg.nrrd")
    assert_same(formats.read_labels(tmp_path / "a.seg.nrrd"), labels, masks)

    case = tmp_path / "converted/case"
    formats.write_labels(labels, case / "labels.nii.gz")
    (case / "labels.json").write_text(json.dumps(labels.names))
    formats.write_traits(labels, case / formats.TRAITS_FILE)
    if len(labels.layers) > 1:
        formats.write_structures(labels, case / "structures")
    assert_same(only_case(case.parent, labels), labels, masks)

    labels, masks = random_structures(seed, PLAIN_NAMES)
    formats.write_structures(labels, tmp_path / "files/case/structures")
    assert_same(only_case(tmp_path / "files", labels), labels, masks, with_traits=False)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha", ".png", ".tif", ".bmp", ".gif"])
def test_label_maps_come_back_unchanged(suffix, tmp_path):
    is_picture = formats.format_of(path := tmp_path / f"a{suffix}") == "pictures"
    for seed in range(24):
        labels, _ = random_structures(seed, PLAIN_NAMES, slices=1 if is_picture else None)
        values = labels.voxels.astype(np.uint16) * 300 if seed % 2 and not is_picture else labels.voxels
        formats.write_labels(Structures(values, labels.affine), path)
        found = formats.read_labels(path)
        assert np.array_equal(found.voxels, values)
        assert is_picture or (found.space == "patient" and np.allclose(found.affine, labels.affine, atol=1e-3))


def test_another_reader_finds_slicers_fields(tmp_path):
    organ = np.zeros((6, 5, 4), bool)
    organ[1:5, 1:4, :3] = True
    tumour = organ & (np.arange(4) == 1)
    traits = {"tumour": Traits(colour=(255, 0, 51))}
    labels = Structures.from_masks([("organ", organ), ("tumour", tumour)], organ.shape, np.diag([1.0, 2, 3, 1]), traits)
    formats.write_labels(labels, tmp_path / "a.seg.nrrd")
    layers, header = nrrd.read(str(tmp_path / "a.seg.nrrd"))
    for number, (name, mask) in enumerate((("organ", organ), ("tumour", tumour))):
        layer, value = (int(header[f"Segment{number}_{key}"]) for key in ("Layer", "LabelValue"))
        assert header[f"Segment{number}_Name"] == name and np.array_equal(layers[layer] == value, mask)
    assert [float(part) for part in header["Segment1_Color"].split()] == [1, 0, 0.2]
    assert header["Segment1_Extent"] == "1 4 1 3 1 1"
    assert header["space"] == "left-posterior-superior"
    assert np.array_equal(header["space directions"][1:], np.diag([-1, -2, 3]))


def test_structure_files_are_safe_distinct_and_near_their_names():
    names = dict(enumerate([*AWKWARD_NAMES, *PLAIN_NAMES, "", "é" * 200, "\ud800", "a_b_2"], start=1))
    files = formats.structure_files(names, "structures")
    assert len({unicodedata.normalize("NFD", file).casefold() for file in files.values()}) == len(names)
    for value, file in files.items():
        folder, name = file.split("/")
        assert folder == "structures" and not ntpath.isreserved(name) and name[0] != "." and len(name.encode()) < 255
        if names[value] in ("Cord +0.3cm", "肝臓", "Lung-GTV", "Lung GTV", "a_b", "a_b_2"):
            assert name == f"{names[value]}.nii.gz"
