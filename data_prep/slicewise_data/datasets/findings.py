"""What a survey of a data set comes to."""

from dataclasses import dataclass, field

from slicewise_data.core.errors import DatasetError
from slicewise_data.core.structures import Traits
from slicewise_data.core.volume import Space
from slicewise_data.datasets.case import Dataset, Problem
from slicewise_data.datasets.catalogue import Entry
from slicewise_data.datasets.fingerprint import Fingerprint
from slicewise_data.datasets.remarks import grouped, on_gaps, on_scribbles, on_undrawn, on_unlabelled


@dataclass
class Reading:
    """What one case's files hold, by their own values."""

    # Where the files only number their structures, these are the data set's names for the values that occur.
    names: dict[int, str]
    is_named: bool
    traits: dict[int, Traits]
    space: Space
    notes: list[str]
    # The value in `Survey.labels` of each structure that is trained.
    values: dict[int, int] = field(default_factory=dict)


@dataclass
class Survey:
    """A data set's structures, its cases' fingerprints, and all that is wrong with it or worth saying."""

    dataset: Dataset
    # The structures to train, by value.
    labels: dict[int, str] = field(default_factory=dict)
    # False where the files only number their structures, and the names in `labels` are made up.
    is_named: bool = True
    # For each of `labels`: all its other spellings in the data set, and the colour and type that the user gives it.
    traits: dict[int, Traits] = field(default_factory=dict)
    prints: dict[str, Fingerprint] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    # By case, the labels that may simply not have been drawn there.
    uncontoured: dict[str, set[int]] = field(default_factory=dict)
    # Every structure, trained or not.
    entries: list[Entry] = field(default_factory=list)
    readings: dict[str, Reading] = field(default_factory=dict)
    # The value of each spelling that has the same one in all files. Other structures are numbered by the survey.
    fixed_values: dict[str, int] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def notes(self, missing: str = "unknown") -> list[str]:
        """All that was chosen, joined, moved or left out, in sentences. `missing` is the training setting."""
        by_case = {case: reading.notes for case, reading in self.readings.items()}
        notes = [*self.dataset.notes, *grouped(by_case), *self.remarks]
        notes += on_scribbles(self.prints) + on_unlabelled(self.dataset.unlabelled)
        if missing == "unknown":
            notes += on_gaps(self.labels, self.prints) + on_undrawn(self.labels, self.uncontoured)
        return notes

    def one_piece(self) -> list[int]:
        """The labels that are a single piece in nearly every case that has them."""
        cases = [print_.structures for print_ in self.prints.values()]
        found = {value: [case[value].is_one_piece for case in cases if value in case] for value in self.labels}
        return [value for value, pieces in found.items() if pieces and sum(pieces) >= 0.95 * len(pieces)]

    def raise_problems(self) -> None:
        """Raise one error that lists all problems, if there are any."""
        if self.problems:
            lines = "".join(f"\n  {case}: {cause}" for case, cause in self.problems)
            raise DatasetError(f"the data set has {len(self.problems)} problem(s):{lines}")
