"""What an output folder holds: for each input, what was written, from what and by which model."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slicewise_data.core.errors import InputError
from slicewise_data.core.files import content_digest, digest, read_json, write_json

Row = dict[str, Any]


def state_folder(output: Path, task: str) -> Path:
    return output / f".slicewise-{task}"


@dataclass(frozen=True)
class Entry:
    """The record of one input. Its files are claimed before they are written, and it is completed after."""

    output: Path
    path: Path

    @classmethod
    def of(cls, output: Path, task: str, key: str) -> Entry:
        return cls(output, state_folder(output, task) / f"{digest(key)}.json")

    @property
    def preview(self) -> Path:
        return self.path.with_suffix(".jpg")

    def finished_row(self, signature: str) -> Row | None:
        """The row, if this very job was finished and its files are still as they were written."""
        record = self._record()
        is_intact = record.get("signature") == signature and all(
            self._is_as_written(*item) for item in record["files"].items()
        )
        return record["row"] if is_intact else None

    def check_free(self, names: Collection[str]) -> None:
        claimed = self._record()["files"]
        for name in names:
            if name not in claimed and (self.output / name).exists():
                raise InputError(f"{name} is in the way, and slicewise did not write it; choose another output_dir")

    def claim(self, names: Collection[str]) -> list[str]:
        """Remove outdated results and reserve `names`. Returns the new names of any that the user had edited."""
        self.check_free(names)
        kept = []
        for name, written in self._record()["files"].items():
            path = self.output / name
            if written and path.exists() and not self._is_as_written(name, written):
                kept.append(path.rename(path.with_name(f"edited-{content_digest(path)[:8]}-{path.name}")).name)
            path.unlink(missing_ok=True)
        self.preview.unlink(missing_ok=True)
        write_json(self.path, {"files": dict.fromkeys(names)})
        return kept

    def claim_more(self, names: Collection[str]) -> None:
        self.check_free(names)
        write_json(self.path, {"files": self._record()["files"] | dict.fromkeys(names)})

    def complete(self, signature: str, row: Row) -> None:
        paths = {name: self.output / name for name in self._record()["files"]}
        files = {name: [content_digest(path), *_status(path)] for name, path in paths.items() if path.exists()}
        write_json(self.path, {"signature": signature, "files": files, "row": row})

    def _record(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, InputError):
            return read_json(self.path)
        return {"files": {}}

    def _is_as_written(self, name: str, written: list) -> bool:
        path = self.output / name
        return path.is_file() and (_status(path) == written[1:] or content_digest(path) == written[0])


def _status(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
