"""The caches of compiled kernels, and of the plans that hold them."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar

from anygemm.lang import Kernel
from anygemm.runtime.arguments import Signature
from anygemm.runtime.plan import KernelKey

MAX_KERNELS = 256
"""The most that one device keeps. A model needs a few dozen."""

Compiled = TypeVar("Compiled")
_plan_caches: list[Any] = []


class KernelCache(Generic[Compiled]):
    """Traces and loads each kernel once. The least recently planned is dropped to make room."""

    def __init__(self, load: Callable[[Kernel], Compiled]) -> None:
        self._load = load
        self.get = lru_cache(MAX_KERNELS)(self._compile)

    def _compile(self, key: KernelKey) -> tuple[Compiled, Signature]:
        kernel = key.trace()
        if self.get.cache_info().currsize == MAX_KERNELS:
            # Plans would keep the dropped kernel alive. Those still in use are made again, which
            # marks their kernels as recent.
            forget_plans()
        return self._load(kernel), Signature.of(kernel)


def plan_cache(function: Callable[..., Compiled]) -> Callable[..., Compiled]:
    """Caches a function whose results hold plans."""
    cached = lru_cache(maxsize=4096)(function)
    _plan_caches.append(cached)
    return cached


def forget_plans() -> None:
    for each in _plan_caches:
        each.cache_clear()
