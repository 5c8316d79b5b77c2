"""Which structure of a mask is which of the labels: by name, and by value only where that is safe."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slicewise.evaluation.predictions import Prediction
from slicewise.plan.plan import Plan
from slicewise_data.core.anatomy import Colour, colour_of
from slicewise_data.core.errors import InputError
from slicewise_data.core.names import match_names, structure_key
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.datasets.catalogue import Entry, is_placeholder, numbered, traits_of
from slicewise_data.datasets.survey import Survey

_CURE = 'name the values in a labels.json beside the masks, as in {"1": "liver"}, and in the data set\'s dataset.json'
_BINARY_VALUES = {1, 255}
# A structure that has this Dice with another value, and hardly any with its own, goes by that other value.
_TELLING_DICE = 0.3


@dataclass(frozen=True)
class Scored:
    """The structures to be scored, in the terms that `read_as` takes."""

    labels: dict[int, str]
    traits: dict[int, Traits]
    surveyed: Survey
    # The data set's structures that are not among them.
    left_out: Sequence[str] = ()

    @classmethod
    def of(cls, surveyed: Survey, plan: Plan | None = None) -> Scored:
        """All of the data set's structures, or those that a model has, under the model's names."""
        if plan is None:
            return cls(surveyed.labels, surveyed.traits, surveyed)
        if not surveyed.is_named:
            return cls(plan.labels, plan.traits, surveyed)
        if _are_nameless(plan.labels):
            known = {value: name for value, name in surveyed.labels.items() if value in plan.labels}
            labels = known if known and surveyed.fixed_values else surveyed.labels
            return cls(labels, surveyed.traits, surveyed, [n for v, n in surveyed.labels.items() if v not in labels])
        parts = _parts_by_value(surveyed.entries, plan)
        if not parts:
            drawn, found_names = ", ".join(surveyed.labels.values()), ", ".join(plan.labels.values())
            raise InputError(f"the data set has {drawn}, but the model finds {found_names}")
        entries = []
        for value, found in parts.items():
            spellings = tuple(spelling for entry in found for spelling in entry.spellings)
            entries.append(Entry(plan.labels[value], spellings, plan.colour_of(value), found[0].type))
        chosen, used = numbered(entries, surveyed.fixed_values), [entry for found in parts.values() for entry in found]
        return cls(
            {value: entry.name for value, entry in chosen.items()},
            {value: traits_of(entry, value, surveyed.fixed_values) for value, entry in chosen.items()},
            surveyed,
            [entry.name for entry in surveyed.entries if entry.is_trained and entry not in used],
        )

    def colour_of(self, value: int) -> Colour:
        """The user's own colour for a structure, or else ours."""
        return self.traits.get(value, Traits()).colour or colour_of(value)

    def in_regions(self, prediction: Prediction) -> Prediction:
        """A nameless mask for a data set of nnU-Net's regions, read as that data set's own label files are."""
        regions, mask = self.surveyed.dataset.regions, prediction.mask
        if not regions or mask.names:
            return prediction
        masks = ((name, np.isin(mask.voxels, values)) for name, values in regions.items())
        whole = replace(Structures.from_masks(masks, mask.shape, mask.affine), notes=mask.notes)
        return Prediction(whole, has_own_values=False, is_flat=False)

    def goes_by_value(self, prediction: Prediction) -> bool:
        """Whether the mask or the labels have no names to match."""
        return prediction.has_own_values and (_are_nameless(prediction.mask.names) or not self.surveyed.is_named)

    def values_in(self, prediction: Prediction) -> dict[int, int]:
        """The mask's own value for each label that it has."""
        mask = prediction.mask
        if not self.goes_by_value(prediction):
            aliases = {value: traits.aliases for value, traits in self.traits.items()}
            values = match_names(mask.names.values(), self.labels, aliases)
            return {values[name]: own for own, name in mask.names.items() if name in values}
        own_values = list(mask.names or mask.boxes)
        # One structure on each side needs no names, unless a value says that it is one of several.
        if len(own_values) == len(self.labels) == 1 and {*own_values, *self.labels} <= _BINARY_VALUES:
            return {next(iter(self.labels)): own_values[0]}
        if own_values and not self.surveyed.fixed_values:
            raise InputError(
                "the masks only number their structures and the labels only name theirs, so they cannot be matched; "
                'name the values in a labels.json beside the masks, as in {"1": "liver"}'
            )
        return {value: value for value in self.labels}

    def refuse_other_numbering(self, suspects: Counter[tuple[int, int]], drawn: Counter[int]) -> None:
        """Raise if in most cases a label lay under another of the masks' values than its own."""
        for (value, own), count in suspects.items():
            if count > drawn[value] / 2:
                raise InputError(
                    f"the masks are numbered otherwise than the labels: their {own} lies on {self.labels[value]}, "
                    f"which is {value} there; {_CURE}"
                )


def value_lying_on(truth: Structures, value: int, mask: Structures, own_dice: float) -> int | None:
    """Another of the mask's values that fits a label far better than its own does."""
    part = truth.part(value) if own_dice < _TELLING_DICE / 2 else None
    if part is None:
        return None
    under = np.concatenate([layer[part.box][part.inside] for layer in mask.layers])
    counts = np.bincount(under[under > 0], minlength=1)
    best = int(counts.argmax())
    other = mask.part(best)
    return best if other and 2 * counts[best] / (part.size + other.size) > _TELLING_DICE else None


def _are_nameless(names: Mapping[int, str]) -> bool:
    return all(map(is_placeholder, names.values()))


def _parts_by_value(entries: Sequence[Entry], plan: Plan) -> dict[int, list[Entry]]:
    """The data set's structures that make up each of the model's: one, unless several were merged for training."""
    aliases = {value: traits.aliases for value, traits in plan.traits.items()}
    matches = match_names([entry.name for entry in entries], plan.labels, aliases)
    parts = {matches[entry.name]: [entry] for entry in entries if entry.name in matches}
    for entry in entries:
        if entry.name in matches:
            continue
        for value, name in plan.labels.items():
            keys = {structure_key(other.name) for other in parts.get(value, ())}
            # Two spellings of one name that the data set keeps apart stay apart.
            if _shares(entry.spellings, (name, *aliases.get(value, ()))) and structure_key(entry.name) not in keys:
                parts.setdefault(value, []).append(entry)
                break
    return dict(sorted(parts.items()))


def _shares(spellings: Collection[str], others: Collection[str]) -> bool:
    return not set(map(structure_key, spellings)).isdisjoint(map(structure_key, others))
