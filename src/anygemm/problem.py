"""A checked description of one product. All validation is here."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from anygemm.arrays import Shape, Spec, packed_strides
from anygemm.epilogue import EXACT_ON_INTEGERS, Expression
from anygemm.formats import MAX_EXTENT, dtypes
from anygemm.formats.dtypes import COMPLEX, DOUBLES, FLOATS, DType, listed
from anygemm.operand import (
    Arguments,
    Dense,
    DenseKind,
    Kind,
    Operand,
    Packed,
    PackedSpec,
    Slot,
    batch_arguments,
    merged_batches,
)

FACTOR_TYPES = (*FLOATS, *COMPLEX, dtypes.int8)
RESULT_TYPES = (*FLOATS, *COMPLEX, dtypes.int32)
ADDEND_TYPES = (*FACTOR_TYPES, dtypes.int32)
SIZE_TYPES = (dtypes.int32, dtypes.int64)
MAX_INT32_K = (2**31 - 1) // 128**2
"""A longer sum of int8 products may wrap in int32, which only an int32 D is allowed to do."""


class Scalar(Enum):
    """What planning may know of an alpha or beta that the host holds."""

    ZERO, WHOLE, REAL, COMPLEX = range(4)

    __hash__ = object.__hash__


class ProblemKind(NamedTuple):
    """What a kernel is compiled for: everything but sizes, strides and addresses."""

    a: Kind
    b: Kind
    c: DenseKind | None
    d: DenseKind
    sums: DType
    is_complex: bool
    batch_rank: int
    sizes: DType | None
    alpha: DType | None
    beta: DType | None
    epilogue: Expression | None
    split: bool
    adds_to_d: bool


@dataclass(frozen=True)
class Problem:
    """d = epilogue(alpha * a @ b.T + beta * c), over a batch that all four share.

    A complex product is a real one with N and K doubled, and `m`, `n` and `k` count so.
    """

    a: Operand
    b: Operand
    c: Dense | None
    d: Dense
    sums: DType
    """The type of the running sums."""
    is_complex: bool = False
    sizes: Dense | None = None
    """Rows in each group. The one batch axis then counts the groups."""
    alpha: DType | None = None
    """Its type, if it is on the device."""
    beta: DType | None = None
    epilogue: Expression | None = None
    split_length: int = 0
    """If not 0, the first batch axis counts pieces of K this long, and d takes plain sums."""
    adds_to_d: bool = False
    """Instead, the pieces are scaled and added to d atomically."""

    @property
    def m(self) -> int:
        return self.a.shape[-2]

    @property
    def n(self) -> int:
        return self.b.shape[-2] << self.is_complex

    @property
    def k(self) -> int:
        return self.a.shape[-1] << self.is_complex

    @property
    def batch(self) -> Shape:
        return self.d.batch

    @property
    def is_empty(self) -> bool:
        return 0 in (self.m, self.n) or (0 in self.batch and self.sizes is None)

    @property
    def kind(self) -> ProblemKind:
        return ProblemKind(
            self.a.kind,
            self.b.kind,
            self.c.kind if self.c else None,
            self.d.kind,
            self.sums,
            self.is_complex,
            len(self.batch),
            self.sizes.dtype if self.sizes else None,
            self.alpha,
            self.beta,
            self.epilogue,
            self.split_length > 0,
            self.adds_to_d,
        )

    def arguments(self) -> Arguments:
        found: Arguments = {"m": self.m, "n": self.n, "k": self.k}
        found |= batch_arguments(self.batch) | {"split_length": self.split_length}
        for name in ("a", "b", "c", "d", "sizes"):
            if operand := getattr(self, name):
                found |= operand.arguments(name)
        return found | {name.lower(): Slot[name] for name in _SCALAR_SLOTS}

    def transposed(self) -> Problem:
        """The same work, seen as d.T = b @ a.T. Groups are rows, so they stay as they are."""
        if self.sizes:
            return self
        return replace(self, a=self.b, b=self.a, c=self.c and self.c.mT, d=self.d.mT)

    def rows(self, start: int, stop: int) -> Problem:
        a, d = self.a.rows(start, stop), self.d.rows(start, stop)
        return replace(self, a=a, c=self.c and self.c.rows(start, stop), d=d)

    def without_product(self) -> Problem:
        """With K = 0."""
        a, b = (_unread(x, self.sums).broadcast((*x.shape[:-1], 0)) for x in (self.a, self.b))
        return replace(self, a=a, b=b)

    @property
    def rows_together(self) -> int:
        """About how many rows of a meet the same b."""
        return -(-self.m // min(self.batch[0], self.m)) if self.sizes else self.m

    def __str__(self) -> str:
        m, n, k = self.m, self.b.shape[-2], self.a.shape[-1]
        count = f"{math.prod(self.batch)} {'groups' if self.sizes else 'times'}, "
        types = f"{_type_name(self.a)} x {_type_name(self.b)} -> {self.d.dtype}"
        return f"{count if self.batch else ''}M={m} N={n} K={k}, {types}"


_SCALAR_SLOTS = ("ALPHA", "ALPHA_IMAG", "BETA", "BETA_IMAG")


def describe(
    a: Spec | PackedSpec,
    b: Spec | PackedSpec,
    c: Spec | None,
    out: Spec | None,
    sizes: Spec | None,
    alpha: Spec | Scalar,
    beta: Spec | Scalar,
    out_dtype: Any,
    epilogue: Expression | None,
    device: str,
) -> tuple[Problem, Shape]:
    """The problem that a call poses, and the shape of its result."""
    left, right = _factor(a, "a", Slot.A), _factor(b, "b", Slot.B)
    right = right if len(b.shape) == 1 else right.mT
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(
            f"a is {a.shape} and b is {b.shape}: a's last axis must match b's "
            f"{'only' if len(b.shape) == 1 else 'second last'}; weights held as [N, K] need .T"
        )
    batch = _groups(a, b, sizes) if sizes else _batch(left, right)
    full = (*batch, left.shape[-2], right.shape[-2])
    dropped = [axis for axis, spec in ((-1, b), (-2, a)) if len(spec.shape) == 1]
    shape = full[1:] if sizes else tuple(np.delete(full, dropped).tolist())

    dtype = _result_type(left, right, out, out_dtype)
    if out is None:
        d = Dense(Slot.D, shape, packed_strides(shape, dtype.itemsize), 0, dtype, device != "cpu")
    else:
        d = _checked_out(out, shape)
    addend = _addend(c, (full[0], full[2]) if sizes else shape) if c else None
    for axis in dropped:
        d, addend = d.with_axis(axis), addend and addend.with_axis(axis)
    if sizes and addend:
        addend = addend.with_axis(-2)
    if beta is Scalar.ZERO:
        addend = None
    sums = _sum_type(left, right)
    _check_result_type(
        dtype, sums, (left, right, addend), alpha, beta if addend else None, epilogue
    )
    if sums == dtypes.int32 != dtype and left.shape[-1] > MAX_INT32_K:
        sums = dtypes.float64

    if alpha is Scalar.ZERO or left.shape[-1] == 0:
        left, right = (_unread(operand, sums) for operand in (left, right))
    left, right = (x.broadcast((*batch, *x.shape[-2:])) for x in (left, right))
    problem = Problem(
        left,
        right,
        addend and addend.broadcast(full),
        d.broadcast(full),
        sums,
        dtype in COMPLEX,
        Dense.of(sizes, Slot.SIZES).with_axis(-2) if sizes else None,
        _device_scalar(alpha, "alpha"),
        _device_scalar(beta, "beta"),
        epilogue,
    )
    return problem if sizes else _simplified(problem), shape


def check_extents(shape: Shape, name: str) -> None:
    if max(shape, default=0) > MAX_EXTENT:
        raise ValueError(
            f"{name} is {shape}, but an axis may be at most {MAX_EXTENT} long; split it"
        )


def check_distinct(out: Spec) -> None:
    if _overlaps_itself(out):
        raise ValueError(f"out overlaps itself (strides {out.strides} bytes); pass a copy of it")


def check_group_sizes(sizes: Any, rows: int) -> None:
    """For sizes that the host can see."""
    if (sizes < 0).any() or (sizes > rows).any() or sizes.sum() > rows:
        raise ValueError(
            f"group_sizes must not be negative, and may add up to at most a's {rows} rows"
        )


def _factor(spec: Spec | PackedSpec, name: str, slot: Slot) -> Operand:
    check_extents(spec.shape, name)
    if isinstance(spec, PackedSpec):
        return replace(spec.matrices, slot=slot)
    _check_type(spec.dtype, FACTOR_TYPES, name)
    if not spec.shape:
        raise ValueError(f"{name} is a scalar; pass it as alpha, or give it an axis")
    dense = Dense.of(spec, slot)
    return dense.with_axis(-2) if len(spec.shape) == 1 else dense


def _check_type(dtype: DType, allowed: tuple[DType, ...], name: str) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; convert it to one of {listed(allowed)}")


def _batch(a: Operand, b: Operand) -> Shape:
    try:
        return np.broadcast_shapes(a.batch, b.batch)
    except ValueError:
        raise ValueError(
            f"a's batch {a.batch} and b's batch {b.batch} do not broadcast; make them match"
        ) from None


def _groups(a: Spec | PackedSpec, b: Spec | PackedSpec, sizes: Spec) -> Shape:
    if len(a.shape) != 2 or len(b.shape) != 3:
        raise ValueError(f"a must be [T, K] and b [E, K, N], but they are {a.shape} and {b.shape}")
    _check_type(sizes.dtype, SIZE_TYPES, "group_sizes")
    if sizes.shape != b.shape[:1] or not b.shape[0]:
        raise ValueError(
            f"group_sizes is {sizes.shape} and b is {b.shape}; give one size for each expert, "
            "and at least one"
        )
    return sizes.shape


def _addend(c: Spec, shape: Shape) -> Dense:
    _check_type(c.dtype, ADDEND_TYPES, "c")
    pairs = zip(c.shape[::-1], shape[::-1], strict=False)
    if len(c.shape) > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"c is {c.shape}, which does not broadcast to {shape}; reshape it")
    return Dense.of(c, Slot.C).broadcast(shape)


def _checked_out(out: Spec, shape: Shape) -> Dense:
    if out.shape != shape:
        raise ValueError(f"out is {out.shape}, but the result is {shape}; pass one of that shape")
    return Dense.of(out, Slot.D)


def _overlaps_itself(spec: Spec) -> bool:
    axes = sorted((abs(s), n) for s, n in zip(spec.strides, spec.shape, strict=True) if n > 1)
    size = reach = spec.dtype.itemsize
    nested = True
    for stride, extent in axes:
        nested &= stride >= reach
        reach += stride * (extent - 1)
    if nested or 0 in spec.shape:
        return False
    if reach < size * math.prod(spec.shape) or axes[0][0] < size:
        return True
    # The axes interleave, so only a count can tell.
    offsets = sum(np.ix_(*(np.arange(extent) * stride for stride, extent in axes)))
    return bool(np.diff(np.sort(offsets, axis=None)).min() < size)


def _dense_types(*operands: Operand | None) -> set[DType]:
    return {operand.dtype for operand in operands if isinstance(operand, Dense)}


def _sum_type(a: Operand, b: Operand) -> DType:
    types = _dense_types(a, b)
    if types == {dtypes.int8} and not isinstance(a, Packed) and not isinstance(b, Packed):
        return dtypes.int32
    return dtypes.float64 if types.intersection(DOUBLES) else dtypes.float32


def _result_type(a: Operand, b: Operand, out: Spec | None, out_dtype: Any) -> DType:
    if out_dtype is not None:
        dtype = dtypes.as_dtype(out_dtype, "out_dtype")
        _check_type(dtype, RESULT_TYPES, "out_dtype")
        if out and out.dtype != dtype:
            raise TypeError(f"out is {out.dtype} but out_dtype is {dtype}; pass only one of them")
        return dtype
    if out:
        _check_type(out.dtype, RESULT_TYPES, "out")
        return out.dtype
    sums = _sum_type(a, b)
    wide = {dtype for dtype in _dense_types(a, b) if dtype.itemsize > 1}
    if wide.intersection(COMPLEX):
        return np.result_type(sums, np.complex64)
    return wide.pop() if len(wide) == 1 else sums


def _check_result_type(
    dtype: DType,
    sums: DType,
    operands: tuple[Operand, Operand, Dense | None],
    alpha: Spec | Scalar,
    beta: Spec | Scalar | None,
    epilogue: Expression | None,
) -> None:
    held = {name: x.dtype for name, x in zip("abc", operands, strict=True) if isinstance(x, Dense)}
    for name, scalar in (("alpha", alpha), ("beta", beta)):
        if isinstance(scalar, Spec):
            held[name] = scalar.dtype
        elif scalar in (Scalar.REAL, Scalar.COMPLEX):
            held[name] = dtypes.float64 if scalar is Scalar.REAL else dtypes.complex128

    if dtype in COMPLEX:
        if epilogue or sums == dtypes.int32 or any(isinstance(x, Packed) for x in operands):
            raise TypeError(
                "a complex result needs dense floating-point a and b, and takes no epilogue; "
                "multiply the real and imaginary parts separately"
            )
        return
    for name, type in held.items():
        if type in COMPLEX:
            raise TypeError(f"{name} is complex but the result is {dtype}; set a complex out_dtype")
        if dtype == dtypes.int32 and type.kind != "i":
            raise TypeError(
                f"{name} must hold 32-bit integers or less for an int32 result; "
                "or set out_dtype='float32'"
            )
    if dtype == dtypes.int32 and sums != dtype:
        raise TypeError("an int32 result needs int8 a and b; set a floating-point out_dtype")
    if dtype == dtypes.int32 and epilogue and not all(map(_is_whole, epilogue.walk())):
        raise TypeError("epilogue leaves the integers, but the result is int32; set out_dtype")


def _is_whole(node: Expression) -> bool:
    if node.name == "constant":
        number = float.fromhex(node.operands[0])
        return number.is_integer() and abs(number) < 2**31
    return node.name in EXACT_ON_INTEGERS


def _device_scalar(scalar: Spec | Scalar, name: str) -> DType | None:
    if isinstance(scalar, Scalar):
        return None
    _check_type(scalar.dtype, (*ADDEND_TYPES, dtypes.int64), name)
    return scalar.dtype


def _unread(operand: Operand, sums: DType) -> Dense:
    dtype = dtypes.int8 if sums == dtypes.int32 else sums
    return Dense(operand.slot, (operand.shape[-2], 0), (0, 0), 0, dtype, aligned=False)


def _simplified(problem: Problem) -> Problem:
    """Merges batch axes, and counts as rows a last one over which b stays the same."""
    present = [x for x in (problem.b, problem.a, problem.d, problem.c) if x]
    b, *by_rows = merged_batches(present)
    if b.batch and b.strides[-3] == 0 and all(map(_batch_continues_rows, by_rows)):
        b = b.with_batch(b.batch[:-1], b.strides[:-3])
        by_rows = [_batch_as_rows(operand) for operand in by_rows]
    a, d, *c = by_rows
    return replace(problem, a=a, b=b, d=d, c=c[0] if c else None)


def _batch_continues_rows(operand: Operand) -> bool:
    count, rows, _ = operand.shape[-3:]
    even = rows == 1 or operand.strides[-3] == rows * operand.strides[-2]
    return isinstance(operand, Dense) and even and count * rows <= MAX_EXTENT


def _batch_as_rows(operand: Dense) -> Dense:
    *outer, count, rows, columns = operand.shape
    *outer_strides, batch_stride, row_stride, column_stride = operand.strides
    strides = (*outer_strides, batch_stride if rows == 1 else row_stride, column_stride)
    return replace(operand, shape=(*outer, count * rows, columns), strides=strides)


def _type_name(operand: Operand) -> str:
    return str(operand.layout.format if isinstance(operand, Packed) else operand.dtype)
