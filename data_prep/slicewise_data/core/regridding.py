"""Labels, and further images, on an image's grid."""

from dataclasses import replace

import numpy as np

from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Structures
from slicewise_data.core.volume import LPS_TO_RAS, Volume, largest_shift, spacing_of

_SAME_GRID_VOXELS = 0.1
_LEAST_SHARE_INSIDE = 0.98
_MOST_SAMPLES = 100_000
# From a voxel's centre to its edge, and a little for rounding.
_EDGE_VOXELS = 0.501


def on_grid_of(labels: Structures, image: Volume, what: str = "the label") -> Structures:
    """`labels` at the same places in the patient, on the image's voxels. `what` names them in errors and notes.

    Labels of the image's shape that have lost their geometry are taken voxel for voxel, and say so in their notes.
    """
    if image.space != "patient" or labels.space != "patient":
        if labels.shape != image.shape:
            cause = "" if image.space == "picture" else ", and without an orientation in both it cannot be placed"
            raise InputError(f"{what} has shape {labels.shape} but its image has {image.shape}{cause}")
        return _voxel_for_voxel(labels, image, f"{what} has no orientation" if image.space == "patient" else None)
    to_labels = np.linalg.solve(labels.affine, image.affine)
    if labels.shape == image.shape:
        if largest_shift(image.shape, np.eye(4), to_labels) < _SAME_GRID_VOXELS:
            return _voxel_for_voxel(labels, image, None)
        if not _covers_the_same_box(to_labels, image.shape):
            if _has_lost_geometry(labels.affine, image.affine):
                return _voxel_for_voxel(labels, image, f"{what} was saved without its image's geometry")
            _check_same_voxel_size(labels, image, what)
            labels = _with_note(labels, f"{what} has its image's shape but lies elsewhere, and was placed as it says")
    _check_inside(labels, np.linalg.inv(to_labels), image.shape, what)

    from scipy import ndimage

    def move(array: np.ndarray) -> np.ndarray:
        return ndimage.affine_transform(array, to_labels, output_shape=image.shape, order=0, mode="grid-constant")

    return labels.moved(move, image.affine)


def resample_onto(volume: Volume, grid: Volume, outside: float) -> tuple[np.ndarray, np.ndarray | None]:
    """The first channel of `volume` at the voxels of `grid`, and which of those it covers; None if the grids agree."""
    to_volume = np.linalg.solve(volume.affine, grid.affine)
    if volume.shape == grid.shape and largest_shift(grid.shape, np.eye(4), to_volume) < _SAME_GRID_VOXELS:
        return volume.voxels[0], None

    from scipy import ndimage

    source = volume.voxels[0].astype(np.float32)
    # Far finer voxels are averaged, as sampling them would keep all their noise.
    ratios = np.linalg.norm(to_volume[:3, :3], axis=1)
    source = ndimage.uniform_filter(source, (2 * np.floor(np.maximum(ratios - 0.5, 0) / 2) + 1).astype(int).tolist())
    steps = np.diag(to_volume)[:3]
    if largest_shift(grid.shape, to_volume, np.diag([*steps, 0]) + to_volume * [0, 0, 0, 1]) < 1e-3:
        return _resample_parallel(source, steps, to_volume[:3, 3], grid.shape, outside)
    voxels, covered = np.empty(grid.shape, np.float32, order="F"), np.empty(grid.shape, bool, order="F")
    j, i = np.indices(grid.shape[1::-1], sparse=True)
    in_plane = np.array([row[0] * i + row[1] * j + row[3] for row in to_volume[:3]])
    middle = (np.array(volume.shape)[:, None, None] - 1) / 2
    for k in range(grid.shape[2]):
        at = in_plane + k * to_volume[:3, 2, None, None]
        inside = (np.abs(at - middle) <= middle + _EDGE_VOXELS).all(axis=0)
        covered.T[k] = inside
        voxels.T[k] = np.where(inside, ndimage.map_coordinates(source, at, order=1, mode="nearest"), outside)
    return voxels, covered


def _resample_parallel(
    source: np.ndarray, steps: np.ndarray, starts: np.ndarray, shape: tuple[int, ...], outside: float
) -> tuple[np.ndarray, np.ndarray]:
    """Grids with the same axes, as a PET and its CT have, are interpolated one axis at a time, which is far quicker."""
    weights, inside = [], []
    for step, start, count, size in zip(steps, starts, shape, source.shape, strict=True):
        at = start + step * np.arange(count)
        inside.append(np.abs(at - (size - 1) / 2) <= (size - 1) / 2 + _EDGE_VOXELS)
        weights.append(np.maximum(1 - np.abs(at.clip(0, size - 1)[:, None] - np.arange(size)), 0).astype(np.float32))
    voxels = (weights[1] @ np.tensordot(weights[2], source.T, 1) @ weights[0].T).T
    covered = (inside[2][:, None, None] & inside[1][:, None] & inside[0]).T
    voxels[~covered] = outside
    return voxels, covered


def _with_note(labels: Structures, note: str) -> Structures:
    return replace(labels, notes=[*labels.notes, note])


def _voxel_for_voxel(labels: Structures, image: Volume, cause: str | None) -> Structures:
    placed = replace(labels, affine=image.affine, space=image.space, header=image.header)
    return _with_note(placed, f"{cause}, and was taken voxel for voxel") if cause else placed


def _covers_the_same_box(to_labels: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether the grids differ only in the order and direction of their axes, which is no accident."""
    turn, centre = to_labels[:3, :3], (np.array(shape) - 1) / 2
    is_turn = np.allclose(turn, turn.round(), atol=1e-3) and np.abs(turn.round()).sum() == 3
    return is_turn and np.allclose(turn @ centre + to_labels[:3, 3], centre, atol=_SAME_GRID_VOXELS)


def _has_lost_geometry(affine: np.ndarray, image: np.ndarray) -> bool:
    """Whether the spacing, directions and origin are each either the image's or a library's default."""
    if any(np.allclose(affine[:3] * unit, image[:3], rtol=1e-4, atol=1e-6) for unit in (1e3, 1e-3)):
        return True  # Only the unit was lost.
    spacing, image_spacing = spacing_of(affine), spacing_of(image)
    choices = (
        (spacing, [image_spacing, np.ones(3)]),
        (affine[:3, :3] / spacing, [image[:3, :3] / image_spacing, np.eye(3), LPS_TO_RAS[:3, :3]]),
        (affine[:3, 3], [image[:3, 3], np.zeros(3)]),
    )
    return all(any(np.allclose(stated, value, atol=1e-3) for value in values) for stated, values in choices)


def _check_same_voxel_size(labels: Structures, image: Volume, what: str) -> None:
    sizes = spacing_of(labels.affine), image.spacing
    if not np.allclose(np.sort(sizes[0]), np.sort(sizes[1]), rtol=0.01, atol=0):
        own, its = (" x ".join(f"{step:.4g}" for step in size) for size in sizes)
        raise InputError(
            f"{what} has its image's shape, but voxels of {own} mm where the image has {its}; "
            "copy the right geometry to both, or resample it to the image"
        )


def _check_inside(labels: Structures, to_image: np.ndarray, shape: tuple[int, ...], what: str) -> None:
    labelled = np.flatnonzero(labels.voxels.T)
    if not len(labelled):
        return
    sample = np.unravel_index(labelled[:: len(labelled) // _MOST_SAMPLES + 1], labels.shape, order="F")
    at = np.transpose(sample) @ to_image[:3, :3].T + to_image[:3, 3]
    inside = ((at > -0.6) & (at < np.subtract(shape, 0.4))).all(axis=1).mean()
    if inside < _LEAST_SHARE_INSIDE:
        raise InputError(f"{what} does not overlap its image: {1 - inside:.0%} of it lies outside")
