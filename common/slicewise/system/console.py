"""What a command shows: plain progress lines, and errors without a traceback."""

import io
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from slicewise_data.core.errors import DatasetError, SlicewiseError, UsageError, describe

_INTERRUPTED = 130


def show_messages() -> None:
    """Print slicewise's progress lines. Only a command does this; a library call leaves logging alone."""
    logger = logging.getLogger("slicewise")
    if not logger.handlers:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A name that the console cannot show must not cost the whole line.
            sys.stdout.reconfigure(errors="backslashreplace")
        logger.addHandler(logging.StreamHandler(sys.stdout))
        logger.setLevel(logging.INFO)
        logger.propagate = False


def printable(text: str) -> str:
    """Text from tags or from the network, made unable to steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """SystemExit also passes through MONAI's config parser, which would wrap any other exception in a traceback."""
    try:
        yield
    except (SlicewiseError, OSError, MemoryError) as error:
        print(f"error: {error if isinstance(error, DatasetError) else describe(error)}", file=sys.stderr)
        raise SystemExit(getattr(error, "exit_status", 1)) from None
    except ModuleNotFoundError:
        if find_spec("torch"):
            raise
        print("error: slicewise was installed without torch, so it only segments with exported models", file=sys.stderr)
        raise SystemExit(UsageError.exit_status) from None
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to carry on.", file=sys.stderr)
        raise SystemExit(_INTERRUPTED) from None


def process_start() -> float:
    """When this process began, on the monotonic clock. A time limit includes Python's start-up."""
    import psutil

    return time.monotonic() - max(time.time() - psutil.Process().create_time(), 0.0)
