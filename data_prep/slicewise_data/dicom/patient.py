"""Striking a patient's name and birth date from text that leaves the DICOM files."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

from slicewise_data.core.names import plain_term
from slicewise_data.core.organs import ORGANS

# Test patients and pseudonyms are named with such words, and structures need them.
_OTHER_WORDS = """
    abdomen air arm avoid ball base bed bolus bones boost cancer couch ct ctv cyst dose duct edema fat foot glands gtv
    gy hand heads high hip hn insert itv knee left leg lesion level ln low lt lymph marker marrow mass met mr mri muscle
    neck node nodes nodule oar organ pelvis pet phantom posterior primary prv ptv rib ribs right ring roi rt skin skull
    spine table target thorax tissue total tumor tumour ventricle vertebra vessel water
    auge blase coeur foie herz hirn leber lunge magen milz niere
"""
_ORGAN_WORDS = " ".join(f"{organ.meaning} {organ.spellings}" for organ in ORGANS)
_CONTOURING_WORDS = frozenset(re.findall(r"[a-z]+", f"{_OTHER_WORDS} {_ORGAN_WORDS}".lower()))
# Folders are called so, and so are anonymised patients.
_NOBODY = re.compile("patient|case|subject|study|phantom|test|anonym(ous|i[sz]ed)|anon", re.IGNORECASE)
_SEPARATORS = r"[\s_^,.;:/-]"
# Between a letter and anything else, or between the words of `GtvSmith` or `GTVSmith`.
_EDGE = r"(?:(?<![^\W\d_])|(?![^\W\d_])|(?-i:(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])))"
_GERMAN = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ß": "ss"})


@dataclass(frozen=True, repr=False)
class Patient:
    """Kept only to strike the name and the birth date from other text."""

    name: str
    id: str
    birth_date: str

    def scrub(self, text: str) -> str:
        """`text` with `***` for each part of the name and for the birth date."""
        # Short parts would strike out too much within other words.
        parts = [re.escape(p) if len(p) > 3 else rf"(?<![^\W\d_]){re.escape(p)}(?![^\W\d_])" for p in self._parts]
        private = "|".join([*parts, *self._dates])
        if not private:
            return text
        pieces = re.split(rf"(?<![^\W_]){re.escape(self.id)}(?![^\W_])", text) if self._holds_id else [text]
        return self.id.join(re.sub(private, "***", piece, flags=re.IGNORECASE) for piece in pieces)

    def is_named_in(self, name: str) -> bool:
        """Whether a folder's or file's name holds a part of the patient's, or the birth date."""
        rest = name if self._holds_id else _NOBODY.sub(" ", name)
        return self.scrub(rest) != rest

    def strike_from_structure(self, name: str) -> str:
        """A structure's name without the patient, so that `GTV Smith` is the `GTV` of other scans. It may be empty."""
        is_pseudonym = _words(self.name) == _words(self.id) and re.search(r"\d", self.id)
        parts = [] if is_pseudonym else [part for part in self._parts if not _is_contouring_word(part)]
        private = [rf"(?<!\d){pattern}(?!\d)" for pattern in self._dates]
        if len(self.id) > 4 and not _is_contouring_word(self.id):
            private.append(rf"(?<![^\W_]){re.escape(self.id)}(?![^\W_])")
        if parts:
            # Whole words, so that Mrs Andi keeps her mandible, and also as in `gtvwang` and `johnsmith`.
            any_part = f"(?:{'|'.join(map(re.escape, parts))})+"
            private += [f"(?:{_EDGE}|(?<=[cgip]tv)){any_part}(?:{_EDGE}|(?=[cgip]tv))"]
            private += [re.escape(part) for part in parts if _is_unmistakable(part)]
        if not private:
            return name
        pattern = rf"{_SEPARATORS}*(?:{'|'.join(private)})"
        struck, count = re.subn(pattern, "", unicodedata.normalize("NFC", name), flags=re.IGNORECASE)
        if not count:
            return name
        return re.sub(rf"\(\W*\)|\[\W*\]|^{_SEPARATORS}+", "", struck).strip(" _^,;:/-")

    @cached_property
    def _parts(self) -> list[str]:
        """Longest first, each also as typed without accents. Single letters would strike out too much."""
        parts = set()
        for word in _words(self.name):
            plain = "".join(c for c in unicodedata.normalize("NFD", word) if not unicodedata.combining(c))
            if len(word) > 1 and not word.isdigit():
                parts |= {word, unicodedata.normalize("NFC", plain), word.translate(_GERMAN)}
        return sorted(parts, key=lambda part: (-len(part), part))

    @cached_property
    def _dates(self) -> list[str]:
        if not re.fullmatch(r"\d{8}", self.birth_date):
            return []
        year, month, day = self.birth_date[:4], self.birth_date[4:6], self.birth_date[6:]
        orders = ((year, month, day), (day, month, year), (month, day, year))
        return [r"[-./_ ]?".join(order) for order in orders]

    @property
    def _holds_id(self) -> bool:
        """Whether the name is a pseudonym made of the ID, which then names nobody."""
        name, own = _words(self.name), _words(self.id)
        if re.search(r"\d", self.id):
            return "".join(own) in "".join(name)
        return bool(own) and f" {' '.join(own)} " in f" {' '.join(name)} "


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFC", text).lower())


def _is_contouring_word(word: str) -> bool:
    letters = word.lower().rstrip("0123456789")
    term = plain_term(letters)
    return letters in _CONTOURING_WORDS or bool(term and term.organ)


def _is_unmistakable(part: str) -> bool:
    """Whether a part of a name can be struck even from within another word."""
    # Chinese and Japanese have no letter case, and no spaces between words.
    is_long = len(part) > 4 or part.upper() == part
    return is_long and not any(part in word for word in _CONTOURING_WORDS)
