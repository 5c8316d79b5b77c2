"""2D images through Pillow. A picture is a volume of one slice, with one unit per pixel."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from slicewise_data.core.anatomy import Colour
from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import MAX_STRUCTURES, check_claim
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.volume import Volume
from slicewise_data.formats.failures import reading
from slicewise_data.formats.label_maps import as_labels

# How a set of masks tells its structures apart. One mask may not show it: white alone can be one class of several.
type Coding = Literal["black and white", "values", "indices", "colours"]

_WHITE = 255
_BLACK = (0, 0, 0)
# Pascal VOC's convention for pixels that were left unlabelled in a palette mask.
_IGNORED_INDEX = 255
_MOST_THIN_SHADES = 8
_MOST_GREY_CLASSES = 64


def read_volume(path: Path) -> Volume:
    """The picture, upright, as one grey channel or three colour channels."""
    picture = _open(path)
    if picture.mode not in ("L", "RGB", "I", "F") and not picture.mode.startswith("I;16"):
        picture = picture.convert("L" if picture.mode in ("1", "LA") else "RGB")
    return _as_volume(np.asarray(picture), path)


def read_labels(path: Path, coding: Coding | None = None) -> Structures:
    """A mask in black and white becomes 0 and 1, one in RGB a structure per colour, and other values stand.

    `coding` is what `coding_of` found for the data set that the mask belongs to.
    """
    picture = _open(path)
    if _is_lossy(path):
        return as_labels(_as_volume(_threshold_lossy(picture, path), path))
    if _has_coloured_palette(picture) or (picture.mode, coding) == ("P", "indices"):
        indices = np.asarray(picture)
        ignored = indices == _IGNORED_INDEX
        if coding == "colours":
            labels = _by_colour(np.where(ignored[..., None], 0, _pixels(picture)), path)
        else:
            labels = as_labels(_as_volume(np.where(ignored, 0, indices), path))
            palette = _used_palette(picture)
            labels.traits = {value: Traits(colour=palette[value]) for value in labels.boxes}
        labels.ignored = ignored.T[..., None] if ignored.any() else None
        return labels
    pixels = _pixels(picture)
    if pixels.ndim == 3 or coding == "colours":
        return _by_colour(pixels, path)
    if coding != "values" and _is_black_and_white(pixels):
        pixels = pixels > pixels.max() // 2
    return as_labels(_as_volume(pixels, path))


def coding_of(masks: Iterable[Path]) -> Coding:
    """How these masks, taken together, tell their structures apart."""
    has_values = has_palette = False
    entries: set[tuple[int, Colour]] = set()
    for path in masks:
        if _is_lossy(path):
            continue
        # A damaged mask is reported when its case is read.
        with suppress(InputError), reading(path):
            picture = _open(path)
            if picture.mode == "P":
                entries |= set(_used_palette(picture).items())
            if _has_coloured_palette(picture):
                has_palette = True
                continue
            pixels = _pixels(picture)
            if pixels.ndim == 3:
                return "colours"
            # Masks of 0 and 1 beside masks of 0 and 255 show the same single structure.
            has_values |= bool(pixels.max() > 1 and not _is_black_and_white(pixels))
    if has_palette:
        # An optimiser numbers each file's colours afresh, and then only the colours mean anything.
        colours = dict(entries)
        black_is_first = (0, _BLACK) in entries or _BLACK not in colours.values()
        return "indices" if len(colours) == len(entries) and black_is_first else "colours"
    return "values" if has_values else "black and white"


def write_labels(labels: Structures, path: Path) -> None:
    """A palette image: the values are the labels, and any viewer shows them in their colours."""
    if labels.shape[2] != 1:
        raise InputError(f"a mask of {labels.shape[2]} slices cannot be written as a picture")
    picture = Image.fromarray(np.ascontiguousarray(labels.voxels[..., 0].T))
    if picture.mode == "L" and _IGNORED_INDEX not in labels.names:
        colours = [labels.colour_of(value) for value in range(1, 256)]
        picture.putpalette(bytes(np.array([(0, 0, 0), *colours], np.uint8)))
    # Optimising would renumber the palette of a GIF.
    picture.save(path, optimize=False)


def _open(path: Path) -> Image.Image:
    with Image.open(path) as picture:
        check_claim(picture.width * picture.height // 8, path.stat().st_size, path.name)
        if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":
            raise InputError(f"{path.name} has several frames; save a stack as NIfTI or NRRD, with its spacing")
        return ImageOps.exif_transpose(picture)


def _is_lossy(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def _used_palette(picture: Image.Image) -> dict[int, Colour]:
    palette = [*(picture.getpalette() or []), *[0] * 3 * 256]
    used = np.flatnonzero(picture.histogram()).tolist()
    return {index: (palette[3 * index], palette[3 * index + 1], palette[3 * index + 2]) for index in used}


def _has_coloured_palette(picture: Image.Image) -> bool:
    """Black and white alone is a binary mask, unless white is the ignore index of a coloured palette."""
    if picture.mode != "P":
        return False
    used = _used_palette(picture)
    colours = np.reshape(picture.getpalette() or [], (-1, 3)) if _IGNORED_INDEX in used else np.array([*used.values()])
    return bool((colours != colours[:, :1]).any())


def _pixels(picture: Image.Image) -> np.ndarray:
    """(rows, columns) if every pixel is grey, else (rows, columns, 3). What is transparent is black."""
    if picture.mode == "1":
        return np.asarray(picture.convert("L"))
    if picture.mode not in ("P", "LA", "RGB", "RGBA"):
        return np.asarray(picture)
    rgba = np.asarray(picture.convert("RGBA"))
    colours, alpha = rgba[..., :3], rgba[..., 3]
    if picture.mode != "P" and alpha.min() < alpha.max():
        if not colours.any():
            return alpha
        colours = np.where(alpha[..., None] == 0, 0, colours)
    return colours if (colours != colours[..., :1]).any() else colours[..., 0]


def _is_black_and_white(grey: np.ndarray) -> bool:
    if grey.max() not in (_WHITE, np.iinfo(np.uint16).max):
        return False
    shades = np.unique(grey)
    # Many shades up to white, or shades that fill no area, are smoothed edges.
    return len(shades[shades > 0]) == 1 or len(shades) > _MOST_GREY_CLASSES or _has_blended_edges(grey, len(shades))


def _has_blended_edges(values: np.ndarray, shades: int) -> bool:
    corner = values[:-1, :-1]
    is_solid = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    return shades - len(np.unique(corner[is_solid])) > _MOST_THIN_SHADES


def _by_colour(pixels: np.ndarray, path: Path) -> Structures:
    """Each colour but black is a structure that is named after it, so that it is the same in every file."""
    rgb = np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)).astype(np.uint32)
    codes = rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]
    used = np.union1d(codes, [0])
    if len(used) > MAX_STRUCTURES or _has_blended_edges(codes, len(used)):
        raise InputError(
            f"{path.name} has {len(used)} colours, so it is a photograph or has smoothed edges; "
            "export masks with one flat colour per structure"
        )
    labels = as_labels(_as_volume(np.searchsorted(used, codes), path))
    for value, code in enumerate(used[1:].tolist(), start=1):
        colour = code >> 16, code >> 8 & 0xFF, code & 0xFF
        labels.names[value], labels.traits[value] = f"colour_{code:06x}", Traits(colour=colour)
    return labels


def _threshold_lossy(picture: Image.Image, path: Path) -> np.ndarray:
    if (np.ptp(np.asarray(picture.convert("RGB")), axis=-1) > 0.25 * _WHITE).sum() > 16:
        raise InputError(f"{path.name} is a JPEG mask in colour; JPEG can only hold black-and-white masks")
    grey = np.asarray(picture.convert("L"))
    if ((grey > 0.25 * _WHITE) & (grey < 0.75 * _WHITE)).sum() > max(0.5 * (grey >= 0.75 * _WHITE).sum(), 16):
        raise InputError(f"{path.name} is a JPEG mask with grey regions; JPEG can only hold black-and-white masks")
    if 0 < grey.max() <= _WHITE // 2:
        raise InputError(f"{path.name} is a JPEG mask with no white in it; JPEG does not keep small label values")
    return grey > _WHITE // 2


def _as_volume(pixels: np.ndarray, path: Path) -> Volume:
    channels = np.atleast_3d(pixels.astype(pixels.dtype.newbyteorder("="), copy=False))
    return Volume(channels.T[..., None], np.eye(4), space="picture", source=path.name)
