"""UIDs as anonymisers leave them, and substitutes for those that are gone."""

import json
import re

from pydicom.uid import UID, generate_uid


def is_usable(uid: str) -> bool:
    """Whether a result can repeat this UID. Leading zeros pass: archives take them, and the link matters more."""
    return len(uid) <= 64 and bool(re.fullmatch(r"[0-2](\.[0-9]+)+", uid))


def uid_from(*parts: object) -> UID:
    """A valid UID that is the same for the same parts, on any machine."""
    return generate_uid(entropy_srcs=[json.dumps(parts)])


def usable(uid: str, kind: str, *if_empty: object) -> str:
    """`uid`, or else a substitute. That of an invalid UID depends only on it and its kind, so references still meet."""
    if is_usable(uid):
        return uid
    if uid:
        return uid_from(kind, uid)
    return uid_from(kind, *if_empty) if if_empty else ""
