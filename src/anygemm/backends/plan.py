"""A plan is a few kernel launches, with everything fixed but the addresses."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from anygemm.formats import Format
from anygemm.lang import Kernel, Type, f32, f64, llvm
from anygemm.layout import Layout
from anygemm.operand import Arguments, Slot
from anygemm.problem import Problem

Given = tuple[Any, ...]
"""A value for each `Slot`."""
Launcher = Callable[[Given, int], None]
"""Runs a step, given those and a stream."""


class Derived(NamedTuple):
    """An argument that is worked out from a slot at each call."""

    slot: Slot
    function: Callable[[Any], Any]


class Recipe(NamedTuple):
    """A kernel that has not been traced yet, and the key under which it is compiled once."""

    schedule: Callable[..., Kernel]
    settings: tuple[Hashable, ...]

    def trace(self) -> Kernel:
        return self.schedule(*self.settings)


@dataclass(frozen=True, eq=False)
class Step:
    recipe: Recipe
    blocks: int
    arguments: Arguments
    """Numbers, slots and derived values, by name. The kernel takes those that it uses."""
    cluster: int = 1
    """How many neighbouring blocks must run together."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One way to run a product. Pass it to `gemm` as `solution=`."""

    name: str
    summary: str
    steps: tuple[Step, ...]
    workspace: int = 0
    """In bytes."""
    tolerance: float = field(default=0.0, kw_only=True)
    """If its instructions add less well than float32: the error, as a share of |A| @ |B|."""
    problem: str = field(default="", kw_only=True)
    device: str = field(default="", kw_only=True)

    def __repr__(self) -> str:
        return f"<Plan {self.name} on {self.device}>"

    def __str__(self) -> str:
        launches = [f"{s.recipe.trace().name} x {s.blocks}" for s in self.steps]
        rows = {
            "problem": self.problem,
            "device": self.device,
            "method": self.summary,
            "launches": ", ".join(launches) or "none",
            "workspace": f"{self.workspace:,} bytes",
        }
        return "\n".join([self.name, *(f"  {label:<10} {text}" for label, text in rows.items())])

    @property
    def assembly(self) -> str:
        """Of its kernels, in order; PTX on NVIDIA."""
        return "\n".join(llvm.assembly(step.recipe.trace()) for step in self.steps)


class Backend(ABC):
    @abstractmethod
    def layout(self, format: Format) -> Layout: ...

    @abstractmethod
    def solutions(self, problem: Problem) -> Iterator[Plan]:
        """Best first."""

    @abstractmethod
    def each(
        self, count: int, work: Callable[..., None], settings: tuple[Any, ...], arguments: Arguments
    ) -> Step:
        """A step that runs `work(index, *settings)` for every index below `count`."""

    @abstractmethod
    def launcher(self, step: Step) -> Launcher: ...


class Signature(NamedTuple):
    """How a compiled kernel takes its arguments."""

    names: tuple[str, ...]
    offsets: tuple[int, ...]
    format: str
    """For `struct`."""

    @classmethod
    def of(cls, kernel: Kernel) -> Signature:
        format, end, offsets = "<", 0, []
        for argument, offset in kernel.argument_offsets():
            record = argument.record_bytes
            format += f"{offset - end}x" + (
                f"{record}s" if record else _code(argument.register.type)
            )
            end = offset + argument.size
            offsets.append(offset)
        return cls(tuple(kernel.arguments), tuple(offsets), format)

    @property
    def size(self) -> int:
        return struct.calcsize(self.format)

    def bind(self, arguments: Arguments) -> Callable[[Given], Sequence[Any]]:
        """A quick function from the slots' values to all the arguments, in order."""
        values = [arguments[name] for name in self.names]
        fixed = tuple(value for value in values if not isinstance(value, Slot | Derived))
        derived = [(v.slot.value, v.function) for v in values if isinstance(v, Derived)]
        next_fixed = iter(range(len(Slot), len(Slot) + len(fixed)))
        next_derived = iter(range(-len(derived), 0))
        positions = [
            v.value
            if isinstance(v, Slot)
            else next(next_derived if isinstance(v, Derived) else next_fixed)
            for v in values
        ]
        # With one position, itemgetter would not give a tuple.
        pick = itemgetter(*positions) if len(positions) > 1 else lambda x: [x[p] for p in positions]
        if not derived:
            return lambda given: pick(given + fixed)
        return lambda given: pick((*given, *fixed, *[f(given[slot]) for slot, f in derived]))


def _code(type: Type) -> str:
    if type.is_float:
        return {f32: "f", f64: "d"}[type]
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[type.size]
    return code if type.kind == "int" else code.upper()
