"""The record of one input in an output folder, and how its files change without ever being lost.

New files are written to a hidden folder. One write of the record then makes them the result, and `settle` moves them
into place. A run that is killed before that write has changed nothing, and the next run settles one killed after it.
"""

import contextlib
import shutil
import uuid
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from slicewise_data.core.errors import InputError
from slicewise_data.core.files import content_digest, digest, move, read_json, write_csv, write_json

Row = dict[str, Any]
# By path in the output folder: a file's digest, size and time as written. Release 0.2 has None for an unfinished one.
Files = dict[str, list | None]
# Finished files that have to give way go to this folder of the output.
EARLIER = "earlier"
STAGE_PREFIX = "staged-"


def state_folder(output: Path, task: str) -> Path:
    """The hidden folder with a task's records."""
    return output / f".slicewise-{task}"


@dataclass
class Record:
    """What is stored of an input. Its path is there only as digests, since it may name the patient."""

    # The input, as last seen: see `Input`, and `placing.seen_as` for `folders`, `root` and `below_root`.
    key: str = ""
    name: str = ""
    origin: str = ""
    part: str = ""
    modality: str = ""
    folders: list[str] = field(default_factory=list)
    root: str = ""
    below_root: str = ""
    is_stray: bool = False
    stamp: str = ""
    content: str = ""

    # Its result: the job that was finished, the files that it asked for and those that it got.
    signature: str = ""
    asked: list[str] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    row: Row | None = None
    colours: dict[str, Any] = field(default_factory=dict)
    # What the result was made from: the input's `version`, a digest of its voxels, and its number of slices.
    source_version: str = ""
    source_voxels: str = ""
    source_slices: int = 0

    # The row of the last attempt, where it is not the result's, and the signature of a job that turned the scan down.
    last_row: Row | None = None
    refusal: str = ""
    # How the names start of the files that were last moved to `EARLIER`.
    earlier: str = ""

    # While this hidden folder exists, the outgoing files have yet to give way to those in it.
    stage: str = ""
    outgoing: Files = field(default_factory=dict)
    to_keep: list[str] = field(default_factory=list)


@dataclass
class Entry:
    """A record with its file."""

    output: Path
    path: Path
    record: Record

    @classmethod
    def of(cls, output: Path, task: str, key: str) -> Entry:
        """The entry for the results named `key`, which is empty if there are none."""
        return cls.at(output, state_folder(output, task) / f"{digest(key)}.json")

    @classmethod
    def at(cls, output: Path, path: Path) -> Entry:
        """The entry in this file. A damaged one is empty, which makes its files the user's, never to be replaced."""
        with contextlib.suppress(FileNotFoundError, InputError, TypeError):
            return cls(output, path, Record(**read_json(path)))
        return cls(output, path, Record())

    @property
    def preview(self) -> Path:
        """The result's slices for the report's viewer."""
        return self.path.with_suffix(".js")

    @property
    def is_intact(self) -> bool:
        """Whether there is a result, with every file as it was written."""
        files = self.record.files
        return bool(files) and all(self._is_as_written(name, written) for name, written in files.items())

    def is_finished(self, signature: str, names: Collection[str]) -> bool:
        """Whether this very job was finished, asking for these files among others, and its result is intact."""
        record = self.record
        covers = set(names) <= set(record.asked) and any(name in record.files for name in names)
        return record.signature == signature and covers and self.is_intact

    def in_the_way(self, names: Collection[str]) -> list[str]:
        """Those of the names that something has which slicewise did not write."""
        return [name for name in names if self._is_taken(name)]

    def claim_more(self, names: Collection[str]) -> None:
        """Refuse now, before they are written, further files that could not take their places."""
        for name in self.in_the_way(names):
            raise InputError(in_the_way_message(name))

    def edited(self) -> dict[str, str]:
        """The files of the result that the user has changed, each with the name that it gets on giving way."""
        paths = {name: self.output / name for name in self.record.files}
        return {name: _edited_path(path).name for name, path in paths.items() if self._is_edited(name)}

    def save(self) -> None:
        """Store the record, if it has changed."""
        if self.record != Entry.at(self.output, self.path).record:
            write_json(self.path, asdict(self.record))

    def new_stage(self) -> Path:
        """An empty folder for a result's files, under the names that they will have in the output folder."""
        stage = self.path.with_name(STAGE_PREFIX + uuid.uuid4().hex[:8])
        stage.mkdir()
        return stage

    def commit(self, record: Record, stage: Path, keeps_all: bool) -> None:
        """Make `record` the entry's, with the staged files. Those in `record.files` are earlier ones that stay.

        An earlier file is deleted only for a new one of its name, and not even then if `keeps_all`.
        """
        staged = {name: _as_written(stage / name) for name in files_in(stage)}
        preview = self.preview.relative_to(self.output).as_posix()
        staged.pop(preview, None)
        outgoing = {name: written for name, written in self.record.files.items() if name not in record.files}
        outgoing |= {name: record.files[name] for name in staged if name in record.files}
        to_keep = [
            name
            for name, written in outgoing.items()
            if written and (keeps_all or name not in staged) and self._is_as_written(name, written)
        ]
        if to_keep:
            record = replace(record, earlier=digest(self.record.files)[:8])
            row = (self.record.row or {}) | {"output": self._earlier_name(record, to_keep[0])}
            write_csv(self.output / self._earlier_name(record, f"{record.key}.csv"), list(row), [row])
        record = replace(record, files=record.files | staged, stage=stage.name, outgoing=outgoing, to_keep=to_keep)
        self.preview.unlink(missing_ok=True)
        write_json(self.path, asdict(record))
        self.record = record
        self.settle()

    def discard(self, stage: Path) -> None:
        """Delete a stage, unless it was committed."""
        if stage.name != Entry.at(self.output, self.path).record.stage:
            shutil.rmtree(stage, ignore_errors=True)

    def settle(self) -> None:
        """Finish the last commit. It may be cut off and repeated; a file that cannot move holds up no other."""
        stage = self.path.parent / self.record.stage
        if not self.record.stage or not stage.exists():
            return
        incoming = files_in(stage)
        # A new file that has left the stage is in its place already.
        leaving = [name for name in self.record.outgoing if name not in self.record.files]
        errors = []
        for step in (*(partial(self._give_way, n) for n in leaving), *(partial(self._move_in, n) for n in incoming)):
            try:
                step()
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        shutil.rmtree(stage)

    def _move_in(self, name: str) -> None:
        if name in self.record.outgoing:
            self._give_way(name)
        move(self.path.parent / self.record.stage / name, self.output / name)

    def _give_way(self, name: str) -> None:
        path, written = self.output / name, self.record.outgoing[name]
        if not path.is_file():
            return
        if written and not self._is_as_written(name, written):
            move(path, _edited_path(path))
        elif name in self.record.to_keep:
            move(path, self.output / self._earlier_name(self.record, name))
        elif name not in self.record.files:
            path.unlink()
        if name not in self.record.files:
            with contextlib.suppress(OSError):
                path.parent.rmdir()

    @staticmethod
    def _earlier_name(record: Record, name: str) -> str:
        # The prefix keeps tools that look for masks by name from taking it for a current one.
        folder, slash, file = name.rpartition("/")
        return f"{EARLIER}/{folder}{slash}{record.earlier}-{file}"

    def _is_taken(self, name: str) -> bool:
        path = self.output / name
        if any((self.output / folder).is_file() for folder in Path(name).parents):
            return True
        return path.is_dir() if name in self.record.files else path.exists(follow_symlinks=False)

    def _is_edited(self, name: str) -> bool:
        written = self.record.files[name]
        return bool(written) and (self.output / name).is_file() and not self._is_as_written(name, written)

    def _is_as_written(self, name: str, written: list | None) -> bool:
        path = self.output / name
        if not written or not path.is_file():
            return False
        return _status(path) == written[1:] or content_digest(path) == written[0]


def in_the_way_message(name: str) -> str:
    """Why a file of this name is not written."""
    return f"{name} is in the way, and slicewise did not write it; move it, or choose another output_dir"


def files_in(stage: Path) -> list[str]:
    """The relative paths of the files in a folder."""
    return sorted(path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file())


def _edited_path(path: Path) -> Path:
    return path.with_name(f"edited-{content_digest(path)[:8]}-{path.name}")


def _as_written(path: Path) -> list:
    return [content_digest(path), *_status(path)]


def _status(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
