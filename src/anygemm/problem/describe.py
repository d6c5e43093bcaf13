"""Checks a call's operands, and gives the problem that they pose."""

from __future__ import annotations

import math
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from anygemm.arrays import Shape, Spec, packed_strides
from anygemm.formats import MAX_EXTENT, dtypes
from anygemm.formats.dtypes import COMPLEX, DOUBLES, FLOATS, DType, listed
from anygemm.problem.epilogue import EXACT_ON_INTEGERS, Expression
from anygemm.problem.gemm import Problem, unread
from anygemm.problem.operand import Dense, Operand, Packed, merged_batches
from anygemm.problem.output import Output

INPUT_TYPES = (*FLOATS, *COMPLEX, dtypes.int8)
RESULT_TYPES = (*FLOATS, *COMPLEX, dtypes.int32)
C_TYPES = (*INPUT_TYPES, dtypes.int32)
SIZE_TYPES = (dtypes.int32, dtypes.int64)
MAX_INT32_K = (2**31 - 1) // 128**2
"""A longer sum of int8 products may wrap in int32, which only an int32 D is allowed to do."""


class Scalar(Enum):
    """What planning may know of an alpha or beta that the host holds."""

    ZERO, WHOLE, REAL, COMPLEX = range(4)

    __hash__ = object.__hash__


class Operands(NamedTuple):
    """Something about each operand of a call, such as its spec or its view, or None."""

    a: Any
    b: Any
    c: Any = None
    out: Any = None
    group_sizes: Any = None
    alpha: Any = Scalar.WHOLE
    beta: Any = Scalar.WHOLE
    up: Any = None
    """The second half of a gated product's B, if that is an array of its own."""


def describe(
    specs: Operands, out_dtype: Any, epilogue: Expression | None, device: str
) -> tuple[Problem, Shape]:
    """Gives the problem that a call poses, and the shape of its result."""
    a, b, c, out, sizes, alpha, beta, up = specs
    left, right = _matrices(a, "a"), _matrices(b, "b")
    right = right if len(b.shape) == 1 else right.mT
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(
            f"a is {a.shape} and b is {b.shape}: a's last axis must match b's "
            f"{'only' if len(b.shape) == 1 else 'second last'}; weights held as [N, K] need .T"
        )
    batch = _groups(a, b, sizes) if sizes else _batch(left, right)
    full = (*batch, left.shape[-2], right.shape[-2] * (2 if up else 1))
    dropped = [axis for axis, spec in ((-1, b), (-2, a)) if len(spec.shape) == 1]
    shape = c_shape = (
        full[1:] if sizes else tuple(n for i, n in enumerate(full, -len(full)) if i not in dropped)
    )
    if epilogue and epilogue.is_gated:
        if full[-1] % 2 or len(b.shape) == 1:
            raise ValueError(
                f"b is {b.shape}, but a gated epilogue needs the gate's columns and then "
                "as many of up's"
            )
        shape = (*shape[:-1], full[-1] // 2)

    dtype = _result_type(left, right, out, out_dtype)
    if out is None:
        d = Dense("d", shape, packed_strides(shape, dtype.itemsize), 0, dtype, device != "cpu")
    else:
        d = _checked_out(out, shape)
    c_matrices = _checked_c(c, (full[0], full[2]) if sizes else c_shape) if c else None
    for axis in dropped:
        d, c_matrices = d.with_axis(axis), c_matrices and c_matrices.with_axis(axis)
    if sizes and c_matrices:
        c_matrices = c_matrices.with_axis(-2)
    if beta is Scalar.ZERO:
        c_matrices = None
    acc_dtype = _acc_dtype(left, right)
    _check_result_type(
        dtype, acc_dtype, (left, right, c_matrices), alpha, beta if c_matrices else None, epilogue
    )
    if acc_dtype == dtypes.int32 != dtype and left.shape[-1] > MAX_INT32_K:
        acc_dtype = dtypes.float64
    if any(
        isinstance(x, Packed) and x.transposed and x.layout.format.scales_rows
        for x in (left, right)
    ):
        acc_dtype = dtypes.float64

    if alpha is Scalar.ZERO or left.shape[-1] == 0:
        left, right = (unread(operand, acc_dtype) for operand in (left, right))
    left, right = (x.broadcast((*batch, *x.shape[-2:])) for x in (left, right))
    scalars = _device_scalar(alpha, "alpha"), _device_scalar(beta, "beta")
    output = Output(d, c_matrices, *scalars, epilogue).map(
        lambda x: x.broadcast((*full[:-1], x.shape[-1]))
    )
    groups = Dense.of(sizes, "sizes").with_axis(-2) if sizes else None
    problem = Problem(left, right, output, acc_dtype, dtype in COMPLEX, groups)
    problem = problem if sizes else _simplified(problem)
    return replace(problem, up=_second_half(problem.b, b, up)) if up else problem, shape


def _second_half(gate: Operand, b: Spec, up: Spec) -> Operand:
    if not gate.shape[-1]:
        return gate
    found = _matrices(up, "up").mT
    kinds = [x.kind if isinstance(x, Packed) else x.dtype for x in (gate, found)]
    is_plain = not isinstance(found, Packed) or not (found.transposed or found.kind.permutes_k)
    if (
        up.shape != b.shape
        or len(up.shape) > len(gate.shape)
        or kinds[0] != kinds[1]
        or not is_plain
    ):
        raise ValueError("gate and up must have one shape and format, with blocks in order along K")
    return found.broadcast(gate.shape)


def check_extents(shape: Shape, name: str) -> None:
    if max(shape, default=0) > MAX_EXTENT:
        raise ValueError(
            f"{name} is {shape}, but an axis may be at most {MAX_EXTENT} long; split it"
        )


def check_distinct(out: Spec) -> None:
    if _overlaps_itself(out):
        raise ValueError(f"out overlaps itself (strides {out.strides} bytes); pass a copy of it")


def check_group_sizes(sizes: Any, rows: int) -> None:
    """Checks sizes that the host can read. Kernels clamp those that are on a GPU."""
    if (sizes < 0).any() or (sizes > rows).any() or sizes.sum() > rows:
        raise ValueError(
            f"group_sizes must not be negative, and may add up to at most a's {rows} rows"
        )


def _matrices(spec: Spec, name: str) -> Operand:
    check_extents(spec.shape, name)
    packed: Packed | None = spec.packed
    if packed:
        return replace(packed, base=name)
    check_type(spec.dtype, INPUT_TYPES, name)
    if not spec.shape:
        raise ValueError(f"{name} is a scalar; pass it as alpha, or give it an axis")
    dense = Dense.of(spec, name)
    return dense.with_axis(-2) if len(spec.shape) == 1 else dense


def check_type(dtype: DType, allowed: tuple[DType, ...], name: str) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; convert it to one of {listed(allowed)}")


def _batch(a: Operand, b: Operand) -> Shape:
    try:
        return np.broadcast_shapes(a.batch, b.batch)
    except ValueError:
        raise ValueError(
            f"a's batch {a.batch} and b's batch {b.batch} do not broadcast; make them match"
        ) from None


def _groups(a: Spec, b: Spec, sizes: Spec) -> Shape:
    if len(a.shape) != 2 or len(b.shape) != 3:
        raise ValueError(f"a must be [T, K] and b [E, K, N], but they are {a.shape} and {b.shape}")
    check_type(sizes.dtype, SIZE_TYPES, "group_sizes")
    if sizes.shape != b.shape[:1] or not b.shape[0]:
        raise ValueError(
            f"group_sizes is {sizes.shape} and b is {b.shape}; give one size for each expert, "
            "and at least one"
        )
    return sizes.shape


def _checked_c(c: Spec, shape: Shape) -> Dense:
    check_type(c.dtype, C_TYPES, "c")
    pairs = zip(c.shape[::-1], shape[::-1], strict=False)
    if len(c.shape) > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"c is {c.shape}, which does not broadcast to {shape}; reshape it")
    return Dense.of(c, "c").broadcast(shape)


def _checked_out(out: Spec, shape: Shape) -> Dense:
    if out.shape != shape:
        raise ValueError(f"out is {out.shape}, but the result is {shape}; pass one of that shape")
    return Dense.of(out, "d")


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


def _acc_dtype(a: Operand, b: Operand) -> DType:
    types = _dense_types(a, b)
    if types == {dtypes.int8} and not isinstance(a, Packed) and not isinstance(b, Packed):
        return dtypes.int32
    return dtypes.float64 if types.intersection(DOUBLES) else dtypes.float32


def _result_type(a: Operand, b: Operand, out: Spec | None, out_dtype: Any) -> DType:
    if out_dtype is not None:
        dtype = dtypes.as_dtype(out_dtype, "out_dtype")
        check_type(dtype, RESULT_TYPES, "out_dtype")
        if out and out.dtype != dtype:
            raise TypeError(f"out is {out.dtype} but out_dtype is {dtype}; pass only one of them")
        return dtype
    if out:
        check_type(out.dtype, RESULT_TYPES, "out")
        return out.dtype
    acc_dtype = _acc_dtype(a, b)
    wide = {dtype for dtype in _dense_types(a, b) if dtype.itemsize > 1}
    if wide.intersection(COMPLEX):
        return np.result_type(acc_dtype, np.complex64)
    return wide.pop() if len(wide) == 1 else acc_dtype


def _check_result_type(
    dtype: DType,
    acc_dtype: DType,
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
        if epilogue or acc_dtype == dtypes.int32 or any(isinstance(x, Packed) for x in operands):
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
    if dtype == dtypes.int32 and acc_dtype != dtype:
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
    check_type(scalar.dtype, (*C_TYPES, dtypes.int64), name)
    return scalar.dtype


def _simplified(problem: Problem) -> Problem:
    """Merges batch axes, and counts as rows a last one over which b stays the same."""
    present = [x for x in (problem.b, problem.a, problem.d, problem.output.c) if x]
    b, *by_rows = merged_batches(present)
    if b.batch and b.strides[-3] == 0 and all(map(_batch_continues_rows, by_rows)):
        b = b.with_batch(b.batch[:-1], b.strides[:-3])
        by_rows = [_batch_as_rows(operand) for operand in by_rows]
    a, d, *c = by_rows
    return replace(problem, a=a, b=b, output=replace(problem.output, d=d, c=c[0] if c else None))


def _batch_continues_rows(operand: Operand) -> bool:
    count, rows, _ = operand.shape[-3:]
    even = rows == 1 or operand.strides[-3] == rows * operand.strides[-2]
    return isinstance(operand, Dense) and even and count * rows <= MAX_EXTENT


def _batch_as_rows(operand: Dense) -> Dense:
    *outer, count, rows, columns = operand.shape
    *outer_strides, batch_stride, row_stride, column_stride = operand.strides
    strides = (*outer_strides, batch_stride if rows == 1 else row_stride, column_stride)
    return replace(operand, shape=(*outer, count * rows, columns), strides=strides)
