"""One kind of error for a damaged file, whichever library met it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slicewise_data.core.errors import InputError, SlicewiseError, describe


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on this file into an error that names the file, and not its folders."""
    try:
        yield
    except SlicewiseError:
        raise
    except Exception as error:  # Each library has its own exceptions for a damaged file.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
        raise InputError(f"cannot read {path.name}: {without_folder(cause, path)}") from error


def without_folder(text: str, path: Path) -> str:
    """`text` with `path` cut down to its name, as folders are often named after patients."""
    for folder in (path.resolve().parent, path.absolute().parent, path.parent):
        if not folder.name:
            continue
        native = f"{folder}{os.sep}"
        for spelling in (native, repr(native)[1:-1], f"{folder.as_posix()}/"):
            text = text.replace(spelling, "").replace(" ".join(spelling.split()), "")
    return text
