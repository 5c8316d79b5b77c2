"""Has glibc keep freed memory. By default it hands large blocks back, and their next use faults every page in again."""

import ctypes
import functools
import mmap
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Larger blocks, such as whole scans, still go back to the system at once.
_LARGEST_KEPT_BLOCK = 2**25
_KEPT_BYTES = 2**30


@functools.cache
def keep_freed_memory() -> None:
    """This changes the whole process for good, so only a process that exists to train may call it."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    # Grow the heap now and ask for huge pages there. What is never touched costs nothing.
    libc.malloc.restype, size = ctypes.c_void_p, _LARGEST_KEPT_BLOCK // 2
    blocks = list(filter(None, (libc.malloc(size) for _ in range(_KEPT_BYTES // size - 2))))
    for block in blocks:
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def release_freed_memory() -> None:
    """Hand what has been freed back to the system, between pieces of work that each need much."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)
