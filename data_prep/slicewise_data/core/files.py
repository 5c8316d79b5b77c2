"""Walking folders, and writing files that appear whole or not at all."""

import csv
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slicewise_data.core.errors import InputError, UsageError

PARTIAL_PREFIX = ".partial-"
# Windows takes these for devices, whatever suffix follows.
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
# File systems allow 255 bytes, and callers add suffixes.
_LONGEST_NAME_BYTES = 192


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` once the block has succeeded."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Writers choose their format by suffix, so it is kept.
    partial = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{''.join(target.suffixes[-2:])[-16:]}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        move(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Rename a file, replacing `target` and making its folder."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    except PermissionError as error:
        # Windows refuses while a spreadsheet or a viewer has either file open.
        cause = f"cannot write {target.name}: it is open in another program, or its folder is read-only"
        raise PermissionError(error.errno, cause) from error


def remove_partial_files(folder: Path) -> None:
    """Remove what `atomic_path` leaves when its process is killed."""
    for partial in folder.rglob(f"{PARTIAL_PREFIX}*"):
        if partial.is_file():
            partial.unlink(missing_ok=True)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep a second run out of `folder`. The system frees the lock when its process dies."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another slicewise run is writing to {folder}") from None
    with lock:
        yield


def write_text(target: Path, text: str) -> None:
    """Write UTF-8, whole or not at all."""
    with atomic_path(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(target: Path, content: Any) -> None:
    """Write indented JSON, whole or not at all."""
    write_text(target, json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """The content of a JSON file. A malformed one is an `InputError`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def write_csv(target: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a table in UTF-8, whole or not at all. A cell that a row lacks is empty."""

    def inert(cell: Any) -> Any:
        # A spreadsheet runs a cell that starts with one of these as a formula.
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    with (
        atomic_path(target) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(inert, columns))
        writer.writerows([inert(row.get(column)) for column in columns] for row in rows)


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name belongs to a system or a tool, not to the user."""
    return name.startswith(".") or name == "__MACOSX"


def walk(
    root: Path, prune: Callable[[Path], bool] | None = None, on_error: Callable[[OSError], None] | None = None
) -> Iterator[Path]:
    """Every visible file under `root`, in a stable order. Links are followed, each folder once."""
    seen: set[str] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=on_error):
        here, real = Path(folder), os.path.realpath(folder)
        if real in seen or (prune and here != root and prune(here)):
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
        # Opening a named pipe would block for ever. A broken link is kept, so that it is reported.
        paths = (here / name for name in sorted(names) if not is_hidden(name))
        yield from (path for path in paths if path.is_file() or not path.exists())


def digest(*parts: Any) -> str:
    """24 hex digits that stand for these values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def content_digest(path: Path) -> str:
    """24 hex digits that stand for a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def stamp(paths: Iterable[Path]) -> str:
    """Changes when any of the files does. The change time catches edits that restore the modification time."""
    return digest([(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, paths)])


def safe_name(text: str) -> str:
    """`text` as one path component. A name that had to change gets a hash, so different texts stay different."""
    cleaned = re.sub(r"[^\w.+-]", "_", text).strip(".")[:96]
    cleaned = cleaned.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    if _DEVICE_NAME.match(cleaned):
        cleaned = f"_{cleaned}"
    return cleaned if cleaned and cleaned == text else f"{cleaned}_{digest(text)[:8]}"
