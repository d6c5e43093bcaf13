"""A kernel is the record of the operations that a Python function performed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from anygemm.lang.types import Type

_LANGUAGE_FOLDER = str(Path(__file__).parent)
_current: ContextVar[Kernel] = ContextVar("kernel")


@dataclass(frozen=True)
class Target:
    """A chip, as LLVM names it, and what kernels may ask of it."""

    triple: str
    name: str
    llvm_features: str = ""
    features: frozenset[str] = frozenset()
    """The features that `Instruction.needs` may name, and "f16" and "bf16" if it converts them."""
    wave_size: int = 1

    @property
    def is_gpu(self) -> bool:
        return self.wave_size > 1


class Register(NamedTuple):
    """The result of one operation."""

    number: int
    type: Type


class Op(NamedTuple):
    name: str
    results: tuple[Register, ...]
    operands: tuple[Register, ...]
    detail: Any
    """The operation's trace-time parameter: a constant's value, an alignment, an instruction."""
    bodies: tuple[list[Op], ...]
    line: tuple[str, int]
    """The Python file and line that recorded the operation."""


class Argument(NamedTuple):
    name: str
    register: Register
    record_bytes: int = 0
    """The size of a record passed by value, whose address the kernel sees; 0 for the rest."""
    pointees: frozenset[Type] = frozenset()
    """The element types that a pointer was declared with."""

    @property
    def size(self) -> int:
        return self.record_bytes or self.register.type.size


@dataclass(eq=False)
class Kernel:
    """A traced kernel. Inside `with Kernel(...)`, operations on values are recorded in it."""

    name: str
    target: Target
    threads: int = 1
    """The number of threads in one block, on a GPU."""
    blocks_per_sm: int = 1
    """The number of blocks that must fit on one SM or CU, which caps their registers."""
    arguments: dict[str, Argument] = field(default_factory=dict, repr=False)
    body: list[Op] = field(default_factory=list, repr=False)
    shared_bytes: int = 0
    shared_top: int = 0
    registers: int = 0
    _homes: list[int] = field(default_factory=list, repr=False)
    """The `id` of the body in which each register was defined."""

    def __enter__(self) -> Self:
        self._open, self._visible = self.body, {id(self.body)}
        self._token = _current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)

    def register(self, type: Type, is_argument: bool = False) -> Register:
        self.registers += 1
        self._homes.append(id(self.body if is_argument else self._open))
        return Register(self.registers - 1, type)

    def record(
        self,
        name: str,
        types: tuple[Type, ...],
        operands: tuple[Register, ...],
        detail: Any = None,
        bodies: tuple[list[Op], ...] = (),
    ) -> tuple[Register, ...]:
        for operand in operands:
            if self._homes[operand.number] not in self._visible:
                raise ValueError("a value is used after its loop or condition; use a Variable")
        results = tuple(map(self.register, types))
        self._open.append(Op(name, results, operands, detail, bodies, _callers_line()))
        return results

    def extend(self, ops: list[Op]) -> None:
        self._open.extend(ops)

    @property
    def last(self) -> Op | None:
        return self._open[-1] if self._open else None

    @contextmanager
    def inside(self, body: list[Op], *own: Register) -> Iterator[None]:
        for register in own:
            self._homes[register.number] = id(body)
        outer, self._open = self._open, body
        self._visible.add(id(body))
        try:
            yield
        finally:
            self._open = outer
            self._visible.remove(id(body))

    def argument_offsets(self) -> Iterator[tuple[Argument, int]]:
        given = self.arguments.values()
        return zip(given, offsets_in_a_row(x.size for x in given), strict=True)

    def walk(self) -> Iterator[Op]:
        """Yields every operation, nested ones included, in the order written."""
        return _walk(self.body)


def offsets_in_a_row(sizes: Iterable[int]) -> Iterator[int]:
    """Gives the offsets of consecutive arguments, each aligned to its size, up to 64 bytes."""
    offset = 0
    for size in sizes:
        offset += -offset % min(size, 64)
        yield offset
        offset += size


def current() -> Kernel:
    try:
        return _current.get()
    except LookupError:
        raise RuntimeError("kernel operations belong inside `with Kernel(...):`") from None


def _walk(body: list[Op]) -> Iterator[Op]:
    for op in body:
        yield op
        for inner in op.bodies:
            yield from _walk(inner)


def _callers_line() -> tuple[str, int]:
    """Finds the caller's line, skipping the language and modules that set `__instructions__`."""
    frame = sys._getframe(2)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LANGUAGE_FOLDER)
        or "__instructions__" in frame.f_globals
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
