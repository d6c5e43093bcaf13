"""Typed scalars and vectors, with Python's operators.

A Python number takes the type of the value beside it, a scalar is repeated to match a
vector, and of two integer types the wider wins. Nothing else converts by itself.
Unsigned arithmetic wraps; signed arithmetic must not overflow; `//` and `%` are for
indices, which must not be negative. Floats round as IEEE says, and fuse only in `fma`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, overload

from anygemm.lang.trace import Register, current
from anygemm.lang.types import Type, boolean, f32, i32

ValueLike: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_INTEGER_ONLY = ("and", "or", "xor", "shl", "shr", "floordiv", "mod")


def emit(name: str, type: Type, *operands: Value, detail: Any = None) -> Value:
    registers = tuple(operand.register for operand in operands)
    return Value(current().record(name, (type,), registers, detail)[0])


def _binary(name: str, left: ValueLike, right: ValueLike) -> Value:
    a, b = unify(left, right)
    if (name in _INTEGER_ONLY and a.type.is_float) or (name == "div" and not a.type.is_float):
        raise TypeError(f"{name} is not defined on {a.type}; convert with .to()")
    return emit(name, boolean.x(len(a)) if name in _COMPARISONS else a.type, a, b)


def _operator(name: str) -> Callable[[Value, ValueLike], Value]:
    return lambda self, other: _binary(name, self, other)


def _reflected(name: str) -> Callable[[Value, ValueLike], Value]:
    return lambda self, other: _binary(name, other, self)


class Value:
    """A scalar or vector that exists when the kernel runs; on a GPU, one in each lane."""

    __slots__ = ("register",)
    __array_ufunc__ = None

    def __init__(self, register: Register) -> None:
        self.register = register

    def __repr__(self) -> str:
        return f"<{self.type} value>"

    @property
    def type(self) -> Type:
        return self.register.type

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _operator("mod"), _reflected("mod")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __rxor__ = _operator("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _operator("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _operator("shr"), _reflected("shr")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")

    def __eq__(self, other: ValueLike) -> Value:  # type: ignore[override]
        return _binary("eq", self, other)

    def __ne__(self, other: ValueLike) -> Value:  # type: ignore[override]
        return _binary("ne", self, other)

    def __neg__(self) -> Value:
        return emit("neg", self.type, self) if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        return emit("abs", self.type, self) if self.type.is_float else maximum(self, -self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is unknown while tracing; use when() or where()")

    def __len__(self) -> int:
        return self.type.length

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int | slice | Sequence[int]) -> Value:
        """Picks one element, or a vector of the elements at several positions."""
        every = range(len(self))
        if isinstance(index, int):
            return shuffle(self, self, [every[index]])
        picks = every[index] if isinstance(index, slice) else [every[i] for i in index]
        return shuffle(self, self, picks)

    def split(self, length: int) -> list[Value]:
        return [self[start : start + length] for start in range(0, len(self), length)]

    def to(self, type: Type) -> Value:
        """Converts each element: to a float by ties-to-even, to an integer towards zero."""
        wanted = type.x(len(self))
        return self if wanted == self.type else emit("convert", wanted, self)

    def view(self, type: Type) -> Value:
        """Reinterprets the bits as however many elements of another type they make."""
        length, spare = divmod(self.type.bits * len(self), type.bits)
        if spare:
            raise TypeError(f"the bits of {self.type} do not make whole {type.element}s")
        return self if type.x(length) == self.type else emit("view", type.x(length), self)

    def repeat(self, length: int) -> Value:
        """Broadcasts a scalar to a vector."""
        if len(self) not in (1, length):
            raise TypeError(f"{self.type} does not match a vector of {length}")
        return self if len(self) == length else emit("repeat", self.type.x(length), self)


def constant(value: float | Sequence[float], type: Type) -> Value:
    """Makes a constant from one number for all its elements, or from one number for each."""
    numbers = tuple(value) if isinstance(value, Sequence) else (value,) * type.length
    if not type.is_float:
        if any(number != int(number) for number in numbers):
            raise TypeError(f"{value} is not a whole number, as {type} needs")
        numbers = tuple(int(number) % (1 << type.bits) for number in numbers)
    return emit("constant", type.x(len(numbers)), detail=numbers)


def as_value(operand: ValueLike, type: Type | None = None) -> Value:
    if isinstance(operand, Value):
        return operand
    natural = boolean if isinstance(operand, bool) else i32 if isinstance(operand, int) else f32
    return constant(operand, type or natural)


def unify(*operands: ValueLike) -> list[Value]:
    """Converts the operands to their common type and length."""
    types = [operand.type for operand in operands if isinstance(operand, Value)]
    type = max(types, key=lambda t: t.bits) if types else as_value(operands[0]).type
    if any(t.element != type.element and not (t.is_integer and type.is_integer) for t in types):
        raise TypeError(f"cannot combine {' and '.join(map(repr, types))}; convert with .to()")
    type = type.x(max((t.length for t in types), default=1))
    return [as_value(operand, type).to(type).repeat(type.length) for operand in operands]


def where(condition: Value, chosen: ValueLike, otherwise: ValueLike) -> Value:
    if condition.type.element != boolean:
        raise TypeError(f"a condition must be boolean, not {condition.type}")
    a, b = unify(chosen, otherwise)
    length = max(len(a), len(condition))
    return emit("where", a.type.x(length), *(v.repeat(length) for v in (condition, a, b)))


def minimum(a: ValueLike, b: ValueLike) -> Value:
    """Gives `a` if it is less, else `b`; so it gives `b` if either is NaN."""
    a, b = unify(a, b)
    return where(a < b, a, b)


def maximum(a: ValueLike, b: ValueLike) -> Value:
    """Gives `a` if it is greater, else `b`; so it gives `b` if either is NaN."""
    a, b = unify(a, b)
    return where(a > b, a, b)


def clamp(x: Value, low: ValueLike, high: ValueLike) -> Value:
    """Limits `x` to [low, high], and lets NaN pass through."""
    return minimum(high, maximum(low, x))


def fma(a: ValueLike, b: ValueLike, c: ValueLike) -> Value:
    """Gives `a * b + c`, fused where the target can."""
    a, b, c = unify(a, b, c)
    return emit("fma", a.type, a, b, c) if a.type.is_float else a * b + c


def sqrt(x: Value) -> Value:
    return emit("sqrt", x.type, x)


def pin(x: Value) -> Value:
    """Forces a CPU vector to be computed by here. Left free, LLVM starts too much and spills."""
    has_vectors = current().target.features & {"x86", "neon"}
    return emit("pin", x.type, x) if has_vectors else x


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Picks elements by their positions in the concatenation of `a` and `b`."""
    if list(picks) == list(range(len(a))):
        return a
    if len(a) == 1:
        return vector([(a, b)[pick] for pick in picks])
    return emit("shuffle", a.type.x(len(picks)), *unify(a, b), detail=tuple(picks))


def vector(parts: Sequence[Value]) -> Value:
    """Concatenates scalars or vectors."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) % 2 == 0 and len({len(part) for part in parts}) == 1 and len(parts[0]) > 1:
        half = len(parts) // 2
        return shuffle(
            vector(parts[:half]), vector(parts[half:]), range(len(parts) * len(parts[0]))
        )
    elements = unify(*(element for part in parts for element in part))
    return emit("vector", elements[0].type.x(len(elements)), *elements)


def iota(length: int, type: Type = i32) -> Value:
    return constant(range(length), type)


def fold(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Reduces a vector, whose length is a power of two, to a scalar by combining its halves."""
    while len(x) > 1:
        x = combine(*x.split(len(x) // 2))
    return x


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square of vectors, by swapping ever larger off-diagonal blocks."""
    square, side = list(rows), len(rows)
    for bit in (1 << level for level in range(side.bit_length() - 1)):
        low = [side + i - bit if i & bit else i for i in range(side)]
        high = [side + i if i & bit else i + bit for i in range(side)]
        for top in (i for i in range(side) if not i & bit):
            a, b = square[top], square[top + bit]
            square[top], square[top + bit] = shuffle(a, b, low), shuffle(a, b, high)
    return square


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Value, b: Index) -> Value: ...
@overload
def ceil_div(a: Index, b: Index) -> Index: ...
def ceil_div(a: Index, b: Index) -> Index:
    return (a + (b - 1)) // b


@overload
def round_up(a: int, multiple: int) -> int: ...
@overload
def round_up(a: Value, multiple: int) -> Value: ...
def round_up(a: Index, multiple: int) -> Index:
    return ceil_div(a, multiple) * multiple
