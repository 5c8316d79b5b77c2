"""Reading many cases side by side, with a progress bar."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")
# More threads would mostly add memory: each holds a whole scan.
_THREADS = 2


def map_with_progress(function: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return list(tqdm(pool.map(function, items), title, len(items), leave=False, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)
