"""Telling which earlier results belong to which input, when files share a name and folders move."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from slicewise.batch import migration
from slicewise.batch.ledger import Entry, Record
from slicewise_data.core.files import digest
from slicewise_data.datasets.inputs import Input


def place(inputs: Sequence[Input], entries: Sequence[Entry]) -> list[Input]:
    """The inputs with their keys in this output folder: that of their own entry, or else one that is free."""
    keys: dict[int, str] = {}
    unclaimed = {entry.record.key: entry for entry in entries}

    def match(group_of: Callable, wanted_by: Callable, choose: Callable[[Input, list[Entry]], Entry | None]) -> None:
        groups = defaultdict(list)
        for entry in unclaimed.values():
            groups[group_of(entry.record)].append(entry)
        for number, item in enumerate(inputs):
            candidates = groups[wanted_by(item)]
            chosen = choose(item, candidates) if candidates and number not in keys else None
            if chosen:
                keys[number] = unclaimed.pop(chosen.record.key).record.key
                candidates[:] = [entry for entry in candidates if entry is not chosen]

    match(lambda record: (record.origin, record.part), lambda item: (item.origin, item.part), _same_key_first)
    match(lambda record: record.name, lambda item: item.name, _moved_or_migrated)
    # A file that was moved may also have been named from a folder further up or down.
    match(lambda record: _last_part(record.name), lambda item: _last_part(item.name), _moved)

    taken = {entry.record.key.casefold() for entry in entries}
    # An input keeps the key that it wishes for, if it can, before others are given theirs.
    for is_first_pass in (True, False):
        for number, item in enumerate(inputs):
            key = item.key if is_first_pass else f"{item.key}_{digest(item.origin, item.part)[:8]}"
            while not is_first_pass and key.casefold() in taken:
                key += "_"
            if number not in keys and key.casefold() not in taken:
                keys[number] = key
                taken.add(key.casefold())
    return [replace(item, key=keys[number]) for number, item in enumerate(inputs)]


def seen_as(record: Record, item: Input) -> Record:
    """The record, with where its input now is."""
    # A file that is named on its own keeps the fuller name that it has in its folder.
    name = record.name if record.name.endswith(f"/{item.name}") else item.name
    is_stray = not item.info and not item.files
    record = replace(record, key=item.key, name=name, origin=item.origin, part=item.part, is_stray=is_stray)
    record.modality = item.info.modality if item.info else ""
    if item.search is None:
        return replace(record, folders=[], root="", below_root="")
    path, root = Path(item.location), item.search.root
    return replace(
        record,
        folders=[folder_digest(folder) for folder in (path, *path.parents, root)],
        root=folder_digest(root),
        below_root=digest(str(path).removeprefix(str(root))) if path.is_relative_to(root) else "",
    )


def outdated(before: Iterable[Entry], now: Sequence[tuple[Input, Record]]) -> list[Entry]:
    """The entries without a result whose inputs this run would have found if they were still there.

    A file that could not be read is such an input once it has been mended, and is then one of a series' slices.
    """
    earlier = {entry.record.key: entry for entry in before}
    searched, searched_whole = set[str](), set[str]()
    for item, record in now:
        roots = {record.root} if item.search else set()
        old = earlier.pop(record.key).record if record.key in earlier else None
        if old and item.search and old.below_root == record.below_root:
            # The input folder may have moved.
            roots.add(old.root)
        elif old and old.root == migration.UNKNOWN_ROOT:
            searched.add(old.root)
        searched |= roots
        if item.search and not item.search.is_filtered:
            searched_whole |= roots
    origins = {record.origin for _, record in now}

    def is_gone(record: Record) -> bool:
        # No filter keeps an unreadable file out of a run.
        covered = searched if record.is_stray else searched_whole
        return record.origin in origins or not covered.isdisjoint(record.folders)

    return [entry for entry in earlier.values() if not entry.record.files and is_gone(entry.record)]


def content_of(item: Input, record: Record) -> tuple[str, str]:
    """An image file's stamp and the digest of its bytes, which are read only if the record's stamp is another."""
    stamp = digest(item.origin, item.stamp())
    return stamp, record.content if stamp == record.stamp else item.content()


def folder_digest(path: Path) -> str:
    """What stands for a path in the ledger."""
    return digest(path)[:12]


def _last_part(name: str) -> str:
    return name.rpartition("/")[2]


def _same_key_first(item: Input, candidates: list[Entry]) -> Entry:
    return min(candidates, key=lambda entry: entry.record.key != item.key)


def _moved_or_migrated(item: Input, candidates: list[Entry]) -> Entry | None:
    migrated = [entry for entry in candidates if not entry.record.origin and migration.is_made_from(entry, item)]
    return _same_key_first(item, migrated) if migrated else _moved(item, candidates)


def _moved(item: Input, candidates: list[Entry]) -> Entry | None:
    name = f"/{item.name}"
    named_alike = [
        entry for entry in candidates if name.endswith(f"/{entry.record.name}") or entry.record.name.endswith(name)
    ]
    if item.is_image_file and named_alike:
        with suppress(OSError):
            content = item.content()
            same = (entry for entry in named_alike if content in (entry.record.content, entry.record.source_version))
            return next(same, None)
    return None
