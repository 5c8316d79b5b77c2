"""Making structures whole again after 3D Slicer has flattened them into one label map.

In one map a cord hides the middle of its margin. Shape alone cannot tell that from a true ring, such as the heart's
wall, so a structure is filled only where the model, the user's other labels or the names say that the two overlap.
"""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from slicewise_data.core.anatomy import type_of
from slicewise_data.core.boxes import grow
from slicewise_data.core.names import letters_of, plain_term, structure_key, words_of
from slicewise_data.core.structures import Part, Structures

# Shares of the smaller structure: up to the first, two merely touch; from the last, it lies in the other.
_SLIVER, _MOSTLY, _INSIDE = 0.05, 0.5, 0.9
# Of the voxels round an enclosed structure, this share at least is the other's rather than background.
_ENCLOSING = 0.6
# And this share, to overrule a model that finds it only mostly inside.
_SURELY_ENCLOSING = 0.95
_MARGIN = re.compile(r"[\s_-]*(?:prv[\s_]*\d*|margin|\+\s*[\d.,]+\s*(?:[mc]m)?)", re.IGNORECASE)
# Each lies within those after it.
_TARGETS = ("gtv", "ctv", "itv", "ptv")


def nestings(labels: Structures) -> list[tuple[str, str]]:
    """The names of each structure that lies within another, and of that other."""
    pairs = []
    for pair, share in labels.overlaps().items():
        if share >= _INSIDE:
            inner, outer = sorted(pair, key=lambda value: _size(labels, value))
            pairs.append((labels.names[inner], labels.names[outer]))
    return pairs


@dataclass
class Overlaps:
    """What is known of how a label's structures overlap. Values are the label's own."""

    # Pairs of names, inner first, from labels that were saved whole.
    nested: Collection[Sequence[str]] = ()
    # The model's mask of the same scan.
    found: Structures | None = None
    # The model's layer of each structure.
    layers: dict[int, int] = field(default_factory=dict)

    def restored(self, labels: Structures) -> Structures:
        """Named `labels`, each with the part that smaller ones hide. Layered labels are whole already."""
        if len(labels.layers) > 1:
            return labels
        parts = {value: part for value in labels.boxes if (part := labels.part(value))}
        shares = self.found.overlaps() if self.found else {}
        hidden: dict[int, dict[int, Part]] = {value: {} for value in parts}
        for inner, outer in itertools.permutations(parts, 2):
            share = shares.get((min(inner, outer), max(inner, outer)), 0.0)
            if part := self._hidden(labels, parts[inner], inner, outer, share):
                hidden[outer][inner] = part
        if not any(hidden.values()):
            return labels

        def whole(value: int) -> np.ndarray:
            mask, filled = labels[value], [value]
            # What lies in a part of it lies in it too: a GTV in the CTV in the PTV.
            for outer in filled:
                for inner, part in hidden.get(outer, {}).items():
                    mask[part.box] |= part.inside
                    if part is parts[inner] and inner not in filled:
                        filled.append(inner)
            return mask

        masks = ((name, whole(value)) for value, name in labels.names.items())
        traits = {labels.names[value]: found for value, found in labels.traits.items()}
        found = Structures.from_masks(masks, labels.shape, labels.affine, traits)
        return replace(found, space=labels.space, ignored=labels.ignored)

    def _hidden(self, labels: Structures, part: Part, inner: int, outer: int, share: float) -> Part | None:
        """The voxels of `inner`, which are `part`, that belong to `outer` as well."""
        names = labels.names[inner], labels.names[outer]
        keys = [structure_key(name) for name in names]
        if _is_part_by_name(*names) or any(keys == [structure_key(name) for name in pair] for pair in self.nested):
            return part
        found = self.found
        if found is None or not {inner, outer} <= found.boxes.keys():
            are_in_two_layers = len({self.layers[value] for value in (inner, outer) if value in self.layers}) == 2
            may_lie_in = are_in_two_layers or _may_lie_in_by_type(*names)
            return part if may_lie_in and _encloses(labels, outer, inner) else None
        if share <= _SLIVER or _size(found, inner) > _size(found, outer):
            return part if _may_lie_in_by_type(*names) and _encloses(labels, outer, inner) else None
        if share >= _INSIDE or (share >= _MOSTLY and _encloses(labels, outer, inner, _SURELY_ENCLOSING)):
            return part
        # The user could not see this part, so it stays as the model had it.
        return Part(part.box, part.inside & (found.layer_of(outer)[part.box] == outer))


def _is_part_by_name(inner: str, outer: str) -> bool:
    """An organ lies in its margin, and a lung in the lungs."""
    without_margin, margins = _MARGIN.subn("", outer)
    if margins:
        return structure_key(without_margin) == structure_key(inner)
    one, both = plain_term(inner), plain_term(outer)
    return bool(one and both and one.subject == both.subject and both.side == "both" and one.side in ("left", "right"))


def _may_lie_in_by_type(inner: str, outer: str) -> bool:
    # A difference, such as PTV-GTV, and a structure called a ring are hollow on purpose.
    if not plain_term(outer) or "ring" in words_of(outer):
        return False
    inner_kind, outer_kind = letters_of(inner)[:3], letters_of(outer)[:3]
    if inner_kind in _TARGETS and outer_kind in _TARGETS:
        return _TARGETS.index(inner_kind) < _TARGETS.index(outer_kind)
    return type_of(outer) == "EXTERNAL"


def _encloses(labels: Structures, outer: int, inner: int, share: float = _ENCLOSING) -> bool:
    near = labels.voxels[grow(labels.boxes[inner], [1] * 3, labels.shape)]
    inside = near == inner
    around = near[ndimage.binary_dilation(inside) & ~inside]
    own, background = np.count_nonzero(around == outer), np.count_nonzero(around == 0)
    return bool(own > share * (own + background) and _reaches_round(labels, outer, inner))


def _reaches_round(labels: Structures, outer: int, inner: int) -> bool:
    """A margin's other neighbour is the body, which it does not enclose however well the two fit."""
    sides = zip(labels.boxes[outer], labels.boxes[inner], strict=True)
    # A margin may be thinner than a slice, and so stop where its organ does.
    return all(big.start <= small.start + 1 and small.stop - 1 <= big.stop for big, small in sides)


def _size(labels: Structures, value: int) -> int:
    part = labels.part(value)
    return part.size if part else 0
