"""What ITK does not tell of an NRRD or MetaImage file: its units, the fields it lacks, whether its data is there.

ITK puts a default in place of each missing field, allocates whatever a header claims, and returns noise for a damaged
compressed MetaImage.
"""

import io
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from slicewise_data.core.errors import InputError
from slicewise_data.core.limits import cut_short

_LONGEST_HEADER_BYTES = 2**22
_CHUNK_BYTES = 2**20
# ITK notices a damaged NRRD itself. Up to this ratio, that costs no more than a sound file of its size would.
_TRUSTED_RATIO = 20
_ANATOMICAL_SPACE = re.compile(r"(ras|las|lps)t?|(right|left).(anterior|posterior).superior(.time)?")
_NO_SIZE = "the header states no voxel size, so the file counts as an array without geometry"


@dataclass
class Header:
    """The facts that both formats state, each in its own words."""

    is_oriented: bool
    has_spacing: bool
    units: list[str]
    # MetaImage's AnatomicalOrientation, such as RAI.
    letters: str
    data_files: list[Path]
    # Where the data starts in each of its files, and its compressed length if that is stated.
    offset: int
    length: int | None
    encoding: str
    is_nrrd: bool

    @property
    def notes(self) -> list[str]:
        """What the user should know of fields that are missing."""
        return [] if self.has_spacing else [_NO_SIZE]

    def check_holds(self, voxels: int, bytes_per_voxel: int, source: str) -> None:
        """Refuse a file whose data is shorter than its header says, in little memory."""
        claimed = voxels * bytes_per_voxel
        stored = sum(path.stat().st_size - self.offset for path in self.data_files)
        if self.encoding in ("txt", "text", "ascii"):
            is_whole = stored >= voxels
        elif self.encoding in ("raw", "hex"):
            is_whole = stored >= claimed
        elif self.encoding not in ("gz", "gzip"):
            raise InputError(f"{source} has the encoding '{self.encoding}'; save it as raw or gzip")
        elif self.is_nrrd and claimed <= _TRUSTED_RATIO * stored:
            is_whole = True
        else:
            is_whole = sum(self._inflated_size(path, claimed) for path in self.data_files) >= claimed
        if not is_whole:
            raise cut_short(source, claimed)

    def _inflated_size(self, path: Path, enough: int) -> int:
        with path.open("rb") as file:
            file.seek(self.offset)
            pending = file.read(min(self.length or path.stat().st_size, path.stat().st_size))
        size = 0
        # Parallel compressors write several gzip streams, end to end.
        while pending and size < enough:
            is_gzip = pending.startswith(b"\x1f\x8b")
            inflater = isal_zlib.decompressobj(zlib.MAX_WBITS + 16 * is_gzip)
            view = memoryview(pending)
            while view and not inflater.eof and size <= enough:
                # Small steps, as each may grow a thousandfold.
                step, view = view[: _CHUNK_BYTES // 64], view[_CHUNK_BYTES // 64 :]
                size += len(inflater.decompress(step))
            pending = inflater.unused_data + view if inflater.eof else b""
        return size


def read_header(path: Path) -> Header:
    """The header of an NRRD or MetaImage file, attached or detached."""
    with path.open("rb") as file:
        start = io.BytesIO(file.read(_LONGEST_HEADER_BYTES))
    return _nrrd_header(start, path) if path.suffix.lower() in (".nrrd", ".nhdr") else _meta_header(start, path)


def _nrrd_header(file: BinaryIO, path: Path) -> Header:
    fields = _fields(file, ": ", last="datafile")
    listed = _data_files(fields.get("datafile", "LOCAL"), file, path)
    space = fields.get("space", "").lower()
    directions = re.findall(r"\(.*?\)", fields.get("spacedirections", ""))
    spacings = [size for size in fields.get("spacings", "").lower().split() if size != "nan"]
    units = [unit for unit in re.findall(r'"(.*?)"', fields.get("spaceunits", fields.get("units", ""))) if unit]
    return Header(
        is_oriented=bool(_ANATOMICAL_SPACE.fullmatch(space)) and len(directions) >= 3,
        has_spacing=len(directions or spacings) >= 3,
        units=units[:3] if len(units) >= 3 else (units or ["mm"])[:1] * 3,
        letters="",
        data_files=listed or [path],
        offset=0 if listed else file.tell(),
        length=None,
        encoding=fields.get("encoding", "raw").lower(),
        is_nrrd=True,
    )


def _meta_header(file: BinaryIO, path: Path) -> Header:
    fields = _fields(file, "=", last="elementdatafile")
    listed = _data_files(fields.get("elementdatafile", "LOCAL"), file, path)
    is_compressed = fields.get("compresseddata", "").startswith(("T", "t", "1"))
    is_text = fields.get("binarydata", "").startswith(("F", "f", "0"))
    length = int(fields.get("compresseddatasize", 0))
    if is_compressed and not listed and not length:
        raise InputError(f"{path.name} is compressed but states no CompressedDataSize; save it again")
    letters = fields.get("anatomicalorientation", "").upper()
    letters = letters if re.fullmatch("[RLAPIS]{3}", letters) else ""
    has_spacing = "elementspacing" in fields or "elementsize" in fields
    has_matrix = bool(fields.keys() & {"transformmatrix", "rotation", "orientation"})
    return Header(
        is_oriented=has_spacing and (has_matrix or bool(letters)),
        has_spacing=has_spacing,
        units=[fields.get("distanceunits", "mm")] * 3,
        letters=letters,
        data_files=listed or [path],
        offset=0 if listed else file.tell(),
        length=length or None,
        encoding="gzip" if is_compressed else "text" if is_text else "raw",
        is_nrrd=False,
    )


def _fields(file: BinaryIO, separator: str, last: str) -> dict[str, str]:
    """By name, in lower case and without spaces. Leaves `file` where the data, or the list of its files, begins."""
    fields = {}
    for line in file:
        text = line.decode(errors="replace").strip()
        if not text and separator == ": ":
            break
        name, _, value = text.partition(separator)
        name = name.replace(" ", "").lower()
        fields[name] = value.strip()
        if name == last and (separator == "=" or value.startswith("LIST")):
            break
    return fields


def _data_files(entry: str, rest: BinaryIO, path: Path) -> list[Path]:
    """The files that a detached header names: one, a list, or a numbered pattern. None if the data follows it."""
    pattern = re.fullmatch(r"(.*%\d{0,2}d\S*) +(\d+) +(\d+)(?: +(-?\d+))?(?: +\d)?", entry)
    if entry.upper() == "LOCAL":
        return []
    if entry.startswith("LIST"):
        names = iter(rest.read().decode(errors="replace").splitlines())
    elif pattern:
        first, last, step = int(pattern[2]), int(pattern[3]), int(pattern[4] or 1)
        names = (pattern[1] % number for number in range(first, last + (1 if step > 0 else -1), step))
    else:
        names = iter([entry])
    files = []
    for name in filter(str.strip, names):
        files.append(path.parent / name.strip())
        if not files[-1].is_file():
            raise InputError(f"{path.name} keeps its voxels in {files[-1].name}, which is missing")
    return files
