"""structures.csv: a data set's structures as a table that the user edits in a spreadsheet."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import ImageColor

from slicewise_data.core.anatomy import EQUIPMENT_TYPES, Colour, hex_colour
from slicewise_data.core.errors import InputError, UsageError, unknown_name
from slicewise_data.core.files import write_csv
from slicewise_data.core.names import structure_key
from slicewise_data.core.tables import read_table
from slicewise_data.core.text import name_key
from slicewise_data.datasets.catalogue import Entry, find_entry

_COLUMNS = {
    "name": ("name", "structure"),
    "aliases": ("aliases", "alias"),
    "colour": ("colour", "color"),
    "type": ("type",),
    "train": ("train",),
}
_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0", "x"), True),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), False),
}
# DICOM's defined terms for RTROIInterpretedType. Any other that the user's files have is taken too.
_TYPES = (
    *("ORGAN", "OAR", "AVOIDANCE", "EXTERNAL", "GTV", "CTV", "PTV", "TREATED_VOLUME", "IRRAD_VOLUME", "CAVITY"),
    *("BOLUS", "CONTRAST_AGENT", "CONTROL", "DOSE_REGION", "DOSE_MEASUREMENT", *EQUIPMENT_TYPES),
    *("BRACHY_CHANNEL", "BRACHY_ACCESSORY", "BRACHY_SRC_APP", "BRACHY_CHNL_SHLD"),
)


@dataclass(frozen=True)
class Row:
    """A row of the table. Its aliases are still one text, as only the data set tells where they part."""

    # The file and line, for messages.
    place: str
    name: str
    aliases: str
    colour: Colour | None
    type: str | None
    is_trained: bool


def table_named(structures: Sequence[str]) -> Path | None:
    """The table that `--structures` names, if it does. The option's text has been split at its commas."""
    if not structures or not structures[-1].lower().endswith((".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")):
        return None
    paths = [Path(comma.join(structures)).expanduser() for comma in (",", ", ")]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise UsageError(f"the table of structures {paths[0]} does not exist")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UsageError(f"{path.name} is a workbook; save it as 'CSV UTF-8'")
    return path


def write_table(entries: Sequence[Entry], path: Path) -> None:
    """Every spelling is among the aliases, the name too, so that a row can be renamed and still finds its labels."""
    rows = [
        {
            "name": entry.name,
            "aliases": "; ".join(entry.spellings),
            "colour": entry.colour and hex_colour(entry.colour),
            "type": entry.type,
            "train": "yes" if entry.is_trained else "no",
        }
        for entry in entries
    ]
    write_csv(path, list(_COLUMNS), rows)


def read_rows(path: Path) -> list[Row]:
    """The rows of a table. Only the column `name` is required."""
    rows = [_row(f"{path.name}, line {line}", cells) for line, cells in read_table(path, _COLUMNS, ["name"])]
    if not any(row.is_trained for row in rows):
        raise InputError(f"{path.name} has no structure to train; write yes in the column 'train' for at least one")
    return rows


def edited(entries: Sequence[Entry], rows: Sequence[Row]) -> tuple[list[Entry], list[str]]:
    """The structures as the rows want them, and the spellings that no row has, which are not trained."""
    origins = {spelling: entry for entry in entries for spelling in entry.spellings}
    owners = _owners(rows, entries, origins)
    types = {*_TYPES, *(entry.type for entry in entries if entry.type)}
    result: dict[str, Entry] = {}
    for row in rows:
        spellings = tuple(spelling for spelling in origins if spelling in owners and owners[spelling].name == row.name)
        if row.type and row.type not in types:
            raise InputError(f"{row.place}: {unknown_name('type', row.type, types)}")
        if not spellings and row.is_trained:
            raise InputError(
                f"{row.place}: the labels have no structure '{row.name}'; "
                "list its names in your files under 'aliases', or set 'train' to no"
            )
        # Rows of one name are one structure, and the first of them has the say.
        if spellings and row.name not in result:
            origin = origins[row.name if row.name in spellings else spellings[0]]
            colour, kind = row.colour or origin.colour, row.type or origin.type
            result[row.name] = Entry(row.name, spellings, colour, kind, row.is_trained)
    unlisted = []
    for entry in entries:
        rest = tuple(spelling for spelling in entry.spellings if spelling not in owners)
        if rest:
            unlisted.append(replace(entry, name=rest[0], spellings=rest, is_trained=False))
    return [*result.values(), *unlisted], [spelling for entry in unlisted for spelling in entry.spellings]


def _owners(rows: Sequence[Row], entries: Sequence[Entry], spellings: Collection[str]) -> dict[str, Row]:
    """The row of each spelling: the one that lists it, or else one that lists another way to spell it."""
    owners: dict[str, Row] = {}
    listed = [(row, _split(row.aliases, spellings)) for row in rows]
    for row, aliases in listed:
        for name in (row.name, *aliases):
            other = owners.setdefault(name, row)
            if (other.name, other.is_trained) != (row.name, row.is_trained):
                raise InputError(f"{row.place}: '{name}' is also in {other.place}; keep it in one of the two rows")
    for row, aliases in listed:
        loose = [alias for alias in aliases if alias not in spellings]
        # Where the aliases say which of a name's spellings are meant, those that were taken out stay out.
        if structure_key(row.name) not in map(structure_key, aliases):
            loose.append(row.name)
        for name in loose:
            entry = find_entry(name, entries)
            for spelling in entry.spellings if entry else ():
                owners.setdefault(spelling, row)
    return owners


def _split(text: str, spellings: Collection[str]) -> list[str]:
    """The names in a cell. A separator that is part of a name in the user's files does not part it."""
    pieces = re.split(r"([;,|\n])", text)
    most = max(map(len, spellings), default=0)
    names, start = [], 0
    while start < len(pieces):
        runs = ((end, "".join(pieces[start:end]).strip()) for end in range(start + 3, start + 2 * most, 2))
        whole = [(end, name) for end, name in runs if name in spellings]
        end, name = whole[-1] if whole else (start + 1, pieces[start].strip())
        names.append(name)
        start = end + 1
    return list(filter(None, names))


def _row(place: str, cells: Mapping[str, str]) -> Row:
    name, answer = cells["name"], cells.get("train", "yes")
    if not name:
        raise InputError(f"{place}: the structure has no name")
    if re.search(r"[\x00-\x1f\x7f]", name):
        raise InputError(f"{place}: the name holds a line break or another control character")
    if answer.casefold() not in _ANSWERS:
        raise InputError(f"{place}: 'train' is yes or no, not '{answer}'")
    colour = _colour(place, cells["colour"]) if cells.get("colour") else None
    kind = name_key(cells.get("type", "")).upper() or None
    return Row(place, name, cells.get("aliases", ""), colour, kind, _ANSWERS[answer.casefold()])


def _colour(place: str, text: str) -> Colour:
    """Planning systems show a colour as three numbers."""
    numbers = re.fullmatch(r"(\d+)\D+(\d+)\D+(\d+)", text) if not re.search("[#a-zA-Z]", text) else None
    try:
        red, green, blue = bytes(map(int, numbers.groups()) if numbers else ImageColor.getrgb(text))
    except ValueError:
        raise InputError(f"{place}: '{text}' is no colour; write one as #ff8000, 255 128 0 or orange") from None
    return red, green, blue
