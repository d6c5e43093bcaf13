"""`functools.cached_property` without Python 3.11's lock, on which a child of fork can hang."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Held = TypeVar("Held")


class cached_property(Generic[Held]):
    def __init__(self, compute: Callable[[Any], Held]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Held:
        if instance is None:
            return self  # type: ignore[return-value]
        # Threads that race all get the first result.
        held: Held = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return held
