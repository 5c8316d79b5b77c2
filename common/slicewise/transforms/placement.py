"""Where a MetaTensor lies in its scan, judged only by affines, whatever transforms it went through."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.data import MetaTensor
from torch.nn import functional

from slicewise.transforms.grid import ModelGrid
from slicewise.transforms.tensors import affine_of, scan_geometry
from slicewise_data.core.boxes import box_shape
from slicewise_data.core.errors import InputError
from slicewise_data.core.orientation import AxisOrder
from slicewise_data.core.volume import largest_shift, spacing_of

_SAME_GRID_VOXELS = 0.01


@dataclass(frozen=True)
class Placement:
    """A model grid over the part of its scan that a (channels, a, b, c) tensor covers, about as fine as the tensor."""

    grid: ModelGrid
    # From the grid's (z, y, x) to RAS.
    affine: np.ndarray

    @classmethod
    def of(cls, tensor: MetaTensor, acquired_slices: bool) -> Placement:
        """For what `ToModelGridd` made, and for any flip or transposition of that, this is the very grid it used."""
        scan_affine, scan_shape = scan_geometry(tensor)
        order = AxisOrder.of(scan_affine, acquired_slices)
        turned_scan, turned_shape = turned(scan_affine, scan_shape, order)
        affine, shape = turned(affine_of(tensor), tensor.shape[1:], order_like(tensor, turned_scan))
        to_scan = np.linalg.solve(turned_scan, affine)
        corners = np.array(list(itertools.product(*((-0.5, size - 0.5) for size in shape))))
        edges = (corners @ to_scan[:3, :3].T + to_scan[:3, 3] + 0.5).round().clip(0, turned_shape).astype(int)
        box = tuple(map(slice, edges.min(axis=0).tolist(), edges.max(axis=0).tolist(), strict=True))
        size = np.array(box_shape(box))
        if not size.all():
            raise InputError("the transforms moved the image outside its scan, so its mask cannot be placed")
        counts = tuple(max(1, round(count)) for count in size / spacing_of(to_scan))
        spacing = tuple((size * order.spacing(scan_affine) / counts).tolist())
        grid = ModelGrid(order, turned_shape, box, counts, spacing)
        return cls(grid, grid_affine(grid, scan_affine, scan_shape))

    def order(self, tensor: MetaTensor) -> AxisOrder:
        """How to turn a tensor so that its axes run like the grid's."""
        return order_like(tensor, self.affine)

    def holds(self, tensor: MetaTensor) -> bool:
        """Whether the tensor's voxels are the grid's, in any order of axes."""
        affine, shape = turned(affine_of(tensor), tensor.shape[1:], self.order(tensor))
        return shape == self.grid.shape and largest_shift(shape, affine, self.affine) < _SAME_GRID_VOXELS

    def slices(self, tensor: MetaTensor, outside: Sequence[float] | float = 0.0) -> Iterator[np.ndarray]:
        """The tensor as (channels, y, x) for each z of the grid. It is interpolated only if it must be."""
        if self.holds(tensor):
            return iter(self.order(tensor).turn(tensor.numpy()).swapaxes(0, 1))
        return resampled(tensor, self.affine, self.grid.shape, "bilinear", outside)


def turned(affine: np.ndarray, shape: Sequence[int], order: AxisOrder) -> tuple[np.ndarray, tuple[int, ...]]:
    """The affine and shape of an array after `order.turn`."""
    to_stored = np.diag([0.0, 0.0, 0.0, 1.0])
    for new, (axis, backwards) in enumerate(zip(order.axes, order.reversed, strict=True)):
        to_stored[axis, new] = -1 if backwards else 1
        to_stored[axis, 3] = shape[axis] - 1 if backwards else 0
    return affine @ to_stored, tuple(int(shape[axis]) for axis in order.axes)


def order_like(tensor: MetaTensor, reference: np.ndarray) -> AxisOrder:
    """How to turn a tensor so that its axes run like those of a (z, y, x) array with the affine `reference`."""
    steps = np.linalg.solve(reference, affine_of(tensor))[:3, :3] * spacing_of(reference)[:, None]
    # AxisOrder expects its rows to be x, y and z.
    return AxisOrder.of(steps[::-1])


def grid_affine(grid: ModelGrid, affine: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """From a grid's (z, y, x) to RAS, given the affine and shape of the volume that it was made for."""
    step = np.divide(box_shape(grid.box), grid.shape)
    to_turned = np.diag([*step, 1.0])
    # The grid covers its box edge to edge, while an affine speaks of voxels' centres.
    to_turned[:3, 3] = [side.start for side in grid.box] + (step - 1) / 2
    return turned(affine, shape, grid.order)[0] @ to_turned


def resampled(
    tensor: MetaTensor, affine: np.ndarray, shape: Sequence[int], mode: str, outside: Sequence[float] | float = 0.0
) -> Iterator[np.ndarray]:
    """The tensor on another grid, one (channels, b, c) slice at a time. `outside` fills what it does not cover."""
    values = tensor.as_tensor().float().cpu()[None]
    to_tensor = torch.from_numpy(np.linalg.solve(affine_of(tensor), affine))
    rows, columns = torch.meshgrid(torch.arange(shape[1]), torch.arange(shape[2]), indexing="ij")
    first = rows[..., None] * to_tensor[:3, 1] + columns[..., None] * to_tensor[:3, 2] + to_tensor[:3, 3]
    fill = torch.tensor(outside, dtype=torch.float32).reshape(-1, 1, 1)
    for index in range(shape[0]):
        # grid_sample counts from -1 to 1 between the outer edges, and lists the last axis first.
        points = ((2 * (first + index * to_tensor[:3, 0]) + 1) / torch.tensor(values.shape[2:]) - 1).flip(-1).float()
        found = functional.grid_sample(values, points[None, None], mode, "border", align_corners=False)[0, :, 0]
        yield torch.where((points.abs() <= 1 + 1e-5).all(dim=-1), found, fill).numpy()
