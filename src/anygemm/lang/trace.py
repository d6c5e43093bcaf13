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
    """What `Instruction.needs` may name; also "f16" and "bf16" where the chip converts them."""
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
    """What is fixed when tracing: a constant's value, an alignment, an instruction."""
    bodies: tuple[list[Op], ...]
    line: tuple[str, int]
    """The Python file and line that asked for it."""


class Argument(NamedTuple):
    name: str
    register: Register
    record_bytes: int = 0
    """If not 0, this many bytes are passed, and the kernel sees their address."""
    pointees: frozenset[Type] = frozenset()
    """The element types that a pointer was declared with."""

    @property
    def size(self) -> int:
        return self.record_bytes or self.register.type.size


@dataclass(eq=False)
class Kernel:
    """Inside `with Kernel(...)`, operations on values are recorded here."""

    name: str
    target: Target
    threads: int = 1
    """In one block, on a GPU."""
    blocks_per_sm: int = 1
    """How many blocks must fit on one SM or CU, which caps their registers."""
    arguments: dict[str, Argument] = field(default_factory=dict, repr=False)
    body: list[Op] = field(default_factory=list, repr=False)
    shared_bytes: int = 0
    shared_top: int = 0
    registers: int = 0
    _homes: list[int] = field(default_factory=list, repr=False)
    """The body in which each register was made."""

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
        """Every operation, in the order written."""
        return _walk(self.body)


def offsets_in_a_row(sizes: Iterable[int]) -> Iterator[int]:
    """Of arguments: each is aligned to its own size, up to 64 bytes."""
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
    """A module that only spells instructions sets `__instructions__`, to be passed over too."""
    frame = sys._getframe(2)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LANGUAGE_FOLDER)
        or "__instructions__" in frame.f_globals
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
