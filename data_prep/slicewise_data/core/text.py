"""Names as people type them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any


def name_key(name: str) -> str:
    """What two spellings of a name share: letter case, separators and Unicode form do not matter."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()


def as_list(value: str | Sequence[Any] | None) -> list[str]:
    """A list, or text with commas, as a list of names."""
    items = value.split(",") if isinstance(value, str) else value or []
    return [text for item in items if (text := str(item).strip())]


def is_url(text: str) -> bool:
    """Whether the text is a web address rather than a path."""
    return text.lower().startswith(("http://", "https://"))
