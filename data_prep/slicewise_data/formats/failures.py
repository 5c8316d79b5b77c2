"""One kind of error for a damaged file, whichever library met it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slicewise_data.core.errors import InputError, SlicewiseError, describe


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on this file into an error that names the file, and not its folders."""
    try:
        yield
    except SlicewiseError as error:
        error.args = (without_folder(str(error), path),)
        raise
    except Exception as error:  # Each library has its own exceptions for a damaged file.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
        raise InputError(f"cannot read {path.name}: {without_folder(cause, path)}") from error


def without_folder(text: str, path: Path) -> str:
    """`text` with `path` cut down to its name, as folders are often named after patients."""
    for folder in (path.resolve().parent, path.absolute().parent, path.parent):
        native = str(folder / path.name)
        for spelling in (native, repr(native)[1:-1], (folder / path.name).as_posix()):
            text = text.replace(spelling, path.name).replace(" ".join(spelling.split()), path.name)
    return text
