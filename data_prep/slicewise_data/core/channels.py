"""Which series of a study are the channels of a scan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from slicewise_data.core.errors import UsageError
from slicewise_data.core.text import as_list, name_key

_MODALITIES = {"CT": "CT", "MR": "MR", "PT": "PT", "PET": "PT"}
_MOST_CHANNELS = 16
# Where a word starts, also in `eT1W` and `3DT1`, but not in `post1`.
_WORD_START = r"(?:(?<![^\W\d_])|(?<=\dD)|(?-i:(?<=[a-z])(?=[A-Z])))"
# Scanners call these T2 too, but nobody who asks for a T2 means them.
_OTHER_T2 = re.compile(r"flair|dark.?fluid|t2.?(\*|star)", re.IGNORECASE)


@dataclass(frozen=True)
class ChannelChoice:
    """The user's names for the channels, and what training found out about them. A plan stores this."""

    names: tuple[str, ...]
    # The channel on whose series masks lie. Before training it is None, and the labels decide.
    labelled: int | None = None
    # Each channel's modality, once it is known.
    modalities: tuple[str, ...] = ()
    # The least share of the labelled series' body that all channels covered in a training case.
    shared_body: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= (self.labelled or 0) < len(self.names) or len(self.modalities) not in (0, len(self.names)):
            raise ValueError("labelled and modalities must fit the names")

    @classmethod
    def of(cls, names: str | Sequence[str] | None) -> ChannelChoice | None:
        """What `--channels` says; None if it was not given."""
        if names is None:
            return None
        listed = as_list(names)
        if not 0 < len(listed) <= _MOST_CHANNELS:
            raise UsageError(f"--channels takes 1 to {_MOST_CHANNELS} names, such as T1,T2 or CT,PT")
        if len(set(map(name_key, listed))) < len(listed):
            raise UsageError("--channels names one channel twice")
        for name in listed:
            if not all(re.search(r"(?<!\S)[^\s-]", option) for option in name.split("|")):
                raise UsageError(f"the channel '{name}' needs a modality or a word of a series' description")
        return cls(tuple(listed))

    def fits(self, channel: int, modality: str, description: str, part: str | None) -> bool:
        """Whether a volume may be this channel. `part` tells it from others of its series; None if not yet known."""
        if self.modalities and modality != self.modalities[channel]:
            return False
        return any(_fits(option.split(), modality, description, part) for option in self.names[channel].split("|"))


def modality_in(name: str) -> str | None:
    """The modality that a channel's name starts with, if it does."""
    return _MODALITIES.get(re.split(r"[\s|]", name)[0].upper())


def _fits(words: list[str], modality: str, description: str, part: str | None) -> bool:
    if wanted := modality_in(words[0]):
        if modality != wanted:
            return False
        words = words[1:]
    if "t2" in map(str.casefold, words) and _OTHER_T2.search(description) and not _OTHER_T2.search(" ".join(words)):
        return False
    for word in words:
        if word.startswith(":"):
            is_met = part is None or word[1:].casefold() in part.casefold().split("_")
        elif word.startswith("-"):
            is_met = word == "-" or not _holds(description, word[1:])
        else:
            is_met = _holds(description, word)
        if not is_met:
            return False
    return True


def _holds(description: str, word: str) -> bool:
    """`T1` is in `t1_mprage` and `T1W`, but not in `T12 spine`."""
    pattern = r"[\s_-]*".join(map(re.escape, re.split(r"[_-]+", word)))
    start = r"(?<!\d)" if word[0].isdigit() else _WORD_START if word[0].isalpha() else ""
    end = r"(?!\d)" if word[-1].isdigit() else ""
    return bool(re.search(start + pattern + end, description, re.IGNORECASE))
