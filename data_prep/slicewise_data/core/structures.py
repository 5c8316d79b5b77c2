"""What labels mean: named structures, each whole, in as many layers as their overlaps need."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from slicewise_data.core.anatomy import Colour, colour_of
from slicewise_data.core.boxes import Box, box_above, label_boxes, relabel
from slicewise_data.core.errors import InputError, unknown_name
from slicewise_data.core.limits import MAX_STRUCTURES
from slicewise_data.core.names import match_names
from slicewise_data.core.text import name_key
from slicewise_data.core.volume import Space

# The name of the segment with which a user marks what is none of the structures.
BACKGROUND = "background"


@dataclass(frozen=True)
class Traits:
    """What the user's files say of a structure besides its name and its voxels."""

    aliases: tuple[str, ...] = ()
    colour: Colour | None = None
    # DICOM's RTROIInterpretedType, such as ORGAN, PTV, EXTERNAL or SUPPORT.
    type: str | None = None


class Part(NamedTuple):
    """A structure's voxels: `inside` is a boolean array of the shape of `box`."""

    box: Box
    inside: np.ndarray

    @property
    def size(self) -> int:
        """The number of voxels."""
        return int(np.count_nonzero(self.inside))

    def shared_with(self, other: Part) -> int:
        """The number of voxels that lie in both."""
        common = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self.box, other.box, strict=True)]
        if any(side.start >= side.stop for side in common):
            return 0
        return int(np.count_nonzero(self._within(common) & other._within(common)))

    def _within(self, box: Sequence[slice]) -> np.ndarray:
        sides = zip(box, self.box, strict=True)
        return self.inside[tuple(slice(side.start - own.start, side.stop - own.start) for side, own in sides)]


@dataclass(eq=False, init=False)
class Structures:
    """Structures on a voxel grid. Treat it as read-only: what is derived from the layers is kept.

    Each layer is an (i, j, k) label map with 0 as its background. A structure has one value, which occurs in one
    layer only. So structures exclude each other within a layer, and a plain label map is the case of one layer.
    """

    layers: list[np.ndarray]
    affine: np.ndarray
    # By value. Empty where a file only numbers its structures; a named one without voxels is known to be absent.
    names: dict[int, str]
    # Voxels where nobody said what they are. They count neither in the loss nor in scores.
    ignored: np.ndarray | None
    # The source's NIfTI header, from which a saved mask copies its geometry bit for bit.
    header: Any
    traits: dict[int, Traits]
    # "array" where the label's file records no orientation, so that `affine` says nothing of where it lies.
    space: Space
    # What the reader chose or left out, in sentences for the user.
    notes: list[str] = field(repr=False)
    # Whether the background was drawn, so that what lies beyond the grid is unknown.
    states_background: bool = field(repr=False)

    def __init__(
        self,
        layers: np.ndarray | Sequence[np.ndarray],
        affine: np.ndarray,
        names: Mapping[int, str] | None = None,
        ignored: np.ndarray | None = None,
        header: Any = None,
        traits: Mapping[int, Traits] | None = None,
        space: Space = "patient",
        notes: Iterable[str] = (),
        states_background: bool = False,
    ) -> None:
        self.states_background = states_background
        self.layers = [layers] if isinstance(layers, np.ndarray) else list(layers)
        self.affine, self.ignored, self.header, self.space = affine, ignored, header, space
        self.names, self.traits, self.notes = dict(names or {}), dict(traits or {}), list(notes)

    @classmethod
    def from_masks(
        cls,
        masks: Iterable[tuple[str, np.ndarray]],
        shape: tuple[int, ...],
        affine: np.ndarray,
        traits: Mapping[str, Traits] | None = None,
    ) -> Self:
        """From one mask per name, numbered in the order of the names. Masks of exactly the same name unite.

        `traits` is by name, and is read after `masks` is used up, so a generator may fill it as it goes.
        """
        drawn: dict[str, list[Part]] = {}
        for name, mask in masks:
            parts = drawn.setdefault(name.strip(), [])
            if len(drawn) > MAX_STRUCTURES:
                raise InputError(f"there are more than {MAX_STRUCTURES} structures")
            if box := box_above(mask):
                parts.append(Part(box, mask[box].astype(bool)))
        names = dict(enumerate(sorted(drawn, key=lambda name: (name_key(name), name)), start=1))
        layers = _packed({value: drawn[name] for value, name in names.items()}, shape)
        given = {name.strip(): found for name, found in (traits or {}).items()}
        return cls(layers, affine, names, traits={value: given[name] for value, name in names.items() if name in given})

    def __getitem__(self, structure: str | int) -> np.ndarray:
        """One structure, whole, as an (i, j, k) boolean array: by its name in any spelling, or by its value."""
        value = self.value_of(structure) if isinstance(structure, str) else structure
        return self.layer_of(value) == value

    @cached_property
    def voxels(self) -> np.ndarray:
        """All structures as one (i, j, k) label map. Where they overlap the smaller wins."""
        return self.layers[0] if len(self.layers) == 1 else self.flattened(self.boxes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The (i, j, k) size of the grid."""
        return self.layers[0].shape

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel in millilitres."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def is_mostly_ignored(self) -> bool:
        """Whether most voxels are unknown, as they are around scribbles."""
        return self.ignored is not None and bool(np.count_nonzero(self.ignored) > self.ignored.size / 2)

    @property
    def boxes(self) -> dict[int, Box]:
        """The bounding box of each value that has any voxel."""
        return dict(sorted((value, box) for boxes in self._boxes_by_layer for value, box in boxes.items()))

    def value_of(self, name: str) -> int:
        """The value of the structure with this name or alias, in any spelling."""
        aliases = {value: traits.aliases for value, traits in self.traits.items()}
        if (value := match_names([name], self.names, aliases).get(name)) is None:
            raise unknown_name("structure", name, self.names.values())
        return value

    def colour_of(self, value: int) -> Colour:
        """The user's own colour for a structure, or else ours for its value."""
        return self.traits.get(value, Traits()).colour or colour_of(value)

    def layer_of(self, value: int) -> np.ndarray:
        """The label map in which this value is whole."""
        if len(self.layers) > 1:
            for layer, boxes in zip(self.layers, self._boxes_by_layer, strict=True):
                if value in boxes:
                    return layer
        return self.layers[0]

    def part(self, value: int) -> Part | None:
        """A structure within its bounding box, which costs far less than `[value]`; None if it has no voxel."""
        box = self.boxes.get(value)
        return Part(box, self.layer_of(value)[box] == value) if box else None

    def overlaps(self) -> dict[tuple[int, int], float]:
        """For each pair of values that share voxels, lower value first: the share of the smaller that is shared."""
        if len(self.layers) == 1:
            return {}
        parts = self._parts(self.boxes)
        counts = {pair: parts[pair[0]].shared_with(parts[pair[1]]) for pair in itertools.combinations(parts, 2)}
        return {pair: count / min(parts[value].size for value in pair) for pair, count in counts.items() if count}

    def flattened(self, values: Iterable[int]) -> np.ndarray:
        """These structures as one label map. The smaller wins, so that a tumour survives inside its organ."""
        if len(self.layers) == 1:
            return relabel(self.layers[0], {value: value for value in values})
        flat = np.zeros_like(self.layers[0], np.result_type(*self.layers))
        for value, part in sorted(self._parts(values).items(), key=lambda item: (item[1].size, item[0]), reverse=True):
            flat[part.box][part.inside] = value
        return flat

    def renumbered(self, mapping: Mapping[int, int], names: Mapping[int, str]) -> Self:
        """With new values and names. Values that `mapping` lacks are dropped, and those that it joins unite."""
        if len(self.layers) == 1:
            layers = [relabel(self.layers[0], dict(mapping))]
        else:
            parts: dict[int, list[Part]] = {}
            for old, part in self._parts(mapping).items():
                parts.setdefault(mapping[old], []).append(part)
            layers = _packed(parts, self.shape)
        traits = {mapping[value]: found for value, found in self.traits.items() if value in mapping}
        return replace(self, layers=layers, names=dict(names), traits=traits)

    def moved(self, move: Callable[[np.ndarray], np.ndarray], affine: np.ndarray) -> Self:
        """On another grid. `move` takes each (i, j, k) array there without interpolating."""
        ignored = self.ignored
        if ignored is not None:
            # Slicer crops a file to its segments, and what lies around scribbles is unknown too.
            ignored = ~move(~ignored) if self.is_mostly_ignored or self.states_background else move(ignored)
        return replace(self, layers=[move(layer) for layer in self.layers], affine=affine, ignored=ignored, header=None)

    def with_background_drawn(self) -> Self:
        """Without a structure named background. If that has any voxels, all that lies in no structure is unknown."""
        values = {value for value, name in self.names.items() if name_key(name) == BACKGROUND}
        if not values:
            return self
        names = {value: name for value, name in self.names.items() if value not in values}
        rest = self.renumbered({value: value for value in names}, names)
        if values.isdisjoint(self.boxes):
            return rest
        return replace(rest, ignored=self.voxels == 0, states_background=True)

    @cached_property
    def _boxes_by_layer(self) -> list[dict[int, Box]]:
        return [label_boxes(layer) for layer in self.layers]

    def _parts(self, values: Iterable[int]) -> dict[int, Part]:
        return {value: part for value in values if (part := self.part(value))}


def _packed(structures: Mapping[int, Sequence[Part]], shape: tuple[int, ...]) -> list[np.ndarray]:
    """Each structure, largest first, goes into the first layer where its voxels are free."""
    dtype = np.min_scalar_type(max(structures, default=1))
    layers = [np.zeros(shape, dtype, order="F")]
    for value in sorted(structures, key=lambda value: -sum(part.size for part in structures[value])):
        parts = structures[value]
        for layer in layers:
            if not any(layer[part.box].any(where=part.inside) for part in parts):
                break
        else:
            layer = np.zeros(shape, dtype, order="F")
            layers.append(layer)
        for part in parts:
            layer[part.box][part.inside] = value
    return layers
