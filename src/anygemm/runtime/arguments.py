"""A launch's arguments: which of them change from call to call, and how they are packed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from anygemm.lang import Kernel, Type, f32, f64
from anygemm.lang.trace import offsets_in_a_row
from anygemm.problem.dynamic import Dynamic
from anygemm.problem.operand import Given

Bindings = dict[str, Any]
"""What one call supplies, by the names of the `Given`s."""
Launcher = Callable[[Bindings, int], None]
"""Runs a launch, given those and a stream."""


class Derived(NamedTuple):
    """An argument that a function works out at each call."""

    function: Callable[..., Any]
    inputs: tuple[Any, ...]


def is_late(value: Any) -> bool:
    return isinstance(value, Given | Derived | Dynamic)


def bind(values: Iterable[Any]) -> Callable[[Bindings], tuple[Any, ...]]:
    """Makes a function that gives these values for one call.

    It is compiled from one expression, since a loop over them would outlast a small kernel.
    """
    constants: dict[str, Any] = {}

    def formula(value: Any) -> str:
        if isinstance(value, Derived):
            return f"{formula(value.function)}({', '.join(map(formula, value.inputs))})"
        if isinstance(value, Given | Dynamic):
            return value.formula if isinstance(value, Dynamic) else f"given[{value.name!r}]"
        if type(value) is int:
            return str(value)
        constants[name := f"constant{len(constants)}"] = value
        return name

    listed = "".join(f"{formula(value)}, " for value in values)
    return eval(f"lambda given: ({listed})", constants)  # type: ignore[no-any-return]


class Signature:
    """Arguments in a row, by their names and `struct` codes."""

    def __init__(self, codes: dict[str, str]) -> None:
        offsets = offsets_in_a_row(map(struct.calcsize, codes.values()))
        self.codes, self.offsets, format = codes, dict(zip(codes, offsets, strict=True)), "<"
        for name, code in codes.items():
            format += f"{self.offsets[name] - struct.calcsize(format)}x{code}"
        self.packer = struct.Struct(format)

    @classmethod
    def of(cls, kernel: Kernel) -> Signature:
        given = kernel.arguments.values()
        return cls(
            {
                x.name: f"{x.record_bytes}s" if x.record_bytes else _code(x.register.type)
                for x in given
            }
        )


def _code(type: Type) -> str:
    if type.is_float:
        return {f32: "f", f64: "d"}[type]
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[type.size]
    return code if type.kind == "int" else code.upper()
