"""Seeded splits that keep each patient on one side."""

from collections.abc import Sequence

from slicewise_data.core.errors import InputError, UsageError
from slicewise_data.core.files import digest
from slicewise_data.datasets.case import Case

_VALIDATION_SHARE = 0.15
_MOST_VALIDATION_VOLUMES = 12
_MOST_VALIDATION_PICTURES = 200


def split(
    cases: Sequence[Case], seed: int = 0, fold: int | None = None, folds: int = 5, pictures: bool = False
) -> tuple[list[Case], list[Case]]:
    """Training and validation cases. With `fold`, each patient is in the validation part of exactly one fold."""
    # Ordering by a hash keeps most patients on their side when cases are added.
    patients = sorted({case.patient for case in cases}, key=lambda patient: digest(seed, patient))
    if len(patients) < 2:
        raise InputError("training needs labelled scans of at least two patients: one to learn from, one to check")
    if fold is None:
        most = _MOST_VALIDATION_PICTURES if pictures else _MOST_VALIDATION_VOLUMES
        held_out = set(patients[: min(max(1, round(_VALIDATION_SHARE * len(patients))), most)])
    elif not 0 <= fold < folds <= len(patients):
        raise UsageError(f"there is no fold {fold} of {folds} for {len(patients)} patients; folds count from 0")
    else:
        held_out = set(patients[fold::folds])
    training = [case for case in cases if case.patient not in held_out]
    validation = [case for case in cases if case.patient in held_out]
    return training, validation
