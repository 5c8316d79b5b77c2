"""2D images through Pillow. A picture is a volume of one slice, with one unit per pixel."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import Volume
from slicewise_data.formats.label_maps import as_labels

_WHITE = 255
# Pascal VOC's convention for pixels that were left unlabelled in a palette mask.
_IGNORED_INDEX = 255


def read_volume(path: Path) -> Volume:
    picture = _open(path)
    if picture.mode not in ("L", "RGB", "I", "F") and not picture.mode.startswith("I;16"):
        picture = picture.convert("L" if picture.mode in ("1", "LA") else "RGB")
    return _as_volume(np.asarray(picture), path)


def read_labels(path: Path) -> Structures:
    """A black-and-white mask, however it was saved, becomes 0 and 1. Other values are labels as they stand."""
    picture = _open(path)
    lossy = path.suffix.lower() in (".jpg", ".jpeg")
    if picture.mode == "P":
        used = np.unique(np.asarray(picture))
        colours = np.asarray(picture.convert("RGB"))
        is_grey = (colours == colours[..., :1]).all()
        # Black and white alone is a binary mask, unless white is the ignore index of a coloured palette.
        palette = np.reshape(picture.getpalette() or [], (-1, 3))
        if not is_grey or (_IGNORED_INDEX in used and (palette != palette[:, :1]).any()):
            indices = np.asarray(picture).T[..., None]
            ignored = indices == _IGNORED_INDEX
            return Structures(np.where(ignored, 0, indices), np.eye(4), ignored=ignored if ignored.any() else None)
        grey = colours[..., 0]
    elif picture.mode in ("RGB", "RGBA") and not lossy:
        colours = np.asarray(picture.convert("RGB"))
        if (colours != colours[..., :1]).any():
            raise InputError(f"{path.name} is a colour image; save masks as grey values or as a palette PNG")
        grey = colours[..., 0]
    else:
        grey = np.asarray(picture.convert("L") if lossy or picture.mode in ("1", "LA") else picture)
    top = int(grey.max())
    if lossy:
        return _as_label_map(_threshold_lossy(grey, path), path)
    if top in (_WHITE, np.iinfo(np.uint16).max) and (len(values := np.unique(grey)) <= 2 or len(values) > 64):
        # Many grey levels up to white are a binary mask with smoothed edges.
        grey = grey > top // 2 if values[0] == 0 or len(values) != 2 else grey
    return _as_label_map(grey, path)


def write_labels(labels: Structures, path: Path) -> None:
    """A palette image: the values are the labels, and any viewer shows them in colour."""
    from slicewise_data.core.anatomy import colour_of

    if labels.shape[2] != 1:
        raise InputError(f"a mask of {labels.shape[2]} slices cannot be written as a picture")
    picture = Image.fromarray(np.ascontiguousarray(labels.voxels[..., 0].T))
    if picture.mode == "L" and _IGNORED_INDEX not in labels.names:
        colours = [colour_of(value) for value in range(1, 256)]
        picture.putpalette(bytes(np.array([(0, 0, 0), *colours], np.uint8)))
    picture.save(path)


def _open(path: Path) -> Image.Image:
    with Image.open(path) as picture:
        if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":
            raise InputError(f"{path.name} has several frames; save a stack as NIfTI or NRRD, with its spacing")
        return ImageOps.exif_transpose(picture)


def _threshold_lossy(grey: np.ndarray, path: Path) -> np.ndarray:
    if ((grey > 0.25 * _WHITE) & (grey < 0.75 * _WHITE)).sum() > max(0.5 * (grey >= 0.75 * _WHITE).sum(), 16):
        raise InputError(f"{path.name} is a JPEG mask with grey regions; JPEG can only hold black-and-white masks")
    if 0 < grey.max() <= _WHITE // 2:
        raise InputError(f"{path.name} is a JPEG mask with no white in it; JPEG does not keep small label values")
    return grey > _WHITE // 2


def _as_volume(pixels: np.ndarray, path: Path) -> Volume:
    channels = np.atleast_3d(pixels.astype(pixels.dtype.newbyteorder("="), copy=False))
    return Volume(channels.T[..., None], np.eye(4), space="picture", source=path.name)


def _as_label_map(values: np.ndarray, path: Path) -> Structures:
    return as_labels(_as_volume(values, path))
