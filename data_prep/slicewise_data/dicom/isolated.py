"""Decoding lossless JPEG and JPEG-LS in a child process. GDCM decodes them, and aborts on some damaged files."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from slicewise_data.core.errors import InputError


class IsolatedDecoder:
    """The child starts at the first call. multiprocessing is avoided, as it would import the user's script again."""

    def __init__(self) -> None:
        self._child: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.kill()
            with suppress(OSError):
                self._child.communicate()

    def decode(self, dataset: Dataset, indices: Sequence[int]) -> list[np.ndarray]:
        """The stored pixels of these frames."""
        if self._child is None:
            pipe = subprocess.PIPE
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
        pixels = dataset.group_dataset(0x0028)
        pixels.file_meta, pixels.PixelData = dataset.file_meta, dataset.PixelData
        try:
            pickle.dump((pixels, indices), self._child.stdin)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            raise InputError("its JPEG data cannot be decoded") from None


def _serve() -> None:
    # GDCM prints to standard output, which must carry nothing but replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        dataset, indices = pickle.load(sys.stdin.buffer)
        pickle.dump([pixel_array(dataset, index=index, decoding_plugin="gdcm") for index in indices], replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
