"""The plan: all that training and inference must agree on. It is derived from the data and stored in the bundle."""

import itertools
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from slicewise.plan.experience import Experience
from slicewise.plan.records import Record
from slicewise_data.core.anatomy import Colour, colour_of
from slicewise_data.core.channels import ChannelChoice
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import read_json
from slicewise_data.core.structures import Traits
from slicewise_data.core.volume import Space

# Format 2 added `widest_mm`; format 3 added `layers`, `traits` and `experience`.
FORMAT_VERSION = 3

Plane = Literal["axial", "coronal", "sagittal"]
Axis = Literal["z", "y", "x"]
# The axis of a (z, y, x) array that each plane's slices are stacked along.
PLANE_AXES: dict[Plane, int] = {"axial": 0, "coronal": 1, "sagittal": 2}
AXES: tuple[Axis, ...] = ("z", "y", "x")
PatchSide = Annotated[int, Field(ge=32, le=2048, multiple_of=16)]


class Channel(Record):
    """One input of the network: a channel of the image, clipped to a window or standardised per volume."""

    source: NonNegativeInt = 0
    window: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _window_rises(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("a window is [lowest, highest]")
        return self


class Plan(Record):
    """Sizes and spacings are in (z, y, x) order: towards the head, the front and the right."""

    format_version: int = FORMAT_VERSION
    labels: dict[Annotated[int, Field(ge=1, le=65535)], str] = Field(min_length=1, max_length=254)
    # Label values that exclude each other, where structures overlap. Empty for a plain label map.
    layers: list[list[int]] = Field([])
    traits: dict[int, Traits] = Field({})
    modality: str
    space: Space = "patient"
    image_channels: int = Field(1, ge=1)
    # The series of a DICOM study that those channels are. Without it, each series is a scan of its own.
    series: ChannelChoice | None = None
    # The image channels that are PET in SUV by body weight.
    suv: list[NonNegativeInt] = Field([])
    # Whether the training scans held air on the Hounsfield scale; a scan with no negative value is then refused.
    hounsfield: bool = False
    channels: list[Channel] = Field(min_length=1)
    window_range: tuple[float, float] = (-2.0, 2.0)
    # The volume is cropped to the box of voxels above this value in its first channel.
    body_threshold: float | None = None
    # The side of the largest training slice after that crop, taken as a square. Far wider scans are refused.
    widest_mm: PositiveFloat | None = None
    # Slice thick-slice scans as they were acquired, whichever way they lie in the patient.
    acquired_slices: bool = False
    spacing: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)
    # Whether slices thicker than the spacing are interpolated. Thinner ones are always averaged.
    interpolate_slices: bool = True
    # In place of an in-plane spacing: scale each slice to this many pixels, keeping its aspect or stretching it.
    slice_size: tuple[PatchSide, PatchSide] | None = None
    stretch: bool = False
    planes: list[Plane] = Field(["axial"], min_length=1)
    neighbours: int = Field(0, ge=0, le=8)
    patch_size: tuple[PatchSide, PatchSide]
    # The spacing of a coarse pass, in which the same network finds where the structures are.
    locating: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    flips: list[Axis] = Field([])
    keep_largest: list[int] = Field([])
    closing: list[int] = Field([])
    # Absent from formats 1 and 2 and from imported checkpoints, whose masks are judged by general rules.
    experience: Experience | None = None
    # For those, the validation Dice by label value, which the bundle keeps in its scores.
    recorded_dice: dict[int, float] = Field({}, exclude=True)

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if len(set(self.planes)) < len(self.planes):
            raise ValueError("planes lists a plane twice")
        if max([*(channel.source for channel in self.channels), *self.suv]) >= self.image_channels:
            raise ValueError(f"the images have {self.image_channels} channel(s), counted from 0")
        if not {*self.keep_largest, *self.closing} <= self.labels.keys():
            raise ValueError(f"keep_largest and closing list label values, which are {list(self.labels)}")
        if sorted(itertools.chain(*self.layer_values)) != sorted(self.labels) or not all(self.layer_values):
            raise ValueError(f"layers must hold each label value once, and those are {list(self.labels)}")
        if self.space == "picture" and (self.planes != ["axial"] or self.neighbours):
            raise ValueError("2D images have no other planes and no neighbouring slices")
        if self.locating and (self.planes != ["axial"] or self.space == "picture" or self.slice_size):
            raise ValueError("locating needs a volume, the axial plane alone, and no slice_size")
        return self

    @property
    def in_channels(self) -> int:
        """The network's inputs: each channel of the slice and of its neighbours."""
        return len(self.channels) * (2 * self.neighbours + 1)

    @property
    def out_channels(self) -> int:
        """The network's outputs: each layer's background, followed by its structures."""
        return len(self.labels) + len(self.layer_values)

    @property
    def layer_values(self) -> list[list[int]]:
        """The label values of each layer. In a layer's class map, 0 is background and n is the nth of them."""
        return self.layers or [sorted(self.labels)]

    @property
    def layer_channels(self) -> list[slice]:
        """The output channels of each layer, which has a softmax of its own."""
        edges = itertools.accumulate((len(values) + 1 for values in self.layer_values), initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def class_of(self) -> dict[int, int]:
        """The network's output channel for each label value. Values may have gaps; channels do not."""
        return {
            value: channel
            for values, channels in zip(self.layer_values, self.layer_channels, strict=True)
            for channel, value in enumerate(values, start=channels.start + 1)
        }

    def for_locating(self) -> Self:
        """The plan of the coarse pass."""
        return self.model_copy(update={"spacing": self.locating, "locating": None})

    def colour_of(self, value: int) -> Colour:
        """The user's own colour for a structure, or else ours for its value."""
        return self.traits.get(value, Traits()).colour or colour_of(value)

    @property
    def fill(self) -> list[float]:
        """Per channel, the value that stands for what lies outside the scan."""
        return [self.window_range[0] if channel.window else 0.0 for channel in self.channels]

    @classmethod
    def read(cls, path: Path) -> Self:
        """A stored plan of this format or an earlier one."""
        content = read_json(path)
        if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
            raise InputError(f"{path} is not a slicewise plan")
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later slicewise; upgrade to open it")
        return cls.parse(content, "plan field")
