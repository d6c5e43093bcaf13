"""Defines the result in float64, and the bound on a back end's error."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType

Array = NDArray[Any]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])

EPILOGUES: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}
STEEPEST_EPILOGUE = 1.13
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}

UNDERFLOW = 2.0**-100
"""The error that one float32 term may have from underflow."""


class Expected(NamedTuple):
    value: Array
    slack: Array
    """The error allowed before the final rounding to D's type."""
    size: Array | float = 0.0
    """The magnitude that the error scales with: |alpha| * |A| @ |B| + |beta * C|."""

    def within(self, tolerance: float) -> Expected:
        """Widens the slack by a plan's `tolerance`, which is relative to `size`."""
        return self._replace(slack=self.slack + tolerance * self.size) if tolerance else self

    def misses(self, result: Array) -> NDArray[np.bool_]:
        """Marks the elements of `result` that no number within the slack rounds to."""
        if np.iscomplexobj(result):
            real, imaginary = (Expected(x, self.slack) for x in (self.value.real, self.value.imag))
            return real.misses(result.real) | imaginary.misses(result.imag)
        with np.errstate(invalid="ignore", over="ignore"):
            slack = np.where(np.isfinite(self.value), self.slack, 0)
            low, high = (rounded(self.value + s, result.dtype) for s in (-slack, slack))
            got = result.astype(np.float64)
            return np.where(np.isnan(self.value), ~np.isnan(got), ~((low <= got) & (got <= high)))


@np.errstate(invalid="ignore", over="ignore")
def product(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    epilogue: str | None = None,
    sums: DType = dtypes.float32,
    magnitudes: tuple[ArrayLike, ArrayLike] | None = None,
) -> Expected:
    """Gives the result and its bound. Dequantize operands first. `sums` is the accumulator type.

    `magnitudes` stand for |A| and |B| in the bound, as a format with offsets needs.
    """
    a, b = _wide(a), _wide(b)
    if alpha == 0:
        a, b, magnitudes = np.zeros_like(a), np.zeros_like(b), None
    of_a, of_b = (np.abs(_wide(x)) for x in magnitudes or (a, b))
    value, size = alpha * (a @ b), abs(alpha) * (of_a @ of_b)
    if c is not None and beta != 0:
        value, size = value + beta * _wide(c), size + np.abs(beta * _wide(c))
    terms = a.shape[-1] * (1 + np.iscomplexobj(value))
    # Each term is allowed a whole ULP, since matrix instructions may truncate.
    slack = (terms + 8) * float(np.finfo(sums).eps) * size
    if sums == dtypes.float32:
        slack += terms * abs(alpha) * UNDERFLOW
    if epilogue is not None and epilogue in GATES:
        return _gated(EPILOGUES[GATES[epilogue]], value, slack, size, sums)
    if epilogue is not None:
        value, slack = EPILOGUES[epilogue](value), slack * STEEPEST_EPILOGUE
    size = np.asarray(size) * (STEEPEST_EPILOGUE if epilogue else 1)
    return Expected(np.asarray(value), np.asarray(slack), size)


def _gated(
    activation: Callable[[Array], Array], value: Array, slack: Array, size: Array, sums: DType
) -> Expected:
    (gate, up), eps = np.split(value, 2, axis=-1), float(np.finfo(sums).eps)
    activated = activation(gate)

    def carried(error: Array) -> Array:
        of_gate, of_up = np.split(error, 2, axis=-1)
        return np.asarray(
            STEEPEST_EPILOGUE * of_gate * np.abs(up)
            + (np.abs(activated) + STEEPEST_EPILOGUE * of_gate) * of_up
        )

    return Expected(activated * up, carried(slack) + eps * np.abs(activated * up), carried(size))


def layer(
    x: Array,
    up: tuple[Array, ...],
    down: tuple[Array, ...],
    experts: Array,
    weights: Array,
    up_bias: Array | None,
    down_bias: Array | None,
    epilogue: str | None,
) -> Expected:
    """Gives the result of `moe` and its bound. `up` and `down` are values, and then magnitudes."""
    sums = dtypes.float64 if x.dtype == dtypes.float64 else dtypes.float32
    value, slack, size = np.zeros((3, *x.shape))
    for expert in range(len(up[0])):
        tokens, slots = np.nonzero(experts == expert)
        first, second = (None if c is None else c[expert] for c in (up_bias, down_bias))
        rows, options = x[tokens], {"epilogue": epilogue, "sums": sums}
        exact = product(rows, up[0][expert], first, magnitudes=(rows, up[1][expert]), **options)  # type: ignore[arg-type]
        # The hidden rows are rounded, so each of their elements may be any number in a range.
        low, high = (rounded(exact.value + s, x.dtype) for s in (-exact.slack, exact.slack))
        largest, of_down = np.maximum(abs(low), abs(high)), np.abs(_wide(down[1][expert]))
        result = product(
            (low + high) / 2, down[0][expert], second, sums=sums, magnitudes=(largest, of_down)
        )
        factors = _wide(weights[tokens, slots, None])
        np.add.at(value, tokens, factors * result.value)
        np.add.at(slack, tokens, abs(factors) * (result.slack + (high - low) / 2 @ of_down))
        np.add.at(size, tokens, abs(factors) * result.size)
    return Expected(value, slack + experts.shape[1] * float(np.finfo(sums).eps) * size, size)


@np.errstate(invalid="ignore", over="ignore")
def lost_to_flushing(a: ArrayLike, b: ArrayLike) -> Array:
    """Bounds a product's change if operands below float16's normal range are flushed to zero."""
    a, b, least = np.abs(_wide(a)), np.abs(_wide(b)), float(np.finfo(np.float16).smallest_normal)
    return np.asarray(np.where(a < least, a, 0) @ b + a @ np.where(b < least, b, 0))


@np.errstate(invalid="ignore", over="ignore")
def rounded(x: Array, dtype: DType) -> Array:
    """Rounds float64 values once to a type. FP8 saturates, and int32 wraps."""
    if dtype == dtypes.int32:
        return np.rint(x).astype(np.int64).astype(dtype).astype(np.float64)
    if dtype in dtypes.FP8:
        return dtypes.FP8[dtype].values[dtypes.FP8[dtype].encode(x)]
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
    nearest = np.ldexp(np.rint(np.ldexp(x, -exponent)), exponent)
    return np.where(np.abs(nearest) > float(info.max), x * np.inf, nearest)


def _wide(x: ArrayLike) -> Array:
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)
