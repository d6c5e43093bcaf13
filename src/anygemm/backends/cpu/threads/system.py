"""What the operating system says about this process's threads."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC."""


def usable_cpus(root: Path = Path("/")) -> int:
    """Counts the CPUs that the process may run on, or fewer if a container's quota is lower."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return min([len(allowed) if allowed else os.cpu_count() or 1, *_quotas(root)])


def after_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def is_child_of_fork() -> bool:
    """Linux can tell this even of a fork that came before anygemm was imported."""
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


def yield_function() -> Any:
    """The C function that lets another thread have this core."""
    if sys.platform == "win32":
        return ctypes.CDLL("kernel32").SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _quotas(root: Path) -> Iterator[int]:
    """Yields the CPU quotas of this process's cgroup (version 1 or 2) and those above it."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            found = [word for name in files for word in _words(folder / name)]
            if len(found) == 2 and found[0].isdecimal():
                yield math.ceil(int(found[0]) / int(found[1]))


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).split()
    return []
