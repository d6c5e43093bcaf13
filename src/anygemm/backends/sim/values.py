"""The kernel language's operations on values, in NumPy.

A value is an array [block, lane, element], with extent 1 where it is the same throughout.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from anygemm.backends.sim.memory import Array
from anygemm.lang import Type
from anygemm.lang.trace import Op


@cache
def dtype_of(type: Type) -> np.dtype[Any]:
    return np.dtype(np.int32) if type.kind == "shared" else type.dtype


def as_bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).view(np.uint8)


def spread(x: Array, shape: tuple[int, int]) -> Array:
    """Broadcasts a value to all its blocks and lanes."""
    if x.shape[:2] == shape:
        return x
    whole = np.empty((*shape, x.shape[2]), x.dtype)
    whole[...] = x
    return whole


def joined(parts: list[Array]) -> Array:
    shape = max(len(part) for part in parts), max(part.shape[1] for part in parts)
    return np.concatenate([spread(part, shape) for part in parts], axis=2)


def _constant(op: Op) -> Array:
    type = op.results[0].type
    if type.is_float or type.kind == "bool":
        return np.array([[op.detail]]).astype(type.dtype)
    return np.array([[op.detail]], type.unsigned.dtype).view(type.dtype)


def _unsigned(function: np.ufunc) -> Callable[[Op, Array, Array], Array]:
    def apply(op: Op, a: Array, b: Array) -> Array:
        kind = f"u{a.itemsize}"
        return np.asarray(function(a.view(kind), b.view(kind)).view(a.dtype))

    return apply


def _plain(function: Any) -> Callable[..., Array]:
    return lambda op, *operands: function(*operands)


def _fma(op: Op, a: Array, b: Array, c: Array) -> Array:
    wide = np.longdouble if a.itemsize == 8 else np.float64
    return np.asarray(a.astype(wide) * b.astype(wide) + c.astype(wide)).astype(a.dtype)


def _shuffle(op: Op, a: Array, b: Array) -> Array:
    source = a if max(op.detail) < a.shape[2] else joined([a, b])
    return np.asarray(source.take(op.detail, axis=2))


OPERATIONS: dict[str, Callable[..., Array]] = {
    "constant": _constant,
    "floordiv": _unsigned(np.floor_divide),
    "mod": _unsigned(np.remainder),
    "fma": _fma,
    "shuffle": _shuffle,
    "convert": lambda op, x: x.astype(dtype_of(op.results[0].type)),
    "view": lambda op, x: np.ascontiguousarray(x).view(dtype_of(op.results[0].type)),
    "repeat": lambda op, x: x.repeat(op.results[0].type.length, axis=2),
    "vector": lambda op, *parts: joined(list(parts)),
    "shared": lambda op: np.zeros((1, 1, 1), np.int32),
    **{
        name: _plain(function)
        for name, function in {
            "add": np.add,
            "advance": np.add,
            "sub": np.subtract,
            "mul": np.multiply,
            "div": np.divide,
            "and": np.bitwise_and,
            "or": np.bitwise_or,
            "xor": np.bitwise_xor,
            "shl": np.left_shift,
            "shr": np.right_shift,
            "eq": np.equal,
            "ne": np.not_equal,
            "lt": np.less,
            "le": np.less_equal,
            "gt": np.greater,
            "ge": np.greater_equal,
            "neg": np.negative,
            "abs": np.abs,
            "sqrt": np.sqrt,
            "where": np.where,
        }.items()
    },
}
