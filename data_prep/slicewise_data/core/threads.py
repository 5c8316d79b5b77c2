"""Work that runs side by side."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")
# More threads would mostly add memory: each holds a whole scan.
_THREADS = 2
# Above this many voxels, a scan has the memory to itself.
LARGEST_OVERLAPPED = 150_000_000


def map_with_progress[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str
) -> list[Result]:
    """Each item's result, in order, worked out in a few threads under a progress bar."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return list(tqdm(pool.map(function, items), title, len(items), leave=False, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)


def made_ahead[Item](items: Iterator[Item], count: int) -> Iterator[Item]:
    """The same items, none of them None, with up to `count` made in another thread while the caller uses one."""
    pool = ThreadPoolExecutor(1)
    try:
        coming = deque(pool.submit(lambda: next(items, None)) for _ in range(count))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(lambda: next(items, None)))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
