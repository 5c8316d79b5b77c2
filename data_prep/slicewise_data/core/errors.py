"""Errors that are shown to the user as one line, with no traceback."""

import difflib
from collections.abc import Iterable


class SlicewiseError(Exception):
    """Something the user can put right. The message names the cause."""

    exit_status = 1


class UsageError(SlicewiseError):
    """A wrong call: an unknown option, a missing folder, a template where weights are needed."""

    exit_status = 2


class InputError(SlicewiseError):
    """A file or series that cannot be used."""


class DatasetError(InputError):
    """Lists every problem of a data set, one per line."""


class NotApplicableError(SlicewiseError):
    """An input that is sound but is not for this job, such as a scout or another modality."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a mistyped name, with the likeliest of the `known` ones or else all of them."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(choices)}"
    return UsageError(f"unknown {kind} '{name}': {hint}")


def describe(error: BaseException) -> str:
    """One line for any exception, including those that libraries raise on damaged files."""
    text = " ".join(str(error).split())
    return text if isinstance(error, SlicewiseError | OSError) else f"{type(error).__name__}: {text}"
