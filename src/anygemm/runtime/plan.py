"""A plan is a few kernel launches, with everything fixed but the addresses."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

from anygemm.lang import Kernel, Type, f32, f64, llvm
from anygemm.lang.trace import offsets_in_a_row
from anygemm.problem.operand import Arguments, Slot

Given = tuple[Any, ...]
"""A value for each `Slot`."""
Launcher = Callable[[Given, int], None]
"""Runs a step, given those and a stream."""


class Derived(NamedTuple):
    """An argument that is worked out from a slot at each call."""

    slot: Slot
    function: Callable[[Any], Any]


class KernelKey(NamedTuple):
    """A kernel that has not been traced yet, and the key under which it is compiled once."""

    schedule: Callable[..., Kernel]
    settings: tuple[Hashable, ...]

    def trace(self) -> Kernel:
        return self.schedule(*self.settings)


@dataclass(frozen=True, eq=False)
class Launch:
    key: KernelKey
    blocks: int
    arguments: Arguments
    """Numbers, slots and derived values, by name. The kernel takes those that it uses."""
    cluster: int = 1
    """How many neighbouring blocks must run together."""
    pdl: bool = True
    """It may be placed while the kernel before it runs. Small blocks would crowd a few cores."""


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """One way to run a product. Pass it to `gemm` as `solution=`."""

    name: str
    summary: str
    launches: tuple[Launch, ...]
    workspace: int = 0
    """In bytes."""
    tolerance: float = field(default=0.0, kw_only=True)
    """If its instructions add less well than float32: the error, as a share of |A| @ |B|."""
    problem: str = field(default="", kw_only=True)
    device: str = field(default="", kw_only=True)

    def __repr__(self) -> str:
        return f"<Plan {self.name} on {self.device}>"

    def __str__(self) -> str:
        launches = [f"{s.key.trace().name} x {s.blocks}" for s in self.launches]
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
        return "\n".join(llvm.assembly(step.key.trace()) for step in self.launches)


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
