"""Data sets as they are published: divided into parts, with several folders of masks, and with masks in colour."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import rows, slicewise

from slicewise_data.core.errors import InputError
from slicewise_data.datasets import open_dataset
from slicewise_data.datasets.survey import read_as, survey

FIRST, SECOND = np.zeros((2, 20, 24), np.uint8)
FIRST[2:9, 3:12], SECOND[12:18, 10:20] = 1, 1
RED, BLUE, WHITE = (250, 50, 83), (51, 221, 255), (255, 255, 255)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.uint8(pixels))).save(path)


def write(root, image, label, names="01", mask=FIRST * 255):
    for name in names:
        save(root / image.format(name), np.random.default_rng(list(image.format(name).encode())).random((20, 24)) * 255)
        save(root / label.format(name), mask)


def parts(root):
    dataset = open_dataset(root)
    assert not dataset.problems
    training = [case.name for case in dataset.cases if case.name not in dataset.validation_names]
    return training, dataset.validation_names, [case.name for case in dataset.test_cases]


@pytest.mark.parametrize(
    ("image", "label", "folders"),
    [
        ("{0}/images/{{}}.jpg", "{0}/masks/{{}}.jpg", ("train", "validation", "test")),
        ("{0}/{{}}/image.png", "{0}/{{}}/mask.png", ("Training", "Val", "test_set")),
        ("images/{0}/{{}}.png", "annotations/{0}/{{}}.png", ("train", "valid", "testing")),
        ("images{0}/{{}}.png", "labels{0}/{{}}.png", ("Tr", "Va", "Ts")),
    ],
)
def test_a_data_sets_own_parts_are_kept(image, label, folders, tmp_path):
    for folder, names in zip(folders, ("012", "01", "0"), strict=True):
        write(tmp_path, image.format(folder), label.format(folder), names)
    assert parts(tmp_path) == (["0", "1", "2"], ["validation/0", "validation/1"], ["0"])
    assert len({case.patient for case in open_dataset(tmp_path).cases}) == 5


def test_lists_and_tables_keep_their_parts(tmp_path):
    write(tmp_path, "x/{}.png", "y/{}.png", "abc")
    splits = {"training": "a", "validation": "b", "test": "c"}
    lists = {part: [{"image": f"x/{name}.png", "label": f"y/{name}.png"}] for part, name in splits.items()}
    (tmp_path / "list.json").write_text(json.dumps(lists))
    lines = ["image,label,split", *(f"x/{name}.png,y/{name}.png,{part}" for part, name in splits.items())]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    assert parts(tmp_path / "list.json") == parts(tmp_path / "table.csv") == (["a"], ["b"], ["c"])


def test_a_misnamed_test_label_is_reported(tmp_path):
    write(root := tmp_path / "in", "imagesTr/{}.png", "labelsTr/{}.png")
    write(root, "imagesTs/{}.png", "labelsTs/{}.png", "78")
    shutil.copytree(root / "labelsTs", tmp_path / "masks")
    (root / "labelsTs/8.png").rename(root / "labelsTs/eight.png")
    for command in (["check", root], ["evaluate", tmp_path / "masks", "--dataset_dir", root]):
        result = slicewise(*command, "--output_dir", tmp_path / "out")
        assert result.status == 1 and "no image for eight.png" in result.err


@pytest.mark.parametrize("label", ["1st_manual/{}_manual1.gif", "doctor/drawn-{}-final.png", "GT/{}_gt_mask.png"])
def test_labels_pair_under_any_name(label, tmp_path):
    write(tmp_path, "images/{}_training.tif", label, ["21", "22"])
    write(tmp_path, "images/{}_training.tif", "predictions/{}.png", ["21", "22"])
    shutil.copytree(tmp_path / "images", tmp_path / "enhanced")
    cases = open_dataset(tmp_path).cases
    assert [case.files[-1] for case in cases] == [tmp_path / label.format(name) for name in ("21", "22")]


def test_the_user_chooses_between_labels_and_fields_of_view(tmp_path):
    root = tmp_path / "DRIVE"
    for part, names in (("training", ["21", "22"]), ("test", ["01"])):
        image = f"images/{{}}_{part}.tif"
        write(root / part, image, "1st_manual/{}_manual1.gif", names)
        write(root / part, image, f"mask/{{}}_{part}_mask.gif", names, (FIRST | SECOND) * 255)
    slicewise("check", root, "--output_dir", tmp_path / "out").refused("1st_manual/ and mask/", "give", status=1)
    save(tmp_path / "found/01_test.png", FIRST)
    chosen = root / "training/1st_manual"
    assert parts(chosen) == (["21_training", "22_training"], [], ["01_test"])
    slicewise("evaluate", tmp_path / "found", "--dataset_dir", chosen, "--output_dir", tmp_path / "out").succeeded()
    assert [float(row["dice"]) for row in rows(tmp_path / "out/summary.csv")] == [1]


def painted(*structures):
    return sum((mask[..., None] * np.array(colour) for mask, colour in structures), np.zeros((20, 24, 3)))


def read_all(root, *masks):
    """Each case's structures that have pixels, by name, and the colour of each name."""
    for name, mask in enumerate(masks):
        write(root, "images/{}.png", "masks/{}.png", [name], mask)
    dataset = open_dataset(root)
    surveyed = survey(dataset)
    assert not surveyed.problems
    cases = [read_as(case, surveyed.labels, surveyed.traits)[1] for case in dataset.cases]
    found = [{surveyed.labels[value]: int(labels[value].sum()) for value in labels.boxes} for labels in cases]
    return found, {surveyed.labels[value]: traits.colour for value, traits in surveyed.traits.items()}


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_is_one_structure_in_every_file(mode, tmp_path):
    masks = [painted((FIRST, RED), (SECOND, BLUE)), painted((SECOND, RED)), painted((FIRST, WHITE)), painted()]
    pictures = [Image.fromarray(np.uint8(mask)) for mask in masks]
    found, colours = read_all(tmp_path, *(each.quantize() if mode == "P" else each.convert(mode) for each in pictures))
    red, blue, white = "colour_fa3253", "colour_33ddff", "colour_ffffff"
    assert found == [{red: 63, blue: 60}, {red: 60}, {white: 63}, {}]
    assert colours == {red: RED, blue: BLUE, white: WHITE}


def test_labelmap_names_the_colours(tmp_path):
    lines = ["# label:color_rgb:parts:actions", "background:0,0,0::", "polyp:250,50,83::", "Gefäß:51,221,255::"]
    (tmp_path / "labelmap.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    found, colours = read_all(tmp_path, painted((FIRST, RED), (SECOND, BLUE)), painted((SECOND, RED)))
    assert found == [{"polyp": 63, "Gefäß": 60}, {"polyp": 60}] and colours == {"polyp": RED, "Gefäß": BLUE}


def test_white_alone_keeps_its_value_among_grey_classes(tmp_path):
    found, _ = read_all(tmp_path, FIRST * 128 + SECOND * 255, FIRST * 255)
    assert found == [{"label_128": 63, "label_255": 60}, {"label_255": 63}]


def test_a_mask_may_be_drawn_in_transparency(tmp_path):
    found, _ = read_all(tmp_path, FIRST[..., None] * [0, 0, 0, 255], np.dstack([painted() + 255, SECOND * 255]))
    assert found == [{"foreground": 63}, {"foreground": 60}]


def test_smoothed_colours_are_refused(tmp_path):
    blended = Image.fromarray(np.uint8(painted((FIRST, RED), (SECOND, BLUE)))).rotate(10, Image.Resampling.BILINEAR)
    write(tmp_path, "images/{}.png", "masks/{}.png", "0", blended)
    with pytest.raises(InputError, match="smoothed edges"):
        open_dataset(tmp_path).cases[0].read(None)


def test_a_shared_palette_keeps_its_indices_even_where_they_are_grey(tmp_path):
    masks = [Image.fromarray(FIRST + 2 * SECOND), Image.fromarray(2 * FIRST)]
    for mask in masks:
        mask.putpalette([0, 0, 0, *RED, 128, 128, 128])
    assert read_all(tmp_path, *masks)[0] == [{"label_1": 63, "label_2": 60}, {"label_2": 63}]
