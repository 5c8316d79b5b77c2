import json

import numpy as np
import pytest
from PIL import Image
from support import dice, rows, slicewise

from slicewise_data.core.errors import InputError
from slicewise_data.formats import read_labels, read_volume

ROWS, COLUMNS = np.indices((40, 56))
DISC = (ROWS - 18) ** 2 + (COLUMNS - 30) ** 2 < 150


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "L"),
        ("a.png", "1"),
        ("a.png", "RGB"),
        ("a.png", "P"),
        ("a.gif", "L"),
        ("a.bmp", "L"),
        ("a.tif", "L"),
        ("a.JPG", "RGB"),
    ],
)
def test_black_and_white_masks_are_zero_and_one(name, mode, tmp_path):
    Image.fromarray(np.uint8(DISC * 255)).convert(mode).save(tmp_path / name)
    assert np.array_equal(read_labels(tmp_path / name).voxels[..., 0].T, DISC)


def test_mask_may_fill_the_frame(tmp_path):
    Image.new("L", (9, 7), 255).save(tmp_path / "full.png")
    assert (read_labels(tmp_path / "full.png").voxels == 1).all()


def test_palette_mask_keeps_its_indices_and_ignore_value(tmp_path):
    picture = Image.fromarray(np.where(ROWS == 0, 255, DISC * 15).astype(np.uint8))
    picture.putpalette(np.random.default_rng(0).bytes(768))
    picture.save(tmp_path / "voc.png")
    labels = read_labels(tmp_path / "voc.png")
    assert np.array_equal(labels.voxels[..., 0].T, DISC * 15) and np.array_equal(labels.ignored[..., 0].T, ROWS == 0)


def test_masks_that_cannot_be_trusted_are_refused(tmp_path):
    Image.fromarray(np.uint8(DISC)).save(tmp_path / "ones.jpg", quality=100)
    Image.fromarray(np.uint8(DISC[..., None] * [200, 0, 0])).save(tmp_path / "red.jpg")
    for name, words in (("ones.jpg", "small label values"), ("red.jpg", "in colour")):
        with pytest.raises(InputError, match=words):
            read_labels(tmp_path / name)


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff"])
def test_sixteen_bits_are_kept(name, tmp_path):
    Image.fromarray(pixels := (ROWS * 1500 + COLUMNS).astype(np.uint16)).save(tmp_path / name)
    assert np.array_equal(read_volume(tmp_path / name).voxels[0, ..., 0].T, pixels)


def test_pictures_of_many_sizes_with_thin_targets_train_and_segment(tmp_path):
    random = np.random.default_rng(0)
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for number in range(10):
        rows_, columns = np.indices((height := random.integers(44, 60), width := random.integers(50, 70)))
        line = np.rint(height * random.uniform(0.3, 0.7) + 6 * np.sin(columns / 9 + number)) == rows_
        pixels = random.normal(150, 12, (height, width, 3)) - 90 * line[..., None]
        picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        (picture.convert("L") if number == 3 else picture).save(tmp_path / f"data/images/{number}.bmp")
        Image.fromarray(np.uint8(line * 255)).save(tmp_path / f"data/masks/{number}.gif")
    slicewise(
        "train", "s_mlp", "--dataset_dir", tmp_path / "data", "--output_dir", tmp_path / "m", "--steps", 40
    ).succeeded()
    assert json.loads((tmp_path / "m/configs/plan.json").read_text())["flips"] == ["y", "x"]
    for folder, options in (("plain", []), ("flipped", ["--flips"])):
        slicewise(
            "segment", tmp_path / "m", tmp_path / "data/images", "--output_dir", tmp_path / folder, *options
        ).succeeded()
        assert {row["status"] for row in rows(tmp_path / folder)} == {"done"}
        mask = np.asarray(Image.open(tmp_path / folder / "9.png"))
        assert dice(mask == 1, line) > 0.7 and float(rows(tmp_path / folder)[9]["foreground_pixels"]) == mask.sum()
