"""Sentences that tell the user how a data set's labels were taken."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from slicewise_data.core.anatomy import EQUIPMENT_TYPES
from slicewise_data.core.names import structure_key
from slicewise_data.datasets.case import Unlabelled, listed
from slicewise_data.datasets.catalogue import Entry
from slicewise_data.datasets.fingerprint import Fingerprint

_MOST_ALIKE = 5
# A word that is a number or a file's name. `PTV70` is neither.
_PARTICULAR = re.compile(r"(?<!\S)[(]?[-+]?\d\S*|\S+\.(?:dcm|nii|nrrd|mh[ad]|png|gz)\S*|\S*\d\.\d+\.\d\S*")


def grouped(notes: Mapping[str, Iterable[str]]) -> list[str]:
    """Each case's notes, with one sentence for those that differ only in their figures and file names."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for case, own in notes.items():
        own_name = re.compile(rf"(?<![^\W_]){re.escape(case)}(?![^\W_])")
        for note in dict.fromkeys(own):
            groups[_PARTICULAR.sub("#", own_name.sub("#", note))][note].append(case)
    sentences = []
    for alike in groups.values():
        (note, cases), *others = alike.items()
        rest = list(dict.fromkeys(case for _, more in others for case in more))
        if set(rest) & set(cases):
            # Two of a kind in one case are about different structures, such as `PTV 56` and `PTV 70`.
            sentences += [_sentence(text, where) for text, where in list(alike.items())[:_MOST_ALIKE]]
            if len(alike) > _MOST_ALIKE:
                sentences.append(f"{len(alike) - _MOST_ALIKE} more notes are like these.")
        else:
            sentences.append(_sentence(note, cases) + (f" Likewise in {listed(rest)}." if rest else ""))
    return sentences


def on_names(entries: Sequence[Entry], cases: Mapping[str, Collection[str]], unlisted: Sequence[str]) -> list[str]:
    """What was joined, kept apart and left out. `cases` holds each case's spellings."""
    used = {spelling for spellings in cases.values() for spelling in spellings}
    sentences, by_key = [], defaultdict(list)
    for entry in (entry for entry in entries if entry.is_trained):
        by_key[structure_key(entry.name)].append(entry.name)
        if aliases := [alias for alias in entry.aliases if alias in used]:
            sentences.append(f"Taken as {entry.name}: {', '.join(aliases)}.")
        if partial := _partly_drawn(entry, cases):
            sentences.append(f"Only some parts of {entry.name} are drawn in {listed(partial)}, and count as all of it.")
    for names in by_key.values():
        if len(names) > 1:
            sentences.append(
                f"{' and '.join(names)} may mean one thing, but are kept apart; structures.csv can merge them."
            )
    left_out = [entry for entry in entries if not entry.is_trained and entry.name not in unlisted]
    reasons = {
        "Left out as couches or markers": [entry.name for entry in left_out if entry.type in EQUIPMENT_TYPES],
        "Left out as asked": [entry.name for entry in left_out if entry.type not in EQUIPMENT_TYPES],
        "Left out, as no row of the table of structures has them": list(unlisted),
    }
    return sentences + [f"{reason}: {', '.join(names)}." for reason, names in reasons.items() if names]


def on_undrawn(labels: Mapping[int, str], uncontoured: Mapping[str, Collection[int]]) -> list[str]:
    """Where each structure is not drawn. Those that are missing from the same cases share a sentence."""
    sentences = _where("not drawn", labels, uncontoured)
    if sentences:
        sentences.append(
            "What is not drawn counts as unknown there, not as background; "
            "if it is truly absent, set missing to background."
        )
    return sentences


def on_gaps(labels: Mapping[int, str], prints: Mapping[str, Fingerprint]) -> list[str]:
    """Where each structure is drawn on some slices only."""
    sparse = {
        case: [value for value, structure in print_.structures.items() if structure.has_gaps]
        for case, print_ in prints.items()
    }
    sentences = _where("drawn on only some slices", labels, sparse)
    if sentences:
        sentences.append(
            "The gaps between drawn slices count as unknown, not as background; "
            "if they are truly empty, set missing to background."
        )
    return sentences


def on_scribbles(prints: Mapping[str, Fingerprint]) -> list[str]:
    """Which cases are scribbled."""
    cases = [case for case, print_ in prints.items() if print_.coverage == "strokes"]
    sentence = (
        f"The labels of {listed(cases)} are scribbles. "
        "What lies between the strokes counts as unknown, and what lies far from every structure as background."
    )
    return [sentence] if cases else []


def on_unlabelled(scans: Sequence[Unlabelled]) -> list[str]:
    """Which scans have no label."""
    names = listed([scan.name for scan in scans])
    return [f"{len(scans)} scan(s) have no label, and training uses them as unlabelled: {names}."] if scans else []


def _where(state: str, labels: Mapping[int, str], values: Mapping[str, Collection[int]]) -> list[str]:
    by_cases = defaultdict(list)
    for value, name in labels.items():
        if cases := tuple(case for case, own in values.items() if value in own):
            by_cases[cases].append(name)
    return [
        f"{', '.join(names)} {'are' if len(names) > 1 else 'is'} {state} in {listed(cases)}."
        for cases, names in by_cases.items()
    ]


def _sentence(note: str, cases: Sequence[str]) -> str:
    return f"In {listed(cases)}: {note.rstrip('.')}."


def _partly_drawn(entry: Entry, cases: Mapping[str, Collection[str]]) -> list[str]:
    """The cases that have fewer of the parts that were merged than another has, and not the whole either."""
    if len(set(map(structure_key, entry.spellings))) < 2:
        return []
    parts = {
        case: frozenset(structure_key(spelling) for spelling in entry.spellings if spelling in spellings)
        for case, spellings in cases.items()
    }
    kinds, whole = set(parts.values()), structure_key(entry.name)
    return [case for case, own in parts.items() if own and whole not in own and any(own < other for other in kinds)]
