"""Arguments, pointers and shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anygemm.lang.trace import Argument, current
from anygemm.lang.types import Type, global_address, i32, i64, shared_address, u8
from anygemm.lang.values import Index, Value, ValueLike, as_value, emit, round_up


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address, and the type of what is there. `+` and `[]` count elements."""

    address: Value
    type: Type

    def __add__(self, elements: Index) -> Pointer:
        if isinstance(elements, Value) and self.address.type == global_address:
            elements = elements.to(i64)
        return self.advance(elements * self.type.size)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: ValueLike) -> None:
        (self + index).store(value)

    def advance(self, bytes: Index) -> Pointer:
        width = i64 if self.address.type == global_address else i32
        offset = as_value(bytes, width).to(width)
        return Pointer(emit("advance", self.address.type, self.address, offset), self.type)

    def cast(self, type: Type) -> Pointer:
        return Pointer(self.address, type)

    def load(self, length: int = 1, *, align: int = 0) -> Value:
        """Loads `length` consecutive elements.

        `align` is in bytes. By default a GPU takes the vector to be aligned as a whole, up
        to 16 bytes, and a CPU assumes nothing.
        """
        type = self.type.x(length)
        return emit("load", type, self.address, detail=align or _natural_alignment(type))

    def store(self, value: ValueLike, *, align: int = 0) -> None:
        value = self._checked(value)
        registers = self.address.register, value.register
        current().record("store", (), registers, align or _natural_alignment(value.type))

    def atomic(self, operation: str, value: ValueLike) -> Value:
        """Applies "add", "max" or "exchange" atomically, and gives the old value."""
        return emit("atomic", self.type, self.address, self._checked(value), detail=operation)

    def compare_and_swap(self, expected: ValueLike, new: ValueLike) -> Value:
        """Stores `new` atomically if `expected` is there, and gives the old value."""
        operands = (self._checked(expected), self._checked(new))
        return emit("compare_and_swap", self.type, self.address, *operands)

    def observe(self) -> Value:
        """Loads atomically a value that other threads may be changing."""
        return emit("observe", self.type, self.address)

    def _checked(self, value: ValueLike) -> Value:
        value = as_value(value, self.type)
        if value.type.element != self.type:
            raise TypeError(f"cannot store {value.type} through a pointer to {self.type}")
        return value


def argument(name: str, type: Type, *, record_bytes: int = 0) -> Value:
    """Gives the kernel's argument of that name. The first use declares it."""
    kernel = current()
    if name not in kernel.arguments:
        kernel.arguments[name] = Argument(
            name, kernel.register(type, is_argument=True), record_bytes
        )
    return Value(kernel.arguments[name].register)


def pointer_argument(name: str, type: Type | None = None) -> Pointer:
    """Gives a pointer argument. Without a type it points to bytes, and accepts any array."""
    address, declared = argument(name, global_address), current().arguments
    if type:
        declared[name] = declared[name]._replace(pointees=declared[name].pointees | {type.element})
    return Pointer(address, type or u8)


def shared(type: Type, count: int, *, align: int = 16) -> Pointer:
    """Allocates an array in shared memory (LDS on AMD), or in a CPU thread's scratch."""
    kernel = current()
    start = round_up(kernel.shared_top, align)
    kernel.shared_top = start + count * type.size
    kernel.shared_bytes = max(kernel.shared_bytes, kernel.shared_top)
    return Pointer(emit("shared", shared_address), type).advance(start)


@contextmanager
def shared_scope() -> Iterator[None]:
    """Frees, at its end, the shared memory that was allocated inside it."""
    top = current().shared_top
    yield
    current().shared_top = top


def _natural_alignment(type: Type) -> int:
    return min(type.size & -type.size, 16) if current().target.is_gpu else 1
