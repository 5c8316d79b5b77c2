"""Which names mean the same structure."""

from collections.abc import Collection, Iterable, Mapping

from slicewise_data.core.text import name_key


def structure_key(name: str) -> str:
    """What all spellings of one structure's name share."""
    return name_key(name)


def match_names(
    names: Iterable[str], known: Mapping[int, str], aliases: Mapping[int, Collection[str]] | None = None
) -> dict[str, int]:
    """For each of one file's `names` that is a `known` structure, that structure's value. No two get the same."""
    names, matches = list(names), dict[str, int]()
    for key in (str.strip, structure_key):
        values = {key(alias): value for value in known for alias in (*(aliases or {}).get(value, ()), known[value])}
        for name in names:
            value = values.get(key(name))
            if value is not None and name not in matches and value not in matches.values():
                matches[name] = value
    return matches
