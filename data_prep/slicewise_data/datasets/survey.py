"""Reads every case once, to list all problems and to learn the labels and fingerprints."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from slicewise_data.core.errors import DatasetError, SlicewiseError, describe, unknown_name
from slicewise_data.core.limits import MAX_STRUCTURES
from slicewise_data.core.names import match_names, structure_key
from slicewise_data.core.structures import Structures, Traits
from slicewise_data.core.text import name_key
from slicewise_data.core.threads import map_with_progress
from slicewise_data.core.volume import Volume
from slicewise_data.datasets import Case, Dataset, Problem
from slicewise_data.datasets.fingerprint import Fingerprint, fingerprint


@dataclass
class Survey:
    dataset: Dataset
    labels: dict[int, str] = field(default_factory=dict)
    # False where the files only number their structures, and the names in `labels` are made up.
    is_named: bool = True
    # By label value: the aliases, colour and type that the user's files give.
    traits: dict[int, Traits] = field(default_factory=dict)
    prints: dict[str, Fingerprint] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    # By case, the labels that may simply not have been drawn there.
    uncontoured: dict[str, set[int]] = field(default_factory=dict)

    def notes(self) -> list[str]:
        notes = []
        for value, name in self.labels.items():
            if cases := [case for case, absent in self.uncontoured.items() if value in absent]:
                listed = ", ".join(cases[:5]) + (f" and {len(cases) - 5} more" if len(cases) > 5 else "")
                notes.append(
                    f"{name} is not drawn in {listed}. It counts as unknown there, not as background; "
                    "if it is truly absent, set missing to background."
                )
        return notes

    def one_piece(self) -> list[int]:
        """The labels that are a single piece in nearly every case that has them."""
        cases = [print_.structures for print_ in self.prints.values()]
        found = {value: [case[value].is_one_piece for case in cases if value in case] for value in self.labels}
        return [value for value, pieces in found.items() if pieces and sum(pieces) >= 0.95 * len(pieces)]

    def raise_problems(self) -> None:
        if self.problems:
            lines = "".join(f"\n  {case}: {cause}" for case, cause in self.problems)
            raise DatasetError(f"the data set has {len(self.problems)} problem(s):{lines}")


def read_as(
    case: Case, labels: Mapping[int, str], traits: Mapping[int, Traits] | None = None
) -> tuple[Volume, Structures]:
    """The case with its structures numbered as in `labels`. The result names those that the case declares."""
    aliases = {value: found.aliases for value, found in (traits or {}).items()}
    spellings = [*labels.values(), *(alias for listed in aliases.values() for alias in listed)]
    image, found = case.read({structure_key(name) for name in spellings})
    if found.names:
        values = match_names(found.names.values(), labels, aliases)
        mapping = {value: values[name] for value, name in found.names.items() if name in values}
    else:
        mapping = {value: value for value in labels}
    names = {value: labels[value] for value in sorted(mapping.values())}
    return image, found.renumbered(mapping, names)


def survey(
    dataset: Dataset,
    structures: Sequence[str] | None = None,
    visit: Callable[[Case, Volume, Structures], None] | None = None,
) -> Survey:
    """`structures` limits the labels to those names. `visit` sees each readable case while it is in memory."""
    wanted = {structure_key(name) for name in structures} if structures else None

    def inspect(case: Case) -> tuple[Fingerprint, dict[int, str]] | Problem:
        try:
            image, labels = case.read(wanted)
            if visit:
                visit(case, image, labels)
            return fingerprint(image, labels), labels.names
        except (SlicewiseError, OSError) as error:
            return Problem(case.name, describe(error))

    result = Survey(dataset, problems=list(dataset.problems))
    own_names: dict[str, dict[int, str]] = {}
    for case, outcome in zip(dataset.cases, map_with_progress(inspect, dataset.cases, "Checking"), strict=True):
        if isinstance(outcome, Problem):
            result.problems.append(outcome)
        else:
            result.prints[case.name], own_names[case.name] = outcome
    _number_structures(result, own_names, structures)
    result.problems += _odd_cases(result)
    if result.prints and not any(print_.structures for print_ in result.prints.values()):
        result.problems.append(Problem("all cases", "every label is empty"))
    if len(result.labels) > MAX_STRUCTURES:
        cause = f"{len(result.labels)} label values are above the limit of {MAX_STRUCTURES}; are these masks?"
        result.problems.append(Problem("all cases", cause))
    if not dataset.cases and not result.problems:
        result.problems.append(Problem("all cases", "there are none"))
    result.problems.sort()
    return result


def _number_structures(result: Survey, own_names: dict[str, dict[int, str]], structures: Sequence[str] | None) -> None:
    """Give every structure one value across the cases, whether the files name structures or only number them."""
    declared = result.dataset.names
    numbered = {value for case, names in own_names.items() if not names for value in result.prints[case].structures}
    spellings = Counter(name for names in own_names.values() for name in names.values())
    if declared is not None:
        labels = dict(declared)
    elif spellings:
        commonest = {name_key(name): name for name, _ in reversed(spellings.most_common())}
        labels = {value: commonest[key] for value, key in enumerate(sorted(commonest), start=1)}
    else:
        result.is_named = False
        labels = {value: "foreground" if numbered == {1} else f"label_{value}" for value in sorted(numbered)}
    values = {name_key(name): value for value, name in labels.items()}
    if len(values) < len(labels):
        result.problems.append(Problem("all cases", "two labels have the same name"))
    for name in structures or ():
        if name_key(name) not in values:
            raise unknown_name("structure", name, labels.values())
    chosen = {values[name_key(name)] for name in structures} if structures else set(labels)
    for case, names in own_names.items():
        print_ = result.prints[case]
        if names:
            mapping = {value: values.get(name_key(name)) for value, name in names.items()}
        else:
            mapping = {value: value if value in labels else None for value in print_.structures}
            if spellings and declared is None and mapping:
                result.problems.append(Problem(case, "its labels have no names, but those of other cases do"))
        if undeclared := [str(names.get(value, value)) for value, new in mapping.items() if new is None]:
            cause = f"its label holds {', '.join(undeclared[:8])}, which the data set does not declare"
            result.problems.append(Problem(case, cause))
        kept = {
            new: print_.structures[old] for old, new in mapping.items() if new in chosen and old in print_.structures
        }
        renumbered = {old: new for old, new in mapping.items() if new in chosen and new}
        overlaps = {
            (renumbered[one], renumbered[other]): share
            for (one, other), share in print_.overlaps.items()
            if one in renumbered and other in renumbered
        }
        result.prints[case] = replace(print_, structures={new: kept[new] for new in kept if new}, overlaps=overlaps)
        # A picture shows only some classes as a rule. An empty named structure was looked for and not found.
        if print_.space != "picture" and (absent := chosen - set(mapping.values())):
            result.uncontoured[case] = absent
    result.labels = {value: name for value, name in labels.items() if value in chosen}


def _odd_cases(result: Survey) -> list[Problem]:
    """Cases that differ from the majority in a way that one model cannot bridge."""
    kinds = {
        "patient": "a scan with an orientation",
        "array": "a volume without an orientation",
        "picture": "a 2D image",
    }
    traits: list[Callable[[Fingerprint], str | None]] = [
        lambda print_: kinds[print_.space],
        # Grey pictures among colour ones are repeated to three channels.
        lambda print_: None if print_.space == "picture" else f"an image of {print_.channels} channel(s)",
        lambda print_: print_.modality,
    ]
    problems = []
    for trait in traits:
        found = {case: value for case, print_ in result.prints.items() if (value := trait(print_))}
        for usual, _ in Counter(found.values()).most_common(1):
            problems += [
                Problem(case, f"it is {value}, but most are {usual}") for case, value in found.items() if value != usual
            ]
    with_air = [print_.looks_like_ct for print_ in result.prints.values()]
    if sum(with_air) > len(with_air) / 2:
        cause = "it has no negative value, so it is not in Hounsfield units as the other cases are"
        problems += [Problem(case, cause) for case, print_ in result.prints.items() if print_.lowest >= 0]
    return problems
