"""A plan is a few kernel launches, with everything fixed but the addresses."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

from anygemm.formats import Format
from anygemm.lang import Kernel, Type, f32, f64, llvm
from anygemm.lang.trace import offsets_in_a_row
from anygemm.layout import Layout
from anygemm.operand import Arguments, Slot
from anygemm.parts.strands import Job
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
    starts_early: bool = True
    """It may be placed while the kernel before it runs. Small blocks would crowd a few cores."""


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

    def quantizer(
        self, job: Job, rule: str | None, matrices: int, arguments: Arguments
    ) -> list[Step]:
        """Steps that do the work of `parts.quantize`, if there are faster ones for this job.

        Their workspace has a word for each matrix that has a tensor scale, and starts as zeros.
        """
        return []

    @abstractmethod
    def launcher(self, step: Step) -> Launcher: ...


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

    def bind(self, arguments: Arguments) -> Callable[[Given], Sequence[Any]]:
        """A quick function from the slots' values to all the arguments, in order."""
        values = [arguments[name] for name in self.codes]
        fixed = tuple(value for value in values if not isinstance(value, Slot | Derived))
        derived = [(v.slot.value, v.function) for v in values if isinstance(v, Derived)]
        next_fixed, next_derived = count(len(Slot)), count(len(Slot) + len(fixed))
        positions = [
            v.value
            if isinstance(v, Slot)
            else next(next_derived if isinstance(v, Derived) else next_fixed)
            for v in values
        ]
        # With one position, itemgetter would not give a tuple.
        pick = itemgetter(*positions) if len(positions) > 1 else lambda x: [x[p] for p in positions]
        if derived:
            return lambda given: pick((*given, *fixed, *[f(given[slot]) for slot, f in derived]))
        return (lambda given: pick(given + fixed)) if fixed else pick


def _code(type: Type) -> str:
    if type.is_float:
        return {f32: "f", f64: "d"}[type]
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[type.size]
    return code if type.kind == "int" else code.upper()
