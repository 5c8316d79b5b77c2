"""DICOM files on disk or in a zip, recognised by their content."""

import functools
import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import pydicom
from pydicom import Dataset, uid

from slicewise_data.core import limits
from slicewise_data.core.errors import InputError
from slicewise_data.core.files import is_hidden, stamp
from slicewise_data.core.privacy import impersonal_name

HEAD_BYTES = 132
# Without a preamble, a file starts with an element of group 2 or 8.
_BARE_STARTS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_ZIP_START = b"PK\x03\x04"


@dataclass(frozen=True, slots=True)
class Source:
    """A file, or a member of the zip at `path`. Its `str` is the real path, which is for the console only."""

    path: Path
    member: str | None = None
    size: int = 0

    @property
    def name(self) -> str:
        """What messages call it: its file name, unless that may be a patient's."""
        return impersonal_name(self.real_name)

    @property
    def real_name(self) -> str:
        """Its file name."""
        return PurePosixPath(self.member).name if self.member else self.path.name

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    def open(self) -> IO[bytes]:
        """Its bytes, as a file that can seek."""
        return _archive(self.path, stamp([self.path])).open(self.member) if self.member else self.path.open("rb")

    def read(self) -> Dataset:
        """The whole object, with a transfer syntax even where the file states none."""
        with self.open() as file:
            dataset = pydicom.dcmread(io.BytesIO(file.read()) if self.member else file, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit, little_endian = dataset.original_encoding
            explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
        return dataset


def has_preamble(head: bytes) -> bool:
    """Whether a file's first `HEAD_BYTES` say that it is DICOM."""
    return head[128:132] == b"DICM"


def may_be_dicom(head: bytes) -> bool:
    """Whether a file starts like DICOM, with or without a preamble."""
    return has_preamble(head) or head[:2] in _BARE_STARTS


def is_zip(head: bytes) -> bool:
    """Whether a file starts like a zip."""
    return head.startswith(_ZIP_START) and not has_preamble(head)


def zip_members(path: Path) -> Iterator[Source]:
    """Members are read in place, never unpacked, and never beyond the size that the directory declares."""
    members = [member for member in _archive(path, stamp([path])).infolist() if not member.is_dir()]
    total = sum(member.file_size for member in members)
    if total > limits.MAX_ZIP_BYTES or any(member.file_size > limits.MAX_ZIP_MEMBER_BYTES for member in members):
        raise InputError(
            f"it expands to {total / 2**30:.0f} GiB; the limits are {limits.MAX_ZIP_BYTES // 2**30} GiB "
            f"in all and {limits.MAX_ZIP_MEMBER_BYTES // 2**30} GiB for one file"
        )
    if total > max(limits.ZIP_RATIO_APPLIES_FROM_BYTES, limits.MAX_ZIP_RATIO * path.stat().st_size):
        raise InputError(f"it expands {total // path.stat().st_size}-fold, above the limit of {limits.MAX_ZIP_RATIO}")
    if any(member.flag_bits & 1 for member in members):
        raise InputError("it is encrypted; unpack it first")
    for member in sorted(members, key=lambda member: member.filename):
        if not any(is_hidden(part) for part in PurePosixPath(member.filename).parts if part != ".."):
            yield Source(path, member.filename, member.file_size)


@functools.lru_cache(maxsize=8)
def _archive(path: Path, version: str) -> zipfile.ZipFile:
    """Kept open, since parsing the directory again for each member would take quadratic time."""
    return zipfile.ZipFile(path)
