"""The structures of a whole data set: which spellings are one structure, and which structures are learnt."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from slicewise_data.core.anatomy import EQUIPMENT_TYPES, Colour, type_of
from slicewise_data.core.errors import unknown_name
from slicewise_data.core.names import letters_of, match_names, structure_key
from slicewise_data.core.structures import Traits
from slicewise_data.core.text import name_key


@dataclass(frozen=True)
class Entry:
    """One structure of a data set."""

    name: str
    # Exactly as the files have them, the commonest first.
    spellings: tuple[str, ...]
    colour: Colour | None = None
    type: str | None = None
    is_trained: bool = True

    @property
    def aliases(self) -> tuple[str, ...]:
        """The spellings besides its name."""
        return tuple(spelling for spelling in self.spellings if spelling != self.name)


def placeholder(value: int) -> str:
    """The name of a structure that its files only number."""
    return f"label_{value}"


def is_placeholder(name: str) -> bool:
    """Whether the name was made up for a value, and so says nothing of what the structure is."""
    return name == "foreground" or number_in(name) is not None


def catalogue(
    cases: Sequence[Mapping[str, Traits]], declared: Mapping[str, Traits], small: Collection[str] = ()
) -> list[Entry]:
    """Join the spellings in each case's labels, and those that the data set declares, into structures.

    What is `small` is no body outline whatever its name, as the `body` of a pancreas is not.
    """
    counts = Counter(spelling for case in cases for spelling in case)
    # Of equally common spellings, the first that occurs leads.
    ranks = {spelling: rank for rank, (spelling, _) in enumerate(counts.most_common())}
    stated: dict[str, list[Traits]] = defaultdict(list)
    for case in cases:
        for spelling, traits in case.items():
            stated[spelling].append(traits)
    entries = []
    for group in _groups(cases, declared, counts):
        ranked = sorted(dict.fromkeys(group), key=lambda spelling: ranks.get(spelling, len(ranks)))
        name = group[0] if group[0] in declared else ranked[0]
        found = [traits for spelling in group for traits in stated[spelling]]
        given = declared.get(name, Traits())
        kind = given.type or _commonest(traits.type for traits in found)
        told = type_of(name, kind)
        kind = kind if told == "EXTERNAL" and name in small else told
        colour = given.colour or _commonest(traits.colour for traits in found)
        others = [spelling for spelling in ranked if spelling != name]
        entries.append(Entry(name, (name, *others), colour, kind, kind not in EQUIPMENT_TYPES))
    if not any(entry.is_trained for entry in entries):
        # Where nothing else is drawn, the markers are what the user is after.
        entries = [replace(entry, is_trained=True) for entry in entries]
    return sorted(entries, key=lambda entry: (name_key(entry.name), entry.name))


def find_entry(name: str, entries: Sequence[Entry]) -> Entry | None:
    """The structure that a name means, in any spelling."""
    known = {index: entry.name for index, entry in enumerate(entries)}
    index = match_names([name], known, {index: entry.aliases for index, entry in enumerate(entries)}).get(name)
    return None if index is None else entries[index]


def with_only(names: Sequence[str], entries: Sequence[Entry], choices: Iterable[str]) -> list[Entry]:
    """The entries with just these to be trained. `choices` are offered for a name that means none of them."""
    chosen = []
    for name in names:
        entry = find_entry(name, entries)
        if entry is None:
            raise unknown_name("structure", name, {*choices, *(entry.name for entry in entries)})
        chosen.append(entry)
    return [replace(entry, is_trained=entry in chosen) for entry in entries]


def numbered(entries: Sequence[Entry], fixed: Mapping[str, int]) -> dict[int, Entry]:
    """The trained structures by value: the value that their files have for a spelling, or else the next free one."""
    values: dict[int, Entry] = {}
    free = max(fixed.values(), default=0) + 1
    for entry in entries:
        own = [fixed[spelling] for spelling in entry.spellings if spelling in fixed]
        if entry.is_trained and own:
            values[min(own)] = entry
        elif entry.is_trained:
            values[free] = entry
            free += 1
    return dict(sorted(values.items()))


def traits_of(entry: Entry, value: int, fixed_values: Mapping[str, int]) -> Traits:
    """The traits with which `read_as` finds a structure. Other values of a label map become aliases, as `label_2`."""
    merged = [fixed_values[name] for name in entry.spellings if fixed_values.get(name, value) != value]
    aliases = dict.fromkeys([*entry.aliases, *map(placeholder, merged)])
    return Traits(tuple(aliases), entry.colour, entry.type)


def number_in(name: str) -> int | None:
    """The value for which this name is the placeholder, if it is one."""
    digits = name.rpartition("_")[2]
    return int(digits) if digits.isdecimal() and len(digits) < 6 and name == placeholder(int(digits)) else None


def _groups(cases: Sequence[Collection[str]], declared: Mapping[str, Traits], counts: Counter[str]) -> list[list[str]]:
    """Spellings with one key are joined, unless some file has both: there they are two structures."""
    rivals: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        for spellings in _by_key(case).values():
            for spelling in spellings:
                rivals[spelling].update(set(spellings) - {spelling})
    groups = [[name, *traits.aliases] for name, traits in declared.items()]
    placed = {spelling for group in groups for spelling in group}
    by_key: dict[str, list[list[str]]] = defaultdict(list)
    for group in groups:
        for key in _by_key(group):
            by_key[key].append(group)
    # Rivals come first, so that a third spelling sees both of the structures that it might be.
    for spelling in sorted(counts.keys() - placed, key=lambda name: (not rivals[name], -counts[name], name)):
        fitting = [group for group in by_key[structure_key(spelling)] if rivals[spelling].isdisjoint(group)]
        if len(fitting) > 1:
            fitting = [group for group in fitting if letters_of(spelling) in map(letters_of, group)]
        if len(fitting) == 1:
            fitting[0].append(spelling)
        else:
            groups.append([spelling])
            by_key[structure_key(spelling)].append(groups[-1])
    return groups


def _by_key(spellings: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for spelling in spellings:
        found[structure_key(spelling)].append(spelling)
    return found


def _commonest[Item](items: Iterable[Item | None]) -> Item | None:
    counts = Counter(item for item in items if item)
    return counts.most_common(1)[0][0] if counts else None
