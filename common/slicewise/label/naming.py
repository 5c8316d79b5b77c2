"""Which structure each value of a saved label stands for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from slicewise.label.models import ServedModel
from slicewise_data.core.errors import InputError
from slicewise_data.core.structures import Structures

# Slicer leaves these segments out of its list, and out of a label map, but not out of a .seg.nrrd.
_NO_STRUCTURES = ("background", "foreground_scribbles", "background_scribbles")


def named(
    labels: Structures, info: Mapping[str, Any], models: Sequence[ServedModel], may_be_from_run: bool = False
) -> Structures:
    """`labels` with a name for each structure drawn, from the file, from its record `info`, or from the model.

    A value without a name is refused. With `may_be_from_run`, unnamed values may also be those of Run's masks.
    """
    present = set(labels.boxes)
    if labels.names:
        # Run marks what it did not find as known to be absent, which only the user could say.
        counted = present if info.get("label_info") else labels.names.keys()
        names = {value: name for value, name in labels.names.items() if value in counted}
    elif info.get("label_info"):
        names = _listed_names(info, present)
    else:
        names = _model_names(models, present, may_be_from_run)
    # Segments of one name are one structure.
    values = {name: value for value, name in names.items() if name not in _NO_STRUCTURES}
    mapping = {value: values[name] for value, name in names.items() if name in values}
    return labels.renumbered(mapping, {value: name for name, value in values.items()})


def in_terms_of(served: ServedModel, labels: Structures) -> Structures:
    """Those of the named `labels` that the model knows, under its values, names and colours."""
    values = served.values_of(labels.names.values())
    mapping = {value: values[name] for value, name in labels.names.items() if name in values}
    own = labels.renumbered(mapping, {value: served.labels[value] for value in sorted(mapping.values())})
    traits = own.traits | served.traits
    return replace(own, traits={value: traits[value] for value in own.names if value in traits})


def listing(labels: Structures) -> list[dict[str, Any]]:
    """The names of `labels` as MONAI Label's `label_info`."""
    return [{"name": name, "idx": value} for value, name in sorted(labels.names.items())]


def _listed_names(info: Mapping[str, Any], present: set[int]) -> dict[int, str]:
    try:
        by_place = {place: entry["name"].strip() for place, entry in enumerate(info["label_info"], start=1)}
        indices = [int(entry.get("idx", place)) for place, entry in enumerate(info["label_info"], start=1)]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError('label_info should list each structure, as in [{"name": "liver", "idx": 1}]') from error
    by_index = dict(zip(indices, by_place.values(), strict=True))
    # Slicer numbers segments by their place in the list, while its idx also counts those that it left out.
    may_be_slicers = indices == sorted(indices) and indices[-1] - len(indices) <= len(_NO_STRUCTURES)
    readings = [by_index]
    if may_be_slicers and not info.get("idx_is_value"):
        readings.insert(0 if "client_id" in info else 1, by_place)
    for names in readings:
        if present <= names.keys():
            return {value: names[value] for value in sorted(present)}
    raise InputError(f"the label holds {_values(present - by_index.keys())}, for which it gives no name")


def _model_names(models: Sequence[ServedModel], present: set[int], may_be_from_run: bool) -> dict[int, str]:
    numberings = [served.labels for served in models]
    if may_be_from_run:
        numberings += [dict(enumerate(served.labels.values(), start=1)) for served in models]
    readings = []
    for names in numberings:
        reading = {value: names[value] for value in sorted(present) if value in names}
        if len(reading) == len(present) and reading not in readings:
            readings.append(reading)
    if not readings:
        nearest = min(numberings, key=lambda names: len(present - names.keys()))
        declared = ", ".join(f"{value} {name}" for value, name in nearest.items())
        raise InputError(
            f"the label holds {_values(present - nearest.keys())}, which the model does not declare; it has {declared}"
        )
    if len(readings) > 1:
        one, other = (", ".join(reading.values()) for reading in readings[:2])
        raise InputError(f"the label's values may mean {one} or {other}; send label_info, or a .seg.nrrd with names")
    return readings[0]


def _values(values: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(values)[:8]))
    return f"the value {shown}" if len(values) == 1 else f"the values {shown}"
