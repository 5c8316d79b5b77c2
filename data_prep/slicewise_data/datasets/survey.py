"""Reads every case once, to list all problems and to learn the labels and fingerprints."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress

import numpy as np

from slicewise_data.core.errors import SlicewiseError, describe
from slicewise_data.core.limits import MAX_STRUCTURES
from slicewise_data.core.names import match_names, structure_key
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.threads import map_with_progress
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case, Dataset, Problem, oddities, remarks, structure_table
from slicewise_data.datasets.catalogue import Entry, catalogue, number_in, numbered, placeholder, traits_of, with_only
from slicewise_data.datasets.findings import Reading, Survey
from slicewise_data.datasets.fingerprint import Fingerprint, fingerprint

__all__ = ["Survey", "map_over_cases", "read_as", "survey"]

# A body outline fills more of the box around the body than this.
_LEAST_BODY_SHARE = 0.05
_LARGE_CASE_BYTES = 200_000_000


def map_over_cases[Result](function: Callable[[Case], Result], cases: Sequence[Case], title: str) -> list[Result]:
    """Several cases at a time, but never two very large ones, each of which takes gigabytes."""
    lock = threading.Lock()

    def in_turn(case: Case) -> Result:
        size = 0
        with suppress(OSError):
            size = sum(path.stat().st_size for path in case.files)
        with lock if size > _LARGE_CASE_BYTES else nullcontext():
            return function(case)

    return map_with_progress(in_turn, cases, title)


def read_as(
    case: Case, labels: Mapping[int, str], traits: Mapping[int, Traits] | None = None
) -> tuple[Volume, Structures]:
    """The case with its structures numbered as in `labels`. The result names those that the case declares.

    A survey's `traits` have settled which spellings are meant, so just those are taken, and unite where a case has
    several. Without traits, names match in any spelling.
    """
    values = {name: value for value, name in labels.items()}
    for value in labels:
        values |= dict.fromkeys((traits or {}).get(value, Traits()).aliases, value)
    image, found = case.read({structure_key(name) for name in values})
    if found.names:
        values = values if traits else match_names(found.names.values(), labels)
        mapping = {value: values[name] for value, name in found.names.items() if name in values}
    else:
        numbers = {number_in(name): value for name, value in values.items()}
        mapping = {own: value for own, value in numbers.items() if own} | {value: value for value in labels}
    names = {value: labels[value] for value in sorted(mapping.values())}
    return image, found.renumbered(mapping, names)


def survey(
    dataset: Dataset,
    structures: Sequence[str] | None = None,
    visit: Callable[[Case, Volume, Structures], None] | None = None,
    measure: bool = True,
) -> Survey:
    """Read all cases. `visit` sees each readable one while it is in memory, with the values of its own files.

    `structures` is the names of those to train, or the path of a structures.csv, split at commas.
    Without `measure` there are no fingerprints, and the cases are not compared with each other.
    """
    table = structure_table.table_named(structures or ())
    rows = structure_table.read_rows(table) if table else None
    wanted = None
    if structures and not table:
        aliases = [alias for traits in dataset.traits.values() for alias in traits.aliases]
        wanted = {structure_key(name) for name in (*structures, *aliases)}
    result = Survey(dataset, problems=list(dataset.problems))
    _read_cases(result, wanted, visit, measure)
    _name_numbers(result)
    result.entries, unlisted = _catalogue(result), list[str]()
    # With no readable case the problems say why, and no name can be judged.
    if rows and result.readings:
        result.entries, unlisted = structure_table.edited(result.entries, rows)
    elif structures and result.readings:
        result.entries = with_only(structures, result.entries, _unfiltered_names(dataset))
    if dataset.names is not None and not rows:
        _refuse_undeclared(result)
    _number_structures(result)
    spellings = {case: set(reading.names.values()) for case, reading in result.readings.items()}
    result.remarks = remarks.on_names(result.entries, spellings, unlisted)
    _judge(result)
    return result


def _read_cases(
    result: Survey,
    wanted: Collection[str] | None,
    visit: Callable[[Case, Volume, Structures], None] | None,
    measure: bool,
) -> None:
    def inspect(case: Case) -> tuple[Reading, Fingerprint | None] | Problem:
        try:
            image, labels = case.read(wanted)
            if visit:
                visit(case, image, labels)
            print_ = fingerprint(image, labels) if measure else None
        except (SlicewiseError, OSError) as error:
            return Problem(case.name, describe(error))
        names = dict(labels.names) or {
            value: placeholder(value) for value in (print_.structures if print_ else labels.boxes)
        }
        return Reading(names, bool(labels.names), labels.traits, image.space, [*image.notes, *labels.notes]), print_

    cases = result.dataset.cases
    for case, outcome in zip(cases, map_over_cases(inspect, cases, "Checking"), strict=True):
        if isinstance(outcome, Problem):
            result.problems.append(outcome)
            continue
        result.readings[case.name], print_ = outcome
        if print_:
            result.prints[case.name] = print_


def _name_numbers(result: Survey) -> None:
    """Name the values of the cases that only number their structures."""
    nameless = {case: reading for case, reading in result.readings.items() if not reading.is_named}
    names = result.dataset.names
    if names is None and len(nameless) < len(result.readings):
        for case, reading in nameless.items():
            if reading.names:
                result.problems.append(Problem(case, "its labels have no names, but those of other cases do"))
                reading.names = {}
        return
    if names is None:
        result.is_named = False
        values = sorted({value for reading in nameless.values() for value in reading.names})
        names = {value: "foreground" if values == [1] else placeholder(value) for value in values}
    result.fixed_values = {name: value for value, name in names.items()}
    if len({name.casefold() for name in names.values()}) < len(names):
        result.problems.append(Problem("all cases", "two labels have the same name"))
    for case, reading in nameless.items():
        if strays := [str(value) for value in reading.names if value not in names]:
            result.problems.append(_undeclared(case, strays))
        reading.names = {value: names[value] for value in reading.names if value in names}


def _catalogue(result: Survey) -> list[Entry]:
    cases = []
    shares = defaultdict(list)
    for case, reading in result.readings.items():
        cases.append({name: reading.traits.get(value, Traits()) for value, name in reading.names.items()})
        print_ = result.prints.get(case)
        for value in reading.names.keys() & print_.structures if print_ else ():
            shares[reading.names[value]].append(result.prints[case].share_of_body(value))
    declared = {name: result.dataset.traits.get(value, Traits()) for name, value in result.fixed_values.items()}
    return catalogue(cases, declared, {name for name, found in shares.items() if np.median(found) < _LEAST_BODY_SHARE})


def _unfiltered_names(dataset: Dataset) -> Iterator[str]:
    """Names to offer for a mistyped one. The survey has read only the structures that were asked for."""
    for case in dataset.cases[:1]:
        with suppress(SlicewiseError, OSError):
            yield from case.read(None)[1].names.values()


def _refuse_undeclared(result: Survey) -> None:
    strays = [entry for entry in result.entries if entry.is_trained and entry.name not in result.fixed_values]
    spellings = {spelling for entry in strays for spelling in entry.spellings}
    for case, reading in result.readings.items():
        if names := [name for name in reading.names.values() if name in spellings]:
            result.problems.append(_undeclared(case, names))
    result.entries = [entry for entry in result.entries if entry not in strays]


def _undeclared(case: str, names: Sequence[str]) -> Problem:
    return Problem(case, f"its label holds {', '.join(names[:8])}, which the data set does not declare")


def _number_structures(result: Survey) -> None:
    """Give every structure one value across the cases."""
    trained = numbered(result.entries, result.fixed_values)
    result.labels = {value: entry.name for value, entry in trained.items()}
    result.traits = {value: traits_of(entry, value, result.fixed_values) for value, entry in trained.items()}
    values = {spelling: value for value, entry in trained.items() for spelling in entry.spellings}
    merged = []
    for case in result.dataset.cases:
        reading = result.readings.get(case.name)
        if reading is None:
            continue
        reading.values = {own: values[name] for own, name in reading.names.items() if name in values}
        absent = trained.keys() - reading.values.values()
        # A picture shows only some classes as a rule. An empty named structure was looked for and not found.
        if absent and reading.space != "picture":
            result.uncontoured[case.name] = absent
        if case.name in result.prints and len(set(reading.values.values())) < len(reading.values):
            merged.append(case)
        elif case.name in result.prints:
            result.prints[case.name] = result.prints[case.name].renumbered(reading.values)

    def measure_again(case: Case) -> Fingerprint:
        return fingerprint(*read_as(case, result.labels, result.traits))

    for case, print_ in zip(merged, map_over_cases(measure_again, merged, "Merging"), strict=True):
        result.prints[case.name] = print_


def _judge(result: Survey) -> None:
    """Add the problems that show only when all cases have been read."""
    dataset, prints = result.dataset, result.prints
    result.problems += oddities.odd_cases(prints, dataset.modalities)
    result.remarks += oddities.short_structures(prints, result.labels)
    copies = oddities.copies(dataset.cases, prints)
    if copies and len({print_.digest for print_ in prints.values()}) == 1:
        # Nobody copies one scan into every case by mistake: this is a trial of the layout.
        result.remarks.append("All cases are duplicates of one scan, so validation will tell nothing.")
    else:
        result.problems += copies
    is_drawn = any(print_.structures for print_ in prints.values()) if prints else bool(result.labels)
    if result.readings and not is_drawn:
        result.problems.append(Problem("all cases", "every label is empty"))
    if len(result.labels) > MAX_STRUCTURES:
        cause = f"{len(result.labels)} label values are above the limit of {MAX_STRUCTURES}; are these masks?"
        result.problems.append(Problem("all cases", cause))
    if not dataset.cases:
        result.problems += [Problem(scan.name, scan.lack) for scan in dataset.unlabelled]
    if not dataset.cases and not result.problems:
        result.problems.append(Problem("all cases", "there are none"))
    result.problems.sort()
