"""Which names mean the same structure. A wrong join is worse than a missed one, so doubtful names stay apart."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from slicewise_data.core.organs import ORGANS, SHORT_FORMS, Organ

_SIDES = {**dict.fromkeys(("left", "lft", "lt", "l"), "left"), **dict.fromkeys(("right", "rgt", "rt", "r"), "right")}
_BOTH = {"both", "bilateral", "bilat", "total", "combined", "common"}
_AMERICAN = {"tumour": "tumor", "oedema": "edema", "oesophag": "esophag"}
_TARGET = re.compile(r"[is]?(?:gtv|ctv|ptv|itv)")
_DISTANCE = re.compile(r"(\d{1,4}(?:\.\d{1,4})?|\.\d{1,4})(mm|cm)")


class Term(NamedTuple):
    """A name, or one side of a sum or difference of names."""

    organ: Organ | None
    # The organ's meaning, or else the letters of the name.
    subject: str
    # left, right, both or empty.
    side: str = ""
    # Such as prv or prv03 for a planning organ at risk volume, which is not the organ.
    margin: str = ""


@functools.lru_cache(maxsize=4096)
def structure_key(name: str) -> str:
    """What all spellings of one structure's name share: `Parotid_L`, `Lt Parotid` and `left_parotid` have one key."""
    # TG-263 marks a helper structure with a leading underscore.
    key = "_" if name.strip().startswith("_") else ""
    for sign, text in _signed_parts(name):
        term = _term(text)
        key += sign + ":".join((term.subject, term.side, term.margin)).rstrip(":")
    return key or name.strip()


def plain_term(name: str) -> Term | None:
    """The name's meaning, unless it is a margin, a sum, a difference or a helper structure."""
    parts = _signed_parts(name)
    if len(parts) > 1 or name.strip().startswith("_"):
        return None
    term = _term(parts[0][1])
    return None if term.margin else term


def words_of(name: str) -> list[str]:
    """A name's words in lower case, whether separators or capitals part them."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).casefold()
    # A point or comma within a number is part of it.
    return re.sub(r"[\s_\-()\[\]]|(?<!\d),|[.,](?!\d)", " ", text).replace(",", ".").split()


def letters_of(name: str) -> str:
    """What two spellings share that differ only in letter case and separators."""
    return _joined(words_of(name))


def match_names(
    names: Iterable[str], known: Mapping[int, str], aliases: Mapping[int, Collection[str]] | None = None
) -> dict[str, int]:
    """For each of one file's `names` that is a `known` structure, that structure's value. No two get the same.

    The closest spelling wins. A name that fits two structures equally well, or two names that fit one, match nothing.
    """
    own = [(value, name) for value, name in known.items()]
    other = [(value, alias) for value in known for alias in (aliases or {}).get(value, ())]
    rounds: list[tuple[Callable[[str], object], list[tuple[int, str]]]] = [
        (str.strip, own),
        (_same_letters, own),
        (str.strip, other),
        (_same_letters, other),
        (structure_key, own),
        (structure_key, other),
    ]
    pending, matches = list(dict.fromkeys(names)), dict[str, int]()
    for key, spellings in rounds:
        taken = set(matches.values())
        values: dict[object, set[int]] = {}
        for value, spelling in spellings:
            values.setdefault(key(spelling), set()).add(value)
        fits = {name: values.get(key(name), set()) - taken for name in pending}
        claims = Counter(value for found in fits.values() for value in found)
        for name, found in fits.items():
            if len(found) == 1 and claims[min(found)] == 1:
                matches[name] = min(found)
        pending = [name for name in pending if name not in matches]
    return matches


def _same_letters(name: str) -> tuple[str, str]:
    return structure_key(name), letters_of(name)


def _signed_parts(name: str) -> list[tuple[str, str]]:
    """The parts of a sum or difference, each with its sign. Most hyphens only separate words."""
    text = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", name))
    first, *rest = re.split(r"([+-])", text)
    parts = [("", first)]
    for sign, following in itertools.batched(rest, 2, strict=True):
        own_sign, before = parts[-1]
        if sign == "+" or _subtracts(before, following):
            parts.append((sign, following))
        else:
            parts[-1] = own_sign, f"{before} {following}"
    return parts


def _subtracts(before: str, following: str) -> bool:
    """`Lung-GTV`, `Brain-Brainstem` and `Body-5` take something away; `Parotid-L` and `GTV-1` do not."""
    first, second = _term(before), _term(following)
    if second.subject[:1].isdigit():
        return bool(first.organ) or second.subject.startswith("0") or second.subject.endswith("mm")
    if not first.subject or _term(f"{before} {following}").organ:
        return False
    is_structure = first.organ or _TARGET.match(first.subject)
    return bool(_TARGET.match(second.subject) or (second.organ and is_structure))


def _term(text: str) -> Term:
    words = words_of(text)
    words = SHORT_FORMS.get("".join(words), " ".join(words)).split()
    margins = [word for word in words if re.fullmatch(r"prv\d*", word)]
    words = [word for word in words if word not in margins]
    # The L of `L 5` is a vertebra's.
    pairs = itertools.pairwise([*words, ""])
    sides = [word for word, following in pairs if word in _SIDES and not (word == "l" and following.isdigit())]
    side = ""
    if len(sides) == 1:
        side = _SIDES[sides[0]]
        words.remove(sides[0])
    letters = _joined(words)
    if distance := _DISTANCE.fullmatch(letters):
        letters = f"{float(distance[1]) * (10 if distance[2] == 'cm' else 1):g}mm"
    organ, implied = _organ_in(words)
    if organ is None or (side and implied in ("left", "right")):
        return Term(None, letters, side, "".join(margins))
    return Term(organ, organ.meaning, side or implied, "".join(margins))


def _organ_in(words: list[str]) -> tuple[Organ | None, str]:
    """The organ that the words name, and the side that a plural, a word such as `total` or an affix implies."""
    letters = _bare(_joined(words))
    if letters in _organs():
        return _organs()[letters], ""
    single = _bare(_joined([word for word in words if word not in _BOTH]))
    readings = [(single, "both"), (single.removesuffix("s"), "both")]
    for affix, side in _SIDES.items():
        readings.append((letters.removeprefix(affix), side))
        # `retinal` and `scapular` have no side.
        if len(affix) > 1 or not letters.endswith(f"a{affix}"):
            readings.append((letters.removesuffix(affix), side))
    for rest, side in readings:
        organ = _organs().get(rest)
        if organ and organ.is_paired:
            return organ, side
    return None, ""


def _joined(words: Iterable[str]) -> str:
    """The words without separators, except between numbers: `5 6` is not `56`."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))
    for british, american in _AMERICAN.items():
        text = text.replace(british, american)
    return text


def _bare(letters: str) -> str:
    return re.sub("gla?nd", "", letters)


@functools.cache
def _organs() -> dict[str, Organ]:
    """Each organ by the letters of its spellings, with their words in every order."""
    organs = {}
    for organ in ORGANS:
        for spelling in filter(None, (organ.meaning.lower(), *organ.spellings.split(", "))):
            for words in itertools.permutations(spelling.split()):
                organs[_bare("".join(words))] = organ
    return organs
