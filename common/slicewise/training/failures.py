"""Turning what goes wrong in training into one line: a user's own part that fails, or memory that runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from slicewise_data.core.errors import SlicewiseError, UsageError, describe


@contextmanager
def blamed(config_id: str) -> Iterator[None]:
    """Name the part of the config that failed, with the cause that MONAI wrapped."""
    try:
        yield
    except Exception as error:  # A config can name any code.
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, SlicewiseError):
            cause = cause.__cause__
        if isinstance(cause, SlicewiseError) or _is_out_of_memory(cause):
            raise cause from None
        raise UsageError(f"{config_id} failed: {describe(cause)[:300]}") from error


@contextmanager
def memory_advice() -> Iterator[None]:
    """Say what to change when memory runs out."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        raise SlicewiseError(
            "training ran out of memory; halve batch_size and double accumulation, set checkpointing to true, "
            "or choose a smaller patch_size in the plan"
        ) from error


def _is_out_of_memory(error: BaseException) -> bool:
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
