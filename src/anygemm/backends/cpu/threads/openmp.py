"""The OpenMP runtime that another library has loaded."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

from anygemm.backends.cpu.threads import system

_after_fork = [True] * system.is_child_of_fork()
"""A child would wait forever for its parent's team."""
system.after_fork(lambda: _after_fork.append(True))


def starter(library: int, threads: int) -> int:
    """Gives the address of `GOMP_parallel`, or 0 if its team cannot replace so many threads."""
    address, team_size = _runtime(library)
    # PyTorch counts cores where we count hardware threads.
    return address if not _after_fork and 2 * team_size() >= max(threads, 4) else 0


@cache
def _runtime(library: int) -> tuple[int, Callable[[], int]]:
    symbols = ctypes.PyDLL("", handle=library)
    if not hasattr(symbols, "GOMP_parallel"):
        return 0, int
    address = ctypes.cast(symbols.GOMP_parallel, ctypes.c_void_p).value or 0
    return address, symbols.omp_get_max_threads
