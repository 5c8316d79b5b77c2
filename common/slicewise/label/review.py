"""Reading a saved label as a model will learn it: named, whole, and checked against where the model finds things."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slicewise.label.flattening import Overlaps
from slicewise.label.models import ServedModel
from slicewise_data.core.errors import InputError, NotApplicableError
from slicewise_data.core.structures import Structures

# By Dice: two masks from the first on are of one structure, and two below the second are not.
_SAME_PLACE, _OTHER_PLACE = 0.5, 0.2


@dataclass
class Review:
    """What became of a label, and what speaks against it."""

    labels: Structures
    # Phrases for the user, one for each structure that lies where the model finds another.
    swaps: list[str] = field(default_factory=list)
    # Whether a trained model had a look at it.
    was_checked: bool = False


def review(labels: Structures, scan: Path, models: Sequence[ServedModel], nested: Collection[Sequence[str]]) -> Review:
    """Check named `labels` on the grid of `scan`, and restore what flattening hid. See `Overlaps` for `nested`."""
    result, overlaps = Review(labels), Overlaps(nested)
    for served in models:
        values = served.values_of(labels.names.values())
        if not values or not served.current.is_trained:
            continue
        # From the model's values to the label's.
        own = {values[name]: value for value, name in labels.names.items() if name in values}
        found = None
        with contextlib.suppress(InputError, NotApplicableError):
            mask = served.segment(scan, min_confidence=0)
            found = mask.renumbered(own, labels.names)
            result.swaps += _swaps(labels, mask, own, served)
        result.was_checked = True
        if len(layers := served.current.plan().layer_values) > 1:
            layer_of = {own[value]: number for number, layer in enumerate(layers) for value in layer if value in own}
            overlaps = Overlaps(nested, found, layer_of)
    result.labels = overlaps.restored(labels)
    return result


def _swaps(labels: Structures, mask: Structures, own: dict[int, int], served: ServedModel) -> list[str]:
    drawn = {value: part for value in own if (part := labels.part(own[value]))}
    found = {value: part for value in mask.names if (part := mask.part(value))}

    def dice(drawn_value: int, found_value: int) -> float:
        if drawn_value not in drawn or found_value not in found:
            return 0.0
        one, other = drawn[drawn_value], found[found_value]
        return 2 * one.shared_with(other) / (one.size + other.size)

    # A structure that the model has yet to learn proves nothing, nor does one that is drawn where it is found.
    scores = served.validation_dice
    known = [value for value in found if scores.get(served.labels[value], 1) >= _SAME_PLACE]
    unmatched = [value for value in known if dice(value, value) < _OTHER_PLACE]
    swaps = []
    for value in drawn:
        others = [other for other in unmatched if dice(value, other) >= _SAME_PLACE]
        if others and dice(value, value) < _OTHER_PLACE:
            swaps.append(f"{labels.names[own[value]]} is drawn where the model finds {served.labels[others[0]]}")
    return swaps
