"""Classes that join one of ours to one of a model's own, whose name and behaviour they keep."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import nn


@cache
def variant(original: type, *bases: type) -> Any:
    """Makes a class of `bases`, one of which is `original`."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        # No import finds this class, so a pickle says how to make it.
        return blank, (original, *bases), module.__getstate__()

    members = {"__module__": __name__, "__reduce_ex__": reduce, "_original_class": original}
    return type(original.__name__, bases, members)


def blank(original: type, *bases: type) -> Any:
    """Makes an instance of a variant, which has yet to be initialized."""
    return object.__new__(variant(original, *bases))


def become(module: nn.Module, kind: type[nn.Module]) -> None:
    """Changes a module's class in place, so that whatever holds it sees the change."""
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate keeps the method that it wrapped.
        module._old_forward = kind.forward.__get__(module)
