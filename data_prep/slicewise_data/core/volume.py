"""Images with their geometry. Affines map voxel indices (i, j, k) to RAS millimetres."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from slicewise_data.core.errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
AIR_HU = -1000
BODY_THRESHOLD_HU = -500
HU = "HU"
# The standardised uptake value by body weight, in g/mL.
SUV = "SUVbw"

# "patient": the affine is anatomical. "array": a volume stored without orientation. "picture": a 2D image.
Space = Literal["patient", "array", "picture"]


def spacing_of(affine: np.ndarray) -> np.ndarray:
    """The size of a voxel along i, j and k."""
    return np.linalg.norm(affine[:3, :3], axis=0)


def largest_shift(shape: tuple[int, ...], affine: np.ndarray, other: np.ndarray) -> float:
    """How far apart, in voxels, two affines put the same voxel at worst."""
    corners = np.array([(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in shape))]).T
    return float(np.abs(np.linalg.solve(affine, other @ corners) - corners).max())


class Quantity(NamedTuple):
    """What the values of one channel are, as its DICOM series says."""

    units: str | None
    # The user's name for the channel, where the scan is made of chosen series.
    name: str = ""
    # Why a PET is not in SUV.
    obstacle: str = ""


@dataclass(eq=False)
class Volume:
    """An image. `voxels` is (channels, i, j, k); a 3D array is taken as one channel."""

    voxels: np.ndarray
    affine: np.ndarray
    modality: str | None = None
    space: Space = "patient"
    source: str = "the volume"
    notes: list[str] = field(default_factory=list)
    # The source's NIfTI header, from which a mask copies its geometry bit for bit.
    header: Any = None
    # Of the first channel: `HU`, `SUV`, or another unit that a CT or PET series states. None where none is stated.
    units: str | None = None
    # One for each channel of a scan that was read from DICOM.
    quantities: tuple[Quantity, ...] = ()
    # The least share of the body in which a channel has pixels of its own.
    shared_body: float = 1.0
    # The channel whose series gave the grid, and on which masks are drawn.
    labelled_channel: int = 0

    def __post_init__(self) -> None:
        if self.voxels.ndim == 3:
            self.voxels = self.voxels[None]
        self.affine = np.asarray(self.affine, dtype=float)
        if self.voxels.ndim != 4 or self.voxels.size == 0:
            raise InputError(f"{self.source} has shape {self.voxels.shape}, which is not a volume")
        if self.voxels.dtype.kind not in "biuf":
            raise InputError(f"{self.source} holds {self.voxels.dtype} values, not real numbers")
        if self.affine.shape != (4, 4) or not np.isfinite(self.affine).all() or not np.linalg.det(self.affine):
            raise InputError(f"{self.source} has no usable geometry: its affine is singular or not finite")
        if self.voxels.dtype.kind == "f" and not np.isfinite([self.voxels.min(), self.voxels.max()]).all():
            finite = np.isfinite(self.voxels)
            if not finite.any():
                raise InputError(f"{self.source} holds no finite value")
            self.voxels = np.where(finite, self.voxels, self.voxels.min(where=finite, initial=np.inf))

    @property
    def shape(self) -> tuple[int, ...]:
        """The (i, j, k) size, without the channels."""
        return self.voxels.shape[1:]

    @property
    def spacing(self) -> np.ndarray:
        """The size of a voxel along i, j and k, in mm."""
        return spacing_of(self.affine)

    def looks_like_ct(self) -> bool:
        """Whether the image holds air on the Hounsfield scale, which MR magnitudes never do."""
        sample = self.voxels[0, ::2, ::2, ::2]
        return bool((sample < 0.8 * AIR_HU).mean() > 0.01)
